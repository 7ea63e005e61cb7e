/* Makes a part's backward graph for some of its seeds and inputs.
 *
 * The rules are applied afresh, so a missing seed costs nothing. What they make of the forward
 * values equals nodes that they made when the part was built, which is how they find what it saved.
 */
#include "ir/builder.h"
#include "passes/equal_nodes.h"
#include "passes/grad/grad.h"
#include "passes/training/part.h"

typedef struct request {
    const part *part;
    arena scratch;
    graph *extended; /* a copy of the part's graph, with the new gradients */
    graph *backward;
    value *seeds, *gradients;
    int seed_count, gradient_count;
    value *map; /* from `extended` to `backward` */
} request;

static void *scratch_list(request *r, int count, size_t size) {
    return arena_new(&r->scratch, (size_t)count, size);
}

static status differentiate(request *r, const bool *seeded, bool *wanted) {
    const part *p = r->part;
    graph *g = r->extended;
    value *outputs = scratch_list(r, p->shown.outputs.count, sizeof(value));
    r->seeds = scratch_list(r, p->shown.outputs.count, sizeof(value));
    r->gradients = scratch_list(r, p->shown.inputs.count, sizeof(value));
    if (!outputs || !r->seeds || !r->gradients)
        return RUSH_NO_MEMORY;
    graph_copy_all(g, p->graph);
    for (int i = 0; i < p->shown.outputs.count && !graph_failed(g); i++) {
        if (!seeded[i])
            continue;
        outputs[r->seed_count] = g->nodes[p->outputs[i]->id];
        r->seeds[r->seed_count++] = graph_input(g, p->outputs[i]->type, NULL);
    }
    TRY(graph_take_error(g));

    int count = 0;
    for (int i = 0; i < p->shown.inputs.count; i++)
        if (wanted[i])
            r->gradients[count++] = g->nodes[p->inputs[i]->id];
    TRY(graph_gradients(g, outputs, r->seeds, r->seed_count, r->gradients, count, r->gradients));
    const value *next = r->gradients;
    for (int i = 0; i < p->shown.inputs.count; i++) {
        value gradient = wanted[i] ? *next++ : NULL;
        wanted[i] = gradient != NULL;
        if (gradient)
            r->gradients[r->gradient_count++] = gradient;
    }
    return RUSH_OK;
}

static bool is_input(const void *context, value n) {
    return ((const request *)context)->map[n->id] != NULL;
}

/* Lists the nodes that read a seed in their order, and each other one just before its first reader,
 * so that what is computed again is in memory only while it is needed. */
static status schedule(request *r, ancestry *needed) {
    const graph *g = r->extended;
    bool *reads_seed = scratch_list(r, g->node_count, sizeof(bool));
    if (!reads_seed)
        return RUSH_NO_MEMORY;
    for (int i = 0; i < r->seed_count; i++)
        reads_seed[r->seeds[i]->id] = true;
    ancestry_add(needed, r->gradients, r->gradient_count);
    for (int k = 0; k < needed->count; k++) {
        value n = needed->nodes[k];
        if (n->is.op == OP_INPUT && !is_input(r, n))
            return fail(RUSH_UNSUPPORTED, "a gradient needs a value that was not saved");
        for (int i = 0; i < n->is.operand_count; i++)
            reads_seed[n->id] |= reads_seed[needed->same[n->is.operands[i]->id]->id];
    }
    ancestry_clear(needed);
    for (int id = 0; id < g->node_count; id++)
        if (reads_seed[id])
            ancestry_add(needed, (const value *)&g->nodes[id], 1);
    ancestry_add(needed, r->gradients, r->gradient_count);
    return RUSH_OK;
}

static status cut_out(request *r) {
    const graph *g = r->extended;
    value *same = scratch_list(r, g->node_count, sizeof(value));
    r->map = scratch_list(r, g->node_count, sizeof(value));
    ancestry needed = {.same = same, .is_given = is_input, .context = r};
    if (!same || !r->map || !ancestry_prepare(&needed, g, &r->scratch))
        return RUSH_NO_MEMORY;
    TRY(find_equal_nodes(g, NULL, same));
    for (int i = 0; i < r->part->shown.saved.count; i++) {
        value saved = r->part->saved[i];
        r->map[saved->id] = graph_input(r->backward, saved->type, saved->name);
    }
    for (int i = 0; i < r->seed_count; i++)
        r->map[r->seeds[i]->id] = graph_input(r->backward, r->seeds[i]->type, NULL);
    TRY(schedule(r, &needed));
    ancestry_copy(&needed, r->backward, r->map);
    for (int i = 0; i < r->gradient_count; i++)
        graph_output(r->backward, r->map[same[r->gradients[i]->id]->id]);
    TRY(graph_take_error(r->backward));
    return graph_adopt_unbound_symbols(r->backward);
}

status joint_backward(const joint *j, int index, const bool *seeded, bool *wanted, graph **result) {
    request r = {.part = &j->parts[index]};
    sizes *table = sizes_clone(r.part->graph->sizes);
    r.extended = table ? graph_create(table) : NULL;
    r.backward = r.extended ? graph_create(table) : NULL;
    sizes_release(table);
    status outcome = r.backward ? differentiate(&r, seeded, wanted) : RUSH_NO_MEMORY;
    if (outcome == RUSH_OK)
        outcome = cut_out(&r);
    graph_destroy(r.extended);
    arena_free(&r.scratch);
    if (outcome == RUSH_OK)
        *result = r.backward;
    else
        graph_destroy(r.backward);
    return outcome;
}
