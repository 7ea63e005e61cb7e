/* The batching rule of `if`. A shared condition chooses for all the examples. Any other parts them
 * in two, and each branch computes only its own.
 *
 * A branch *gives* the data of each result, laid over the axes whose sizes may differ between
 * examples, and then, if the listed sizes do, each example's value of each. */
#include "passes/batch/control.h"
#include "passes/batch/rules.h"

typedef struct choice {
    batcher *b;
    value node;
    const batched *operands; /* without the condition */
    int operand_count, listed_count;
    bool sizes_vary;   /* the listed sizes differ between examples */
    bool *stay_shared; /* by result */
} choice;

typedef struct branch {
    const graph *old;
    batcher *b;
    batched *inputs, *outputs;
    bool *varies; /* by node */
    value *given;
} branch;

static const dim *listed(const choice *c, int index) {
    return &c->node->is.attrs[(ptrdiff_t)IF_ATTRS * index];
}

static dim listed_size_in(const choice *c, const branch *side, int index) {
    return side->old->outputs[listed(c, index)[IF_RESULT]]->type.shape[listed(c, index)[IF_AXIS]];
}

static int given_count(const choice *c) {
    return c->node->result_count + (c->sizes_vary ? c->listed_count : 0);
}

static uint32_t listed_axes(const choice *c, int result) {
    uint32_t axes = 0;
    for (int i = 0; i < c->listed_count; i++)
        if (listed(c, i)[IF_RESULT] == result)
            axes |= 1U << listed(c, i)[IF_AXIS];
    return axes;
}

static uint32_t row_axes(const choice *c, int result) {
    return batch_ragged_axes(c->b, c->node->results[result]) |
           (c->sizes_vary ? listed_axes(c, result) : 0);
}

static branch branch_begin(const choice *c, int index) {
    batcher *b = c->b;
    const graph *old = c->node->is.regions[index];
    size_t most_given = (size_t)c->node->result_count + c->listed_count;
    branch side = {.old = old,
                   .inputs = batch_alloc(b, (size_t)old->input_count, sizeof(batched)),
                   .outputs = batch_alloc(b, (size_t)old->output_count, sizeof(batched)),
                   .varies = batch_alloc(b, (size_t)old->node_count, sizeof(bool)),
                   .given = (value *)batch_alloc(b, most_given, sizeof(value))};
    if (graph_failed(b->to))
        return side;
    for (int i = 0; i < old->input_count; i++)
        side.varies[old->inputs[i]->id] = c->operands[i].is_batched;
    find_varying_nodes(b, old, side.varies);
    return side;
}

static void give(const choice *c, branch *side) {
    int count = c->node->result_count;
    for (int i = 0; i < count && !graph_failed(c->b->to); i++)
        side->given[i] = c->stay_shared[i]
                             ? side->outputs[i].data
                             : lay(side->b, side->outputs[i], axes_of(row_axes(c, i)));
    for (int i = count; i < given_count(c); i++)
        side->given[i] = batch_sizes(side->b, listed_size_in(c, side, i - count));
}

static void output_given(const choice *c, const branch *side) {
    for (int i = 0; i < given_count(c) && !graph_failed(c->b->to); i++)
        graph_output(side->b->to, side->given[i]);
}

static graph *open_region(const portal *p) {
    graph *region = graph_region(p->outside->to);
    for (int i = 0; i < p->count; i++)
        graph_input(region, p->values[i]->type, NULL);
    return region;
}

static void batch_in_region(branch *side, const portal *p) {
    graph *region = open_region(p);
    side->b = portal_enter(p, region, region->inputs, side->inputs);
    if (!graph_failed(region))
        batch_region(side->b, side->old, side->inputs, side->outputs);
}

/* The attributes of a new `if` whose regions give what a branch does. */
static int list_free_axes(const choice *c, batcher *b, dim *attrs) {
    int count = 0;
    for (int i = 0; i < c->listed_count && !c->sizes_vary; i++, count += IF_ATTRS) {
        int result = (int)listed(c, i)[IF_RESULT];
        int axis = (int)listed(c, i)[IF_AXIS];
        attrs[count + IF_RESULT] = result;
        attrs[count + IF_AXIS] =
            c->stay_shared[result] ? axis : batch_data_axis(b, c->node->results[result], axis);
        attrs[count + IF_SIZE] = listed(c, i)[IF_SIZE];
    }
    for (int result = 0; result < c->node->result_count; result++) {
        uint32_t axes = row_axes(c, result);
        if (axes == 0)
            continue;
        dim *total = &attrs[count + IF_SIZE];
        if ((axes & listed_axes(c, result)) != 0 ||
            !batch_find_total(b, batch_row_size(b, c->node->results[result]), total))
            *total = size_found_later(b->to);
        attrs[count + IF_RESULT] = result;
        attrs[count + IF_AXIS] = 0;
        count += IF_ATTRS;
    }
    return count;
}

/* Fills `given` from the new node. */
static void emit_if(const choice *c, const portal *p, value condition, graph *const *regions,
                    value *given) {
    batcher *b = p->outside;
    value *operands = (value *)batch_alloc(b, 1 + (size_t)p->count, sizeof(value));
    dim *attrs =
        batch_alloc(b, (size_t)c->listed_count + c->node->result_count, IF_ATTRS * sizeof(dim));
    if (graph_failed(b->to))
        return;
    operands[0] = condition;
    for (int i = 0; i < p->count; i++)
        operands[1 + i] = p->values[i];
    value made = graph_emit(b->to, &(operation){.op = OP_IF,
                                                .operand_count = 1 + p->count,
                                                .attr_count = list_free_axes(c, b, attrs),
                                                .operands = operands,
                                                .attrs = attrs,
                                                .regions = {regions[0], regions[1]}});
    for (int i = 0; i < given_count(c); i++)
        given[i] = emit_result(b->to, made, i);
}

static void settle_listed_sizes(const choice *c, const value *each) {
    for (int i = 0; i < c->listed_count && c->sizes_vary; i++)
        offer_sizes(c->b, listed(c, i)[IF_SIZE], each[i]);
    for (int i = 0; i < c->listed_count && c->sizes_vary; i++)
        expect_sizes(c->b, listed(c, i)[IF_SIZE], each[i]);
}

static void choose_for_all(choice *c, value condition, branch *sides, batched *out) {
    batcher *b = c->b;
    portal p = portal_open(b, c->node, c->operands, c->operand_count);
    for (int side = 0; side < REGIONS_MAX; side++)
        batch_in_region(&sides[side], &p);
    if (graph_failed(b->to))
        return;
    for (int i = 0; i < c->listed_count; i++)
        c->sizes_vary = c->sizes_vary || batch_is_ragged(b, listed(c, i)[IF_SIZE]) ||
                        batch_is_ragged(b, listed_size_in(c, &sides[0], i)) ||
                        batch_is_ragged(b, listed_size_in(c, &sides[1], i));
    for (int i = 0; i < c->node->result_count; i++)
        c->stay_shared[i] = !sides[0].outputs[i].is_batched && !sides[1].outputs[i].is_batched &&
                            row_axes(c, i) == 0;
    for (int side = 0; side < REGIONS_MAX; side++) {
        give(c, &sides[side]);
        output_given(c, &sides[side]);
    }
    value *given = sides[0].given;
    emit_if(c, &p, condition, (graph *[]){sides[0].b->to, sides[1].b->to}, given);
    if (graph_failed(b->to))
        return;
    settle_listed_sizes(c, given + c->node->result_count);
    for (int i = 0; i < c->node->result_count; i++)
        out[i] = c->stay_shared[i]
                     ? batch_shared(given[i])
                     : unlay(b, c->node->results[i], given[i], axes_of(row_axes(c, i)));
}

/* Whether a node of a branch does no work, cannot fail and spoils no gradient when there are no
 * examples. What is shared would still be computed. */
static bool is_idle_without_examples(const batcher *b, const branch *side, value n) {
    op_family family = op_table[n->is.op].family;
    if (n->is.op == OP_WHILE && batch_is_ragged(b, n->is.attrs[WHILE_LIMIT]))
        return true;
    if (n->is.op == OP_IF || n->is.op == OP_WHILE || n->is.op == OP_BIND)
        return side->varies[n->is.operands[0]->id];
    return side->varies[n->id] || family == FAMILY_LEAF || family == FAMILY_VIEW ||
           (family == FAMILY_ELEMENTWISE && n->type.rank == 0 && !dtype_is_float(n->type.dtype) &&
            !op_has(n->is.op, OP_MAY_FAIL));
}

/* What a branch gives for no examples. */
static graph *make_empty_region(const choice *c, const portal *p, const value *given) {
    graph *region = open_region(p);
    for (int i = 0; i < given_count(c) && !graph_failed(region); i++) {
        type t = given[i]->type;
        dim shape[RANK_MAX];
        for (int axis = 0; axis < t.rank; axis++)
            shape[axis] = t.shape[axis];
        if (i < c->node->result_count && row_axes(c, i) != 0)
            shape[0] = 0;
        graph_output(region, emit_zeros(region, (type){t.dtype, t.rank, shape}));
    }
    return region;
}

/* Marks the live nodes that can run ahead of the branch's region, whether or not that does. */
static void find_early_nodes(const batcher *b, const branch *side, const bool *live, bool *early) {
    bool follows_effect = false;
    for (int id = 0; id < side->old->node_count; id++) {
        value n = side->old->nodes[id];
        early[id] = live[id] && op_table[n->is.op].family != FAMILY_CONTROL &&
                    is_idle_without_examples(b, side, n) && reads_known_sizes(b, n) &&
                    !(follows_effect && op_has(n->is.op, OP_MAY_FAIL));
        for (int i = 0; i < n->is.operand_count; i++)
            early[id] = early[id] && early[n->is.operands[i]->id];
        follows_effect = follows_effect || node_has_effect(side->old, n);
    }
}

/* Runs the early nodes, and gives by node the values of those that the region reads. Leaves
 * `live` with what the region must compute. */
static batched *run_early_nodes(batcher *b, const branch *side, bool *live) {
    const graph *old = side->old;
    bool *early = batch_alloc(b, (size_t)old->node_count, sizeof(bool));
    batched *passed = batch_alloc(b, (size_t)old->node_count, sizeof *passed);
    const batched **map = (const batched **)batch_alloc(b, (size_t)old->node_count, sizeof *map);
    if (graph_failed(b->to))
        return NULL;
    find_early_nodes(b, side, live, early);
    for (int i = 0; i < old->input_count; i++)
        map[old->inputs[i]->id] = &side->inputs[i];
    batch_nodes(b, old, early, map);
    if (graph_failed(b->to))
        return NULL;
    for (int id = 0; id < old->node_count; id++) {
        value n = old->nodes[id];
        early[id] = early[id] && !n->constant;
        live[id] = live[id] && !early[id];
        for (int i = 0; live[id] && i < n->is.operand_count; i++)
            if (early[n->is.operands[i]->id])
                passed[n->is.operands[i]->id] = *map[n->is.operands[i]->id];
    }
    for (int i = 0; i < old->output_count; i++)
        if (early[old->outputs[i]->id])
            passed[old->outputs[i]->id] = *map[old->outputs[i]->id];
    return passed;
}

/* Puts what is not idle in an `if` on there being any example. */
static void run_unless_empty(const choice *c, branch *side, batcher *b) {
    const graph *old = side->old;
    bool *live = batch_find_live(b, old);
    batched *inside = batch_alloc(b, (size_t)old->node_count, sizeof *inside);
    const batched **map = (const batched **)batch_alloc(b, (size_t)old->node_count, sizeof *map);
    const batched *passed = graph_failed(b->to) ? NULL : run_early_nodes(b, side, live);
    if (!passed)
        return;
    portal p = portal_open(b, c->node, passed, old->node_count);
    graph *region = open_region(&p);
    side->b = portal_enter(&p, region, region->inputs, inside);
    for (int id = 0; id < old->node_count; id++)
        map[id] = inside[id].data ? &inside[id] : NULL;
    batch_nodes(side->b, old, live, map);
    for (int i = 0; i < old->output_count && !graph_failed(region); i++)
        side->outputs[i] = *map[old->outputs[i]->id];
    give(c, side);
    output_given(c, side);
    value any = emit_size(b->to, RUSH_BOOL, b->count);
    emit_if(c, &p, any, (graph *[]){region, make_empty_region(c, &p, side->given)}, side->given);
}

/* What is idle without examples stays out of any region. Its gradient then computes nothing again,
 * and an enclosing loop sees which rows it takes. */
static void run_on_subset(const choice *c, branch *side, value indices) {
    batcher *subset = batch_subset(c->b, indices);
    for (int i = 0; i < c->operand_count; i++)
        side->inputs[i] = batch_select(subset, c->operands[i]);
    for (int id = 0; id < side->old->node_count; id++) {
        if (!is_idle_without_examples(subset, side, side->old->nodes[id])) {
            run_unless_empty(c, side, subset);
            return;
        }
    }
    side->b = subset;
    batch_region(subset, side->old, side->inputs, side->outputs);
    give(c, side);
}

static void choose_for_each(choice *c, value conditions, branch *sides, batched *out) {
    graph *g = c->b->to;
    c->sizes_vary = true;
    parting parts = part_examples(c->b, conditions);
    run_on_subset(c, &sides[0], parts.chosen);
    run_on_subset(c, &sides[1], parts.others);
    if (graph_failed(g))
        return;
    value order = emit_concat(g, (value[]){parts.chosen, parts.others}, 2, 0);
    value *joined = sides[0].given;
    int count = c->node->result_count;
    for (int i = 0; i < given_count(c); i++) {
        joined[i] = emit_concat(g, (value[]){sides[0].given[i], sides[1].given[i]}, 2, 0);
        if (i >= count)
            joined[i] = emit_take(g, joined[i], invert_order(g, order), 0);
    }
    settle_listed_sizes(c, joined + count);
    for (int i = 0; i < count; i++)
        out[i] = restore_order(c->b, c->node->results[i], row_axes(c, i), joined[i], order);
}

bool batch_if(batcher *b, value n, const batched *in, batched *out) {
    choice c = {.b = b,
                .node = n,
                .operands = in + 1,
                .operand_count = n->is.operand_count - 1,
                .listed_count = n->is.attr_count / IF_ATTRS,
                .stay_shared = batch_alloc(b, (size_t)n->result_count, sizeof(bool))};
    branch sides[REGIONS_MAX];
    for (int side = 0; side < REGIONS_MAX; side++)
        sides[side] = branch_begin(&c, side);
    if (graph_failed(b->to))
        return true;
    if (in[0].is_batched)
        choose_for_each(&c, batch_packed(b, in[0]), sides, out);
    else
        choose_for_all(&c, in[0].data, sides, out);
    return true;
}
