/* Computing some values of a region again elsewhere. */
#include "passes/grad/replay.h"

#include "ir/rewrite.h"

replay replay_of(graph *g, const graph *from) {
    size_t count = (size_t)from->node_count;
    return (replay){from, graph_alloc(g, count, sizeof(bool)), graph_alloc(g, count, sizeof(bool)),
                    (value *)graph_alloc(g, count, sizeof(value)), 0};
}

void replay_want(replay *r, value v) {
    if (v && r->needed)
        r->needed[v->id] = true;
}

static void mark_sizes(const sizes *s, const dim *list, int count, bool *read) {
    for (int i = 0; i < count; i++)
        size_mark_symbols(s, list[i], read);
}

static void mark_symbols(const sizes *s, value n, bool *read) {
    mark_sizes(s, n->is.attrs, n->is.attr_count, read);
    mark_sizes(s, n->type.shape, n->type.rank, read);
    for (int i = 0; i < REGIONS_MAX && n->is.regions[i]; i++)
        for (int id = 0; id < n->is.regions[i]->node_count; id++)
            mark_symbols(s, n->is.regions[i]->nodes[id], read);
}

static bool is_read(const sizes *s, dim d, const bool *read) {
    int index = size_symbol_index(s, d);
    return index >= 0 && read[index] && sizes_symbol(s, index)->at_run_time;
}

static bool binds_what_is_read(const sizes *s, value n, const bool *read) {
    for (int i = 0; i < n->is.attr_count; i++)
        if (is_read(s, result_bound_size(s, n, i), read))
            return true;
    if (n->is.op != OP_HOST)
        return is_read(s, node_bound_size(s, n), read);
    for (int i = 0; i < n->result_count; i++)
        for (int axis = 0; axis < n->results[i].rank; axis++)
            if (is_read(s, n->results[i].shape[axis], read))
                return true;
    return false;
}

void replay_complete(graph *g, replay *r) {
    bool *read = memory_new((size_t)sizes_symbol_count(g->sizes), sizeof(bool));
    if (!read)
        graph_fail(g, RUSH_NO_MEMORY, "%s", status_message());
    for (int id = r->from->node_count - 1; read && id >= 0 && !graph_failed(g); id--) {
        value n = r->from->nodes[id];
        r->needed[id] = r->needed[id] || binds_what_is_read(g->sizes, n, read);
        if (!r->needed[id] || r->promised[id])
            continue;
        mark_symbols(g->sizes, n, read);
        for (int i = 0; i < n->is.operand_count; i++)
            replay_want(r, n->is.operands[i]);
    }
    memory_free(read);
}

static graph *replay_region(graph *to, const graph *from) {
    graph *region = graph_region(to);
    replay r = replay_of(to, from);
    for (int i = 0; i < from->output_count; i++)
        replay_want(&r, from->outputs[i]);
    replay_complete(to, &r);
    for (int i = 0; i < from->input_count && !graph_failed(to); i++)
        replay_give_input(&r, i, graph_copy_node(region, from->inputs[i], NULL, NULL));
    replay_into(region, &r);
    for (int i = 0; i < from->output_count && !graph_failed(to); i++)
        graph_output(region, replayed(&r, from->outputs[i]));
    return region;
}

static value replay_node(graph *to, const replay *r, value n) {
    if (n->is.op == OP_HOST) {
        graph_set_origin(to, n->origin);
        return graph_fail(to, RUSH_UNSUPPORTED,
                          "gradients: they need a result of a host node inside an if or a while, "
                          "which cannot be called a second time");
    }
    if (!op_has(n->is.op, OP_TUPLE))
        return graph_copy_mapped(to, n, r->map);
    graph *regions[REGIONS_MAX] = {0};
    for (int i = 0; i < REGIONS_MAX && n->is.regions[i]; i++)
        regions[i] = replay_region(to, n->is.regions[i]);
    value *operands = (value *)graph_alloc(to, (size_t)n->is.operand_count, sizeof(value));
    for (int i = 0; operands && i < n->is.operand_count; i++)
        operands[i] = replayed(r, n->is.operands[i]);
    return graph_copy_node(to, n, operands, regions);
}

void replay_until(graph *to, replay *r, int end) {
    for (; r->done < end && !graph_failed(to); r->done++) {
        value n = r->from->nodes[r->done];
        if (r->needed[n->id] && !r->promised[n->id] && n->is.op != OP_INPUT)
            r->map[n->id] = replay_node(to, r, n);
    }
}

void replay_into(graph *to, replay *r) {
    replay_until(to, r, r->from->node_count);
}
