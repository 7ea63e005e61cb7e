/* Finds which symbols a node mentions, and which node binds each. */
#include "passes/partition/mentions.h"

status mentions_start(mentions *m, sizes *s, arena *memory) {
    size_t count = (size_t)sizes_symbol_count(s);
    *m = (mentions){.sizes = s,
                    .has = arena_new(memory, count, sizeof(bool)),
                    .symbols = arena_new(memory, count, sizeof(int))};
    return m->has && m->symbols ? RUSH_OK : RUSH_NO_MEMORY;
}

void mentions_clear(mentions *m) {
    while (m->count > 0)
        m->has[m->symbols[--m->count]] = false;
}

void mention_symbol(mentions *m, int index) {
    if (!m->has[index])
        m->symbols[m->count++] = index;
    m->has[index] = true;
}

static void mention_as_written(mentions *m, dim d) {
    for (int index; (index = size_find_symbol_outside(m->sizes, d, m->has)) >= 0;)
        mention_symbol(m, index);
}

void mention_size(mentions *m, dim d) {
    if (dim_is_number(d))
        return;
    mention_as_written(m, d);
    mention_as_written(m, size_simplify(m->sizes, d));
}

void mention_type(mentions *m, type t) {
    for (int axis = 0; axis < t.rank; axis++)
        mention_size(m, t.shape[axis]);
}

void mention_node(mentions *m, value n) {
    for (int i = 0; i < n->is.attr_count; i++)
        mention_size(m, n->is.attrs[i]);
    mention_type(m, n->type);
    for (int i = 0; i < n->result_count; i++)
        mention_type(m, n->results[i]);
    for (int i = 0; i < REGIONS_MAX && n->is.regions[i]; i++) {
        const graph *region = n->is.regions[i];
        for (int id = 0; id < region->node_count; id++)
            mention_node(m, region->nodes[id]);
    }
}

static void offer(const graph *g, value n, dim d, value *binders) {
    int index = size_symbol_index(g->sizes, d);
    if (index >= 0 && sizes_symbol(g->sizes, index)->at_run_time && !binders[index])
        binders[index] = n;
}

void find_binders(const graph *g, value *binders) {
    for (int id = 0; id < g->node_count; id++) {
        value n = g->nodes[id];
        offer(g, n, node_bound_size(g->sizes, n), binders);
        for (int i = 0; i < n->is.attr_count; i++)
            offer(g, n, result_bound_size(g->sizes, n, i), binders);
        for (int i = 0; n->is.op == OP_HOST && i < n->result_count; i++)
            for (int axis = 0; axis < n->results[i].rank; axis++)
                offer(g, n, n->results[i].shape[axis], binders);
    }
}
