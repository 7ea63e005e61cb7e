/* Following run-time symbols through a graph: each is read only where it has one value. */
#include "ir/builder.h"

typedef struct scope {
    sizes *sizes;
    bool *visible; /* by symbol: it has a value at this point */
    int *bound;    /* the symbols that nodes have bound so far, in order */
    int bound_count;
    bool adopts; /* a symbol read without a value is made one that the caller gives */
} scope;

static status reject_symbol(const graph *g, value n, int index, const char *problem) {
    text message = {0};
    text_append(&message, "the run-time symbol %s %s ", sizes_symbol_label(g->sizes, index),
                problem);
    node_describe(g, n, &message);
    status code = text_status(&message);
    if (code == RUSH_OK)
        code = fail(RUSH_INVALID, "%s", message.chars);
    text_free(&message);
    return code;
}

static status read_size(scope *sc, const graph *g, value n, dim d) {
    for (;;) {
        int index = size_find_symbol_outside(sc->sizes, d, sc->visible);
        if (index < 0)
            return RUSH_OK;
        if (!sc->adopts)
            return reject_symbol(g, n, index, "has no value where it is read by");
        sizes_bind_at_start(sc->sizes, index);
        sc->visible[index] = true;
    }
}

static status read_sizes(scope *sc, const graph *g, value n, const dim *list, int count) {
    for (int i = 0; i < count; i++)
        TRY(read_size(sc, g, n, list[i]));
    return RUSH_OK;
}

/* Binds `d` if it is a lone symbol that has no value yet. */
static void offer(scope *sc, dim d) {
    int index = size_symbol_index(sc->sizes, d);
    if (index < 0 || sc->visible[index])
        return;
    sc->visible[index] = true;
    sc->bound[sc->bound_count++] = index;
}

static status follow_graph(scope *sc, const graph *g);

/* Each iteration binds the sizes of the carried values that vary. Several may share one. */
static status follow_iteration(scope *sc, const graph *g, value loop) {
    const operation *is = &loop->is;
    for (int round = 0; round < 2; round++) {
        for (int at = WHILE_VARYING; at < is->attr_count; at += VARYING_ATTRS) {
            if (is->attrs[at + VARYING_RESULT] >= is->attrs[WHILE_CARRIED])
                continue;
            int index = size_symbol_index(sc->sizes, is->attrs[at + VARYING_INSIDE]);
            if (round == 1)
                offer(sc, is->attrs[at + VARYING_INSIDE]);
            else if (sc->visible[index])
                return reject_symbol(g, loop, index, "is bound a second time by");
        }
    }
    return RUSH_OK;
}

/* What a region binds has no value outside it, so the region's gradient may bind it again. */
static status follow_region(scope *sc, const graph *g, value holder, const graph *region) {
    int outer_count = sc->bound_count;
    if (holder->is.op == OP_WHILE)
        TRY(follow_iteration(sc, g, holder));
    TRY(follow_graph(sc, region));
    while (sc->bound_count > outer_count)
        sc->visible[sc->bound[--sc->bound_count]] = false;
    return RUSH_OK;
}

static status follow_bindings(scope *sc, const graph *g, value n) {
    if (n->is.op == OP_BIND) {
        int index = size_symbol_index(sc->sizes, n->is.attrs[0]);
        if (sc->visible[index])
            return reject_symbol(g, n, index, "is bound a second time by");
        offer(sc, n->is.attrs[0]);
    }
    if (n->is.op == OP_WHILE) {
        TRY(read_size(sc, g, n, n->is.attrs[WHILE_LIMIT]));
        offer(sc, n->is.attrs[WHILE_TRIPS]);
        for (int at = WHILE_VARYING; at < n->is.attr_count; at += VARYING_ATTRS)
            offer(sc, n->is.attrs[at + VARYING_OUTSIDE]);
    }
    for (int at = 0; n->is.op == OP_IF && at < n->is.attr_count; at += IF_ATTRS)
        offer(sc, n->is.attrs[at + IF_SIZE]);
    for (int i = 0; n->is.op == OP_HOST && i < n->result_count; i++) {
        for (int axis = 0; axis < n->results[i].rank; axis++)
            offer(sc, n->results[i].shape[axis]);
    }
    return RUSH_OK;
}

static status follow_graph(scope *sc, const graph *g) {
    for (int id = 0; id < g->node_count; id++) {
        value n = g->nodes[id];
        for (int i = 0; i < REGIONS_MAX && n->is.regions[i]; i++)
            TRY(follow_region(sc, g, n, n->is.regions[i]));
        TRY(follow_bindings(sc, g, n));
        /* A loop's later attributes are read by its region and by its results. */
        int read_count = n->is.op == OP_WHILE ? WHILE_VARYING : n->is.attr_count;
        TRY(read_sizes(sc, g, n, n->is.attrs, read_count));
        TRY(read_sizes(sc, g, n, n->type.shape, n->type.rank));
        for (int i = 0; i < n->result_count; i++)
            TRY(read_sizes(sc, g, n, n->results[i].shape, n->results[i].rank));
    }
    return RUSH_OK;
}

static status follow(const graph *g, bool adopts) {
    size_t count = (size_t)sizes_symbol_count(g->sizes);
    scope sc = {.sizes = g->sizes,
                .visible = memory_new(count, sizeof(bool)),
                .bound = memory_new(count, sizeof(int)),
                .adopts = adopts};
    status code = RUSH_NO_MEMORY;
    if (sc.visible && sc.bound) {
        for (size_t i = 0; i < count; i++)
            sc.visible[i] = !sizes_symbol(g->sizes, (int)i)->at_run_time;
        code = follow_graph(&sc, g);
    }
    memory_free(sc.visible);
    memory_free(sc.bound);
    return code;
}

status graph_check_bindings(const graph *g) {
    return follow(g, false);
}

status graph_adopt_unbound_symbols(graph *g) {
    return follow(g, true);
}

static int find_in_sizes(const sizes *s, const dim *list, int count, const bool *allowed) {
    int index = -1;
    for (int i = 0; index < 0 && i < count; i++)
        index = size_find_symbol_outside(s, list[i], allowed);
    return index;
}

int graph_find_symbol_outside(const graph *g, const bool *allowed) {
    int index = -1;
    for (int id = 0; index < 0 && id < g->node_count; id++) {
        value n = g->nodes[id];
        index = find_in_sizes(g->sizes, n->is.attrs, n->is.attr_count, allowed);
        if (index < 0)
            index = find_in_sizes(g->sizes, n->type.shape, n->type.rank, allowed);
        for (int i = 0; index < 0 && i < n->result_count; i++)
            index = find_in_sizes(g->sizes, n->results[i].shape, n->results[i].rank, allowed);
        for (int i = 0; index < 0 && i < REGIONS_MAX && n->is.regions[i]; i++)
            index = graph_find_symbol_outside(n->is.regions[i], allowed);
    }
    return index;
}

/* Gives each symbol that the inputs' shapes settle some value, since only having one matters. */
static void pretend_to_bind(const graph *g, int64_t *symbols) {
    for (bool progress = true; progress;) {
        progress = false;
        for (int i = 0; i < g->input_count; i++) {
            const type *t = &g->inputs[i]->type;
            for (int axis = 0; axis < t->rank; axis++) {
                int index = size_unknown(g->sizes, t->shape[axis], symbols);
                if (index >= 0) {
                    symbols[index] = 0;
                    progress = true;
                }
            }
        }
    }
}

static int first_symbol_not_given(const graph *g, int64_t *symbols, bool *given) {
    int count = sizes_symbol_count(g->sizes);
    for (int i = 0; i < count; i++)
        symbols[i] = UNBOUND;
    pretend_to_bind(g, symbols);
    for (int i = 0; i < count; i++)
        given[i] = symbols[i] != UNBOUND || sizes_symbol(g->sizes, i)->at_run_time;
    int index = -1;
    for (int i = 0; index < 0 && i < sizes_guard_count(g->sizes); i++)
        index = size_find_symbol_outside(g->sizes, sizes_guard(g->sizes, i), given);
    return index >= 0 ? index : graph_find_symbol_outside(g, given);
}

status graph_check_symbols_are_given(const graph *g) {
    size_t count = (size_t)sizes_symbol_count(g->sizes);
    int64_t *symbols = memory_new(count, sizeof *symbols + sizeof(bool));
    if (!symbols)
        return RUSH_NO_MEMORY;
    int index = first_symbol_not_given(g, symbols, (bool *)(symbols + count));
    memory_free(symbols);
    if (index < 0)
        return RUSH_OK;
    return fail(RUSH_INVALID, "the symbol %s has no value: no input's shape gives it",
                sizes_symbol_label(g->sizes, index));
}
