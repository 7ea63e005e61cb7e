/* The batching pass from end to end, with its notes and its checks. */
#include "passes/batch/private.h"

#include <string.h>

static const char *keep_string(graph *g, const char *string) {
    size_t size = string ? strlen(string) + 1 : 0;
    char *kept = string ? graph_alloc(g, size, 1) : NULL;
    return kept ? memcpy(kept, string, size) : NULL;
}

static bool make_room(batcher *b, void *list, size_t *capacity, size_t count, size_t size) {
    if (!graph_failed(b->to) && !memory_reserve(list, capacity, count + 1, size))
        graph_fail(b->to, RUSH_NO_MEMORY, "%s", status_message());
    return !graph_failed(b->to);
}

bool batch_decline(batcher *b, const char *why) {
    b->pass->why = why;
    return false;
}

void batch_add_note(batcher *b, value n, const char *why) {
    batch_pass *p = b->pass;
    if (make_room(b, (void *)&p->notes, &p->note_capacity, p->note_count, sizeof *p->notes))
        p->notes[p->note_count++] = (batch_note){n->is.op, keep_string(b->to, n->origin), why};
}

void batch_add_check(batcher *b, value holds, batch_check_kind kind, const char *what) {
    batch_pass *p = b->pass;
    if (!make_room(b, (void *)&p->checks, &p->check_capacity, p->check_count, sizeof *p->checks))
        return;
    const dim id = p->next_check++;
    emit_node(b->to, OP_GUARD, &holds, 1, &id, 1);
    p->checks[p->check_count++] =
        (batch_check){id, kind, graph_origin(b->to), keep_string(b->to, what)};
}

/* Finds the first free guard id, and refuses what has been fused. */
static status survey(const graph *g, int64_t *next_check) {
    for (int id = 0; id < g->node_count; id++) {
        value n = g->nodes[id];
        if (n->is.op == OP_FUSED)
            return fail(RUSH_UNSUPPORTED, "batch: a graph is batched before it is fused");
        if (n->is.op == OP_GUARD && n->is.attrs[0] > INT64_MAX / 2)
            return fail(RUSH_UNSUPPORTED, "batch: a guard's id leaves no room for new ones");
        if (n->is.op == OP_GUARD && n->is.attrs[0] >= *next_check)
            *next_check = n->is.attrs[0] + 1;
        for (int i = 0; i < REGIONS_MAX && n->is.regions[i]; i++)
            TRY(survey(n->is.regions[i], next_check));
    }
    return RUSH_OK;
}

static void add_output(batcher *b, batched x, uint32_t *ragged) {
    *ragged = batch_ragged_axes(b, x.type);
    graph_output(b->to, batch_packed(b, x));
    for (int axis = 0; axis < x.type.rank; axis++)
        if (*ragged >> axis & 1)
            graph_output(b->to, batch_offsets(b, x.type.shape[axis]));
}

static void *keep_list(graph *g, const void *items, size_t count, size_t size) {
    void *kept = graph_alloc(g, count, size);
    return kept && count > 0 ? memcpy(kept, items, count * size) : kept;
}

static void build(batch_pass *p, const graph *g, const batch_input *inputs, batch_result *out) {
    graph *to = out->graph;
    batched *values = graph_alloc(to, (size_t)g->input_count + g->output_count, sizeof *values);
    uint32_t *ragged = graph_alloc(to, (size_t)g->output_count, sizeof *ragged);
    batcher *b = graph_failed(to) ? NULL : batch_begin(p, to, g, inputs, values);
    if (!b)
        return;
    batched *outputs = values + g->input_count;
    batch_region(b, g, values, outputs);
    for (int i = 0; i < g->output_count && !graph_failed(to); i++)
        add_output(b, outputs[i], &ragged[i]);

    /* Guard nodes have taken over the requirements of ragged symbols. */
    for (int i = 0; i < p->symbol_count; i++)
        p->shared[i] = p->shared[i] || p->bound_once[i];
    sizes_keep_guards_within(to->sizes, p->shared);
    out->ragged = ragged;
    out->notes = keep_list(to, p->notes, p->note_count, sizeof *p->notes);
    out->checks = keep_list(to, p->checks, p->check_count, sizeof *p->checks);
    out->note_count = (int)p->note_count;
    out->check_count = (int)p->check_count;
}

status graph_batch(const graph *g, const batch_input *inputs, batch_result *out) {
    *out = (batch_result){0};
    int64_t next_check = 0;
    TRY(survey(g, &next_check));
    batch_pass *p = memory_new(1, sizeof *p);
    if (!p)
        return RUSH_NO_MEMORY;
    p->symbol_count = sizes_symbol_count(g->sizes);
    p->guard_count = sizes_guard_count(g->sizes);
    p->next_check = next_check;
    memset(p->shared, true, sizeof p->shared);

    sizes *table = sizes_clone(g->sizes);
    batch_result result = {.graph = table ? graph_create(table) : NULL};
    sizes_release(table);
    if (result.graph)
        build(p, g, inputs, &result);
    status code = result.graph ? graph_take_error(result.graph) : RUSH_NO_MEMORY;
    if (code == RUSH_OK)
        *out = result;
    else
        graph_destroy(result.graph);
    memory_free(p->notes);
    memory_free(p->checks);
    arena_free(&p->memory);
    memory_free(p);
    return code;
}
