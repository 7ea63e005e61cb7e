/* The batching pass from end to end, with its notes and its checks. */
#include "passes/batch/private.h"

#include <string.h>

static void *keep_list(graph *g, const void *items, size_t count, size_t size) {
    void *kept = graph_alloc(g, count, size);
    return kept && count > 0 ? memcpy(kept, items, count * size) : kept;
}

static const char *keep_string(graph *g, const char *string) {
    return string ? keep_list(g, string, strlen(string) + 1, 1) : NULL;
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
    value guard = graph_set_name(b->to, emit_node(b->to, OP_GUARD, &holds, 1, &id, 1), what);
    p->checks[p->check_count++] = (batch_check){id, kind, guard->origin, guard->name};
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

static void build(batch_pass *p, graph *to, const graph *g, const batch_input *inputs) {
    batched *values = graph_alloc(to, (size_t)g->input_count + g->output_count, sizeof *values);
    p->ragged = graph_alloc(to, (size_t)g->output_count, sizeof *p->ragged);
    batcher *b = graph_failed(to) ? NULL : batch_begin(p, to, g, inputs, values);
    if (!b)
        return;
    p->root = b;
    p->prologue = to->node_count;
    batched *outputs = values + g->input_count;
    batch_region(b, g, values, outputs);
    for (int i = 0; i < g->output_count && !graph_failed(to); i++)
        add_output(b, outputs[i], &p->ragged[i]);
}

/* Copies the pass's lists into the result's graph. */
static void report(const batch_pass *p, int output_count, batch_result *out) {
    graph *g = out->graph;
    batch_note *notes = keep_list(g, p->notes, p->note_count, sizeof *notes);
    batch_check *checks = keep_list(g, p->checks, p->check_count, sizeof *checks);
    for (size_t i = 0; notes && i < p->note_count; i++)
        notes[i].origin = keep_string(g, notes[i].origin);
    for (size_t i = 0; checks && i < p->check_count; i++) {
        checks[i].origin = keep_string(g, checks[i].origin);
        checks[i].what = keep_string(g, checks[i].what);
    }
    const uint32_t *ragged = keep_list(g, p->ragged, (size_t)output_count, sizeof *ragged);
    *out = (batch_result){g, ragged, notes, checks, (int)p->note_count, (int)p->check_count};
}

/* Copies the draft with its early binds moved up, so that they cut no segment of the real work. */
static void copy_in_stages(const batch_pass *p, graph *to, const graph *draft) {
    enum { LATE, COUNTING, BINDING };
    static const uint8_t order[] = {COUNTING, BINDING, LATE};
    uint8_t *stages = graph_alloc(to, (size_t)draft->node_count, sizeof *stages);
    value *map = (value *)graph_alloc(to, (size_t)draft->node_count, sizeof(value));
    if (!stages || !map)
        return;
    memset(stages, COUNTING, (size_t)p->prologue);
    for (const early_bind *bind = p->early; bind; bind = bind->next)
        stages[bind->id] = BINDING;
    for (int id = draft->node_count - 1; id >= 0; id--)
        for (int i = 0; stages[id] != LATE && i < draft->nodes[id]->is.operand_count; i++)
            stages[draft->nodes[id]->is.operands[i]->id] = COUNTING;
    for (size_t turn = 0; turn < sizeof order; turn++)
        for (int id = 0; id < draft->node_count; id++)
            if (stages[id] == order[turn])
                map[id] = graph_copy_mapped(to, draft->nodes[id], map);
    for (int i = 0; i < draft->output_count; i++)
        graph_output(to, map[draft->outputs[i]->id]);
}

/* Guard nodes have taken over the requirements of ragged symbols. With no examples they hold for
 * any shared sizes, so the draft is built again, and finds for itself what it needs of those. */
static status finish(batch_pass *p, const graph *draft, int output_count, batch_result *out) {
    for (int i = 0; i < p->symbol_count; i++)
        p->shared[i] = p->shared[i] || p->bound_once[i];
    sizes_forget_guards_outside(draft->sizes, p->shared);
    batch_result result = {.graph = graph_create(draft->sizes)};
    if (!result.graph)
        return RUSH_NO_MEMORY;
    copy_in_stages(p, result.graph, draft);
    report(p, output_count, &result);
    status code = graph_take_error(result.graph);
    if (code == RUSH_OK)
        *out = result;
    else
        graph_destroy(result.graph);
    return code;
}

static status run_pass(batch_pass *p, const graph *g, const batch_input *inputs,
                       batch_result *out) {
    TRY(survey(g, &p->next_check));
    sizes *table = sizes_clone(g->sizes);
    graph *draft = table ? graph_create(table) : NULL;
    sizes_release(table);
    if (!draft)
        return RUSH_NO_MEMORY;
    build(p, draft, g, inputs);
    status code = graph_take_error(draft);
    if (code == RUSH_OK)
        code = finish(p, draft, g->output_count, out);
    graph_destroy(draft);
    return code;
}

status graph_batch(const graph *g, const batch_input *inputs, batch_result *out) {
    *out = (batch_result){0};
    batch_pass *p = memory_new(1, sizeof *p);
    if (!p)
        return RUSH_NO_MEMORY;
    p->symbol_count = sizes_symbol_count(g->sizes);
    p->guard_count = sizes_guard_count(g->sizes);
    memset(p->shared, true, sizeof p->shared);
    status code = run_pass(p, g, inputs, out);
    memory_free(p->notes);
    memory_free(p->checks);
    arena_free(&p->memory);
    memory_free(p);
    return code;
}
