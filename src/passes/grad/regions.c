/* The gradient of a region, and with it those of `fused` and `if`. Each computes again what it
 * needs of the region's values. */
#include "passes/grad/regions.h"

/* The seed of an `if` has its result's sizes, which equal the branch's only if that branch runs.
 * A slice would make that a guard on every run, so the seed is taken by index. */
static value add_seed(graph *draft, value holder, int output) {
    type wanted = draft->outputs[output]->type;
    if (holder->is.op != OP_IF)
        return graph_input(draft, wanted, NULL);
    value seed = graph_input(draft, holder->results[output], NULL);
    for (int at = 0; at < holder->is.attr_count; at += IF_ATTRS) {
        int axis = (int)holder->is.attrs[at + IF_AXIS];
        if (holder->is.attrs[at + IF_RESULT] == output)
            seed = emit_take(draft, seed, emit_iota(draft, wanted.shape[axis], 0, 1), axis);
    }
    return seed;
}

derivative differentiate_region(graph *g, value holder, const graph *region, const bool *seeded,
                                const bool *chosen) {
    size_t node_count = (size_t)region->node_count;
    value *outputs = (value *)graph_alloc(g, (size_t)region->output_count, sizeof(value));
    value *seeds = (value *)graph_alloc(g, (size_t)region->output_count, sizeof(value));
    value *targets = (value *)graph_alloc(g, node_count, sizeof(value));
    derivative d = {.gradients = (value *)graph_alloc(g, node_count, sizeof(value))};
    graph *draft = graph_region(g);
    graph_copy_all(draft, region);
    if (!seeded || !chosen || graph_failed(g))
        return d;

    int seed_count = 0;
    for (int i = 0; i < region->output_count; i++) {
        outputs[seed_count] = draft->outputs[i];
        seeds[seed_count] = add_seed(draft, holder, i);
        seed_count += seeded[i];
    }
    int target_count = 0;
    for (int id = 0; id < region->node_count; id++)
        if (chosen[id])
            targets[target_count++] = draft->nodes[id];
    emit_gradients(draft, outputs, seeds, seed_count, targets, target_count, targets);

    d.replay = replay_of(g, draft);
    for (int id = 0, next = 0; id < region->node_count && !graph_failed(g); id++) {
        d.gradients[id] = chosen[id] ? targets[next++] : NULL;
        replay_want(&d.replay, d.gradients[id]);
    }
    return d;
}

/* For a region whose inputs stand for the operands that `wanted` describes. */
static derivative differentiate_for_operands(graph *g, value holder, const graph *region,
                                             const bool *seeded, const bool *wanted) {
    bool *chosen = graph_alloc(g, (size_t)region->node_count, sizeof(bool));
    for (int i = 0; chosen && i < region->input_count; i++)
        chosen[region->inputs[i]->id] = wanted[i];
    derivative d = differentiate_region(g, holder, region, seeded, chosen);
    if (!graph_failed(g))
        replay_complete(g, &d.replay);
    return d;
}

void grad_fused(graph *g, const pullback *p) {
    const graph *region = p->is->regions[0];
    bool *seeded = graph_alloc(g, (size_t)region->output_count, sizeof(bool));
    if (!seeded)
        return;
    for (int i = 0; i < region->output_count; i++)
        seeded[i] = (i == 0 ? p->dy : p->result_gradients[i]) != NULL;
    derivative d = differentiate_for_operands(g, p->y, region, seeded, p->wanted);
    if (graph_failed(g))
        return;
    for (int i = 0; i < region->input_count; i++)
        replay_give_input(&d.replay, i, p->x[i]);
    for (int i = 0; i < region->output_count; i++)
        if (seeded[i])
            replay_give_input(&d.replay, region->input_count + i,
                              i == 0 ? p->dy : p->result_gradients[i]);
    replay_into(g, &d.replay);
    for (int i = 0; i < region->input_count; i++)
        p->dx[i] = replayed(&d.replay, d.gradients[region->inputs[i]->id]);
}

/* The branches of a backward `if`. Operands are numbered without the condition. */
typedef struct branches {
    const pullback *p;
    derivative derivatives[REGIONS_MAX];
    graph *regions[REGIONS_MAX];
} branches;

static value branch_gradient(const branches *b, int side, int operand) {
    return b->derivatives[side].gradients[b->p->is->regions[side]->inputs[operand]->id];
}

static bool either_has_gradient(const branches *b, int operand) {
    return branch_gradient(b, 0, operand) || branch_gradient(b, 1, operand);
}

/* Passes in the forward operands and the gradients that either branch reads. Returns the count. */
static int pass_operands(branches *b, value *operands) {
    int forward_count = b->p->is->operand_count - 1;
    int count = 0;
    for (int i = 0; i < forward_count + b->p->y->result_count; i++) {
        if (!replay_needs_input(&b->derivatives[0].replay, i) &&
            !replay_needs_input(&b->derivatives[1].replay, i))
            continue;
        value v = i < forward_count ? b->p->x[1 + i] : b->p->result_gradients[i - forward_count];
        operands[count++] = v;
        for (int side = 0; side < REGIONS_MAX; side++)
            replay_give_input(&b->derivatives[side].replay, i,
                              graph_input(b->regions[side], v->type, NULL));
    }
    return count;
}

static void finish_branch(branches *b, int side) {
    graph *region = b->regions[side];
    replay *r = &b->derivatives[side].replay;
    replay_into(region, r);
    for (int i = 0; i < b->p->is->operand_count - 1; i++) {
        value dx = replayed(r, branch_gradient(b, side, i));
        if (either_has_gradient(b, i))
            graph_output(region, dx ? dx : emit_zeros(region, b->p->x[1 + i]->type));
    }
}

void grad_if(graph *g, const pullback *p) {
    int result_count = p->y->result_count;
    bool *seeded = graph_alloc(g, (size_t)result_count, sizeof(bool));
    size_t most_operands = (size_t)p->is->operand_count + (size_t)result_count;
    value *operands = (value *)graph_alloc(g, most_operands, sizeof(value));
    for (int i = 0; seeded && i < result_count; i++)
        seeded[i] = p->result_gradients[i] != NULL;
    branches b = {.p = p};
    for (int side = 0; side < REGIONS_MAX; side++) {
        b.derivatives[side] =
            differentiate_for_operands(g, p->y, p->is->regions[side], seeded, p->wanted + 1);
        b.regions[side] = graph_region(g);
    }
    if (!b.derivatives[0].replay.from || !b.derivatives[1].replay.from || graph_failed(g))
        return;

    operands[0] = p->x[0];
    int count = 1 + pass_operands(&b, operands + 1);
    for (int side = 0; side < REGIONS_MAX; side++)
        finish_branch(&b, side);
    value choice = graph_emit(
        g, &(operation){OP_IF, count, 0, operands, NULL, {0}, {b.regions[0], b.regions[1]}});
    for (int i = 0, result = 0; i < p->is->operand_count - 1; i++)
        if (either_has_gradient(&b, i))
            p->dx[1 + i] = emit_result(g, choice, result++);
}
