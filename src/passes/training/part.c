/* Cuts one part out of the whole graph, differentiates it, and finds tensors for what it saves. */
#include "passes/training/part.h"

#include "ir/rewrite.h"
#include "passes/equal_nodes.h"
#include "passes/grad/grad.h"
#include "passes/grad/paths.h"

typedef struct maker {
    assembly *assembly;
    part *part;
    arena scratch;
    graph *unmerged;
    int forward_count;
    value *sources; /* by id in the part's graph: the same value in the whole one */
    value *gradients;
} maker;

static void *scratch_list(maker *m, int count, size_t size) {
    return arena_new(&m->scratch, (size_t)count, size);
}

static status reserve_list(maker *m, int room, slot_list *list, value **nodes) {
    arena *memory = &m->assembly->joint->memory;
    list->slots = arena_new(memory, (size_t)room, sizeof(int));
    *nodes = arena_new(memory, (size_t)room, sizeof(value));
    return list->slots && *nodes ? RUSH_OK : RUSH_NO_MEMORY;
}

static void append(slot_list *list, value *nodes, int slot, value v) {
    nodes[list->count] = v;
    list->slots[list->count++] = slot;
}

/* Besides its own nodes, a part takes in whatever it might do better to compute again. */
static bool is_given(const void *context, value n) {
    const assembly *a = context;
    if (n->is.op == OP_RESULT)
        return a->division.part[n->is.operands[0]->id] != a->current;
    if (a->division.part[n->id] == a->current)
        return false;
    const standing *s = &a->nodes[n->id];
    return s->slot != NO_TENSOR || !(s->constant || node_is_cheap(n));
}

static status cut_out(maker *m) {
    assembly *a = m->assembly;
    int count = 0;
    for (value n = a->first_outputs[a->current]; n; n = a->nodes[n->id].next_output)
        count++;
    value *outputs = scratch_list(m, count, sizeof(value));
    m->unmerged = graph_create(a->whole->sizes);
    if (!outputs || !m->unmerged)
        return RUSH_NO_MEMORY;
    int place = count;
    for (value n = a->first_outputs[a->current]; n; n = a->nodes[n->id].next_output)
        outputs[--place] = n;

    a->ancestry.is_given = is_given;
    a->ancestry.context = a;
    ancestry_add(&a->ancestry, outputs, count);
    ancestry_copy(&a->ancestry, m->unmerged, a->map);
    for (int i = 0; i < count; i++)
        graph_output(m->unmerged, a->map[outputs[i]->id]);
    return graph_take_error(m->unmerged);
}

/* The node of the whole graph from which a node of `unmerged` was copied. */
static value original(const maker *m, value unmerged) {
    return m->assembly->ancestry.nodes[unmerged->id];
}

/* Merging comes before the gradients, of which there are then fewer too. */
static status merge(maker *m) {
    const graph *from = m->unmerged;
    value *same = scratch_list(m, from->node_count, sizeof(value));
    value *map = scratch_list(m, from->node_count, sizeof(value));
    m->sources = scratch_list(m, from->node_count, sizeof(value));
    graph *g = m->part->graph = graph_create(from->sizes);
    if (!same || !map || !m->sources || !g)
        return RUSH_NO_MEMORY;
    TRY(find_equal_nodes(from, NULL, same));
    for (int id = 0; id < from->node_count && !graph_failed(g); id++) {
        value n = from->nodes[id];
        map[id] = same[id] == n ? graph_copy_mapped(g, n, map) : map[same[id]->id];
        if (same[id] == n || m->assembly->nodes[original(m, n)->id].slot != NO_TENSOR)
            m->sources[map[id]->id] = original(m, n);
    }
    for (int i = 0; i < from->output_count && !graph_failed(g); i++)
        graph_output(g, map[from->outputs[i]->id]);
    m->forward_count = g->node_count;
    return graph_take_error(g);
}

static const standing *standing_of(const maker *m, value n) {
    return &m->assembly->nodes[m->sources[n->id]->id];
}

/* Appends the gradients, and lists the inputs that get one. */
static status differentiate(maker *m) {
    const assembly *a = m->assembly;
    part *p = m->part;
    graph *g = p->graph;
    value *seeds = scratch_list(m, g->output_count, sizeof(value));
    value *inputs = scratch_list(m, g->input_count, sizeof(value));
    m->gradients = scratch_list(m, g->input_count, sizeof(value));
    if (!seeds || !inputs || !m->gradients)
        return RUSH_NO_MEMORY;
    int count = 0;
    for (int i = 0; i < g->input_count; i++) {
        int source = m->sources[g->inputs[i]->id]->id;
        if (a->varies[source] && a->division.part[source] != a->current)
            inputs[count++] = g->inputs[i];
    }
    for (int i = 0; i < g->output_count; i++)
        seeds[i] = graph_input(g, g->outputs[i]->type, NULL);
    TRY(graph_take_error(g));
    TRY(graph_gradients(g, g->outputs, seeds, g->output_count, inputs, count, m->gradients));

    TRY(reserve_list(m, count, &p->shown.inputs, &p->inputs));
    for (int i = 0; i < count; i++) {
        if (!m->gradients[i])
            continue;
        m->gradients[p->shown.inputs.count] = m->gradients[i];
        append(&p->shown.inputs, p->inputs, standing_of(m, inputs[i])->slot, inputs[i]);
    }
    return RUSH_OK;
}

static bool is_forward(const void *context, value n) {
    return n->id < ((const maker *)context)->forward_count;
}

/* Copies into the whole graph the saved nodes that gradient rules made. */
static status move_forward(maker *m, const keeping *keep) {
    const graph *g = m->part->graph;
    value *map = scratch_list(m, g->node_count, sizeof(value));
    ancestry moved = {.is_given = is_forward, .context = m};
    if (!map || !ancestry_prepare(&moved, g, &m->scratch))
        return RUSH_NO_MEMORY;
    for (int id = 0; id < g->node_count; id++) {
        value n = g->nodes[id];
        if (is_forward(m, n))
            map[id] = m->sources[id];
        else if (keep[id] != KEEP_NOTHING)
            ancestry_add(&moved, &n, 1);
    }
    ancestry_copy(&moved, m->assembly->whole, map);
    m->sources = map;
    return graph_take_error(m->assembly->whole);
}

static status find_tensor(maker *m, value n, keeping keep, bool varies, int *slot) {
    assembly *a = m->assembly;
    value source = m->sources[n->id];
    if (keep == KEEP_IN_PLACE) {
        *slot = standing_of(m, n)->slot;
        return RUSH_OK;
    }
    if (varies || !is_forward(m, n))
        return assembly_add_output(a, source, slot);
    int *shared = &a->nodes[source->id].plain_slot;
    if (*shared == NO_TENSOR)
        TRY(assembly_add_output(a, source, shared));
    *slot = *shared;
    return RUSH_OK;
}

static status list_tensors(maker *m, const keeping *keep, const bool *varies) {
    part *p = m->part;
    const graph *g = p->graph;
    int count = 0;
    for (int id = 0; id < g->node_count; id++)
        count += keep[id] != KEEP_NOTHING;
    TRY(reserve_list(m, count, &p->shown.saved, &p->saved));
    TRY(reserve_list(m, count + g->output_count, &p->shown.outputs, &p->outputs));
    for (int i = 0; i < g->output_count; i++) {
        int slot = m->assembly->nodes[original(m, m->unmerged->outputs[i])->id].slot;
        append(&p->shown.outputs, p->outputs, slot, g->outputs[i]);
    }
    for (int id = 0; id < g->node_count; id++) {
        if (keep[id] == KEEP_NOTHING)
            continue;
        int slot = 0;
        TRY(find_tensor(m, g->nodes[id], keep[id], varies[id], &slot));
        append(&p->shown.saved, p->saved, slot, g->nodes[id]);
        if (keep[id] == KEEP_IN_NEW_TENSOR && varies[id])
            append(&p->shown.outputs, p->outputs, slot, g->nodes[id]);
    }
    return RUSH_OK;
}

static status save(maker *m) {
    const part *p = m->part;
    const graph *g = p->graph;
    custody *custodies = scratch_list(m, g->node_count, sizeof(custody));
    bool *varies = scratch_list(m, g->node_count, sizeof(bool));
    keeping *keep = scratch_list(m, g->node_count, sizeof(keeping));
    if (!custodies || !varies || !keep)
        return RUSH_NO_MEMORY;
    for (int id = 0; id < m->forward_count; id++)
        custodies[id] = standing_of(m, g->nodes[id])->custody;
    for (int i = 0; i < p->shown.inputs.count; i++)
        varies[p->inputs[i]->id] = true;
    mark_gradient_sources(g, false, varies);
    saving_problem problem = {.graph = g,
                              .forward_count = m->forward_count,
                              .gradients = m->gradients,
                              .gradient_count = p->shown.inputs.count,
                              .custody = custodies,
                              .varies = varies};
    TRY(choose_saved(&problem, keep));
    TRY(move_forward(m, keep));
    return list_tensors(m, keep, varies);
}

static status make_part(maker *m) {
    TRY(cut_out(m));
    TRY(merge(m));
    TRY(differentiate(m));
    return save(m);
}

status part_build(assembly *a, int index) {
    a->current = index;
    maker m = {.assembly = a, .part = &a->joint->parts[index]};
    status outcome = make_part(&m);
    for (int i = 0; i < a->ancestry.count; i++)
        a->map[a->ancestry.nodes[i]->id] = NULL;
    ancestry_clear(&a->ancestry);
    graph_destroy(m.unmerged);
    arena_free(&m.scratch);
    return outcome;
}
