/* Weighs saving against computing again, as a minimum cut between the two runs.
 *
 * Each value has an edge from `made` to `read`, which is cut if it is saved. A value whose `made`
 * lies on the sink's side is computed in the backward run, and cuts its edge from the source. */
#include "passes/training/saving.h"

#include "passes/equal_nodes.h"
#include "passes/estimate.h"
#include "passes/grad/rule.h"
#include "passes/training/ancestry.h"
#include "passes/training/flow.h"

#include <math.h>

/* Costs, in one unit. That of a byte stands for the memory that it holds as well as for time. */
enum {
    PER_PRIVATE_BYTE = 3, /* the forward run puts it in a tensor anyway */
    PER_STORED_BYTE = 4,  /* the forward run writes it out anyway */
    PER_FUSED_BYTE = 6,   /* it would have stayed inside a kernel */
    PER_COPIED_BYTE = 8,
    PER_TENSOR = 1 << 16,

    PER_CHEAP_ELEMENT = 2,
    PER_COSTLY_ELEMENT = 8,
    PER_OTHER_ELEMENT = 1 << 10,
    PER_NODE = 1 << 11
};

typedef struct facts {
    bool backward; /* only the backward run can compute it */
    bool constant; /* it depends on no input */
    bool active;   /* a gradient of the part's outputs can reach it */
    bool stored;   /* the forward run writes it to memory */
    bool exact;    /* a rule looks for equal elements in it, so not a bit may change */
} facts;

typedef struct chooser {
    const saving_problem *problem;
    const graph *graph;
    keeping *keep;
    arena scratch;
    value *same;
    facts *facts;
    network network;
} chooser;

static bool is_view(value n) {
    return op_table[n->is.op].family == FAMILY_VIEW ||
           (n->is.op == OP_DETACH && n->is.operand_count == 1);
}

bool node_is_cheap(value n) {
    op_family family = op_table[n->is.op].family;
    return family == FAMILY_ELEMENTWISE || family == FAMILY_RANDOM || is_view(n) ||
           n->is.op == OP_DETACH || n->is.op == OP_IOTA || n->is.op == OP_CONSTANT ||
           n->is.op == OP_CHANNEL_AFFINE;
}

static bool is_forward(const chooser *c, value n) {
    return n->id < c->problem->forward_count;
}

static value operand_of(const chooser *c, value n, int index) {
    return c->same[n->is.operands[index]->id];
}

static void trace_forwards(const chooser *c) {
    for (int id = 0; id < c->graph->node_count; id++) {
        value n = c->graph->nodes[id];
        facts *f = &c->facts[id];
        /* A region is never found equal to another, so a later set of rules could not use it. */
        f->backward = !is_forward(c, n) && (n->is.op == OP_INPUT || n->is.regions[0]);
        f->constant = n->is.op != OP_INPUT && !op_has(n->is.op, OP_TUPLE);
        for (int i = 0; i < n->is.operand_count; i++) {
            facts *x = &c->facts[operand_of(c, n, i)->id];
            f->backward |= x->backward;
            f->constant &= x->constant;
            x->stored |= is_forward(c, n) && !node_is_elementwise(n);
        }
        op_family family = op_table[n->is.op].family;
        f->stored = !node_is_cheap(n) && family != FAMILY_MATMUL && family != FAMILY_CONVOLUTION;
    }
}

static void trace_gradients(const chooser *c) {
    const graph *g = c->graph;
    for (int i = 0; i < g->output_count; i++)
        c->facts[g->outputs[i]->id].active = true;
    for (int id = c->problem->forward_count - 1; id >= 0; id--) {
        value n = g->nodes[id];
        for (int i = 0; c->facts[id].active && i < n->is.operand_count; i++)
            c->facts[n->is.operands[i]->id].active |= gradient_passes(n, i);
    }
    for (int id = 0; id < g->node_count; id++)
        if (g->nodes[id]->is.op == OP_RESULT)
            c->facts[id].active |= c->facts[g->nodes[id]->is.operands[0]->id].active;
}

/* What holds the elements that `x` shows. */
static value viewed(const chooser *c, value x) {
    while (is_view(x) && c->problem->custody[x->id] == CUSTODY_NONE)
        x = x->is.operands[0];
    return x;
}

/* This looks at the nodes as the rules made them. One that happens to equal a tensor of the
 * caller's is not a reading of that tensor. */
static void note_what_rules_read(const chooser *c, const ancestry *needed) {
    for (int k = 0; k < needed->count; k++) {
        value n = needed->nodes[k];
        bool matches = (n->is.op == OP_EQ || n->is.op == OP_NE) &&
                       !c->facts[n->is.operands[0]->id].constant &&
                       !c->facts[n->is.operands[1]->id].constant;
        for (int i = 0; !is_forward(c, n) && i < n->is.operand_count; i++) {
            value x = viewed(c, n->is.operands[i]);
            if (c->problem->custody[x->id] == CUSTODY_CALLER)
                c->keep[x->id] = KEEP_IN_PLACE;
            c->facts[x->id].exact |= matches && is_forward(c, x);
        }
    }
}

static bool may_save(const chooser *c, value n) {
    return value_is_tensor(n) && (!c->problem->varies[n->id] || c->facts[n->id].active);
}

static bool may_compute_again(const chooser *c, value n) {
    if (n->is.op == OP_INPUT)
        return false;
    if (n->is.op == OP_RESULT)
        return !may_save(c, n) || !is_forward(c, n->is.operands[0]);
    if (!is_forward(c, n) || !may_save(c, n))
        return true;
    return node_is_cheap(n) && !c->facts[n->id].exact;
}

static int64_t as_capacity(double cost) {
    return (int64_t)fmin(cost, (double)FLOW_CAPACITY_MAX);
}

static int64_t cost_of_saving(const chooser *c, value n) {
    if (!may_save(c, n))
        return FLOW_UNCUTTABLE;
    double bytes = estimate_bytes(c->graph->sizes, &n->type);
    custody held = c->problem->custody[n->id];
    if (held == CUSTODY_PRIVATE)
        return as_capacity(bytes * PER_PRIVATE_BYTE + 1);
    int price = c->facts[n->id].stored ? PER_STORED_BYTE : PER_FUSED_BYTE;
    if (held == CUSTODY_CALLER || is_view(n))
        price = PER_COPIED_BYTE;
    return as_capacity(bytes * price + PER_TENSOR);
}

static int64_t cost_of_computing_again(const chooser *c, value n) {
    if (!may_compute_again(c, n))
        return FLOW_UNCUTTABLE;
    /* A rule's own node is computed once, on whichever side. */
    if (!is_forward(c, n) || is_view(n))
        return 0;
    bool costly = op_has(n->is.op, OP_COSTLY) || op_table[n->is.op].family == FAMILY_RANDOM;
    int price = costly ? PER_COSTLY_ELEMENT : PER_CHEAP_ELEMENT;
    double count = estimate_count(c->graph->sizes, &n->type);
    return as_capacity(count * (node_is_cheap(n) ? price : PER_OTHER_ELEMENT) + PER_NODE);
}

static int made(value n) {
    return FLOW_FIRST_VERTEX + 2 * n->id;
}

static int read(value n) {
    return made(n) + 1;
}

static bool is_at_hand(const chooser *c, value n) {
    return c->keep[n->id] == KEEP_IN_PLACE || c->facts[n->id].constant;
}

static bool ends_search(const void *context, value n) {
    return is_at_hand(context, n) || !may_compute_again(context, n);
}

static bool is_undecided(const chooser *c, value n) {
    return !c->facts[n->id].backward && !is_at_hand(c, n);
}

static void connect(chooser *c, value n) {
    bool backward = c->facts[n->id].backward;
    for (int i = 0; (backward || !ends_search(c, n)) && i < n->is.operand_count; i++) {
        value x = operand_of(c, n, i);
        if (is_undecided(c, x))
            network_add(&c->network, read(x), backward ? FLOW_SINK : made(n), FLOW_UNCUTTABLE);
    }
    if (is_undecided(c, n)) {
        network_add(&c->network, FLOW_SOURCE, made(n), cost_of_computing_again(c, n));
        network_add(&c->network, made(n), read(n), cost_of_saving(c, n));
    }
}

static status cut(chooser *c, const ancestry *needed) {
    c->network.vertex_count = FLOW_FIRST_VERTEX + 2 * c->graph->node_count;
    bool *source_side = arena_new(&c->scratch, (size_t)c->network.vertex_count, sizeof(bool));
    if (!source_side)
        return RUSH_NO_MEMORY;
    for (int k = 0; k < needed->count; k++)
        connect(c, needed->nodes[k]);
    for (int i = 0; i < c->problem->gradient_count; i++) {
        value gradient = c->same[c->problem->gradients[i]->id];
        if (is_undecided(c, gradient))
            network_add(&c->network, read(gradient), FLOW_SINK, FLOW_UNCUTTABLE);
    }
    TRY(network_cut(&c->network, source_side));
    for (int k = 0; k < needed->count; k++) {
        value n = needed->nodes[k];
        if (source_side[made(n)] && !source_side[read(n)])
            c->keep[n->id] =
                c->problem->custody[n->id] == CUSTODY_PRIVATE ? KEEP_IN_PLACE : KEEP_IN_NEW_TENSOR;
    }
    return RUSH_OK;
}

static status choose(chooser *c) {
    const saving_problem *problem = c->problem;
    size_t count = (size_t)c->graph->node_count;
    ancestry needed = {0};
    c->same = arena_new(&c->scratch, count, sizeof(value));
    c->facts = arena_new(&c->scratch, count, sizeof(facts));
    if (!c->same || !c->facts || !ancestry_prepare(&needed, c->graph, &c->scratch))
        return RUSH_NO_MEMORY;
    TRY(find_equal_nodes(c->graph, NULL, c->same));
    trace_forwards(c);
    trace_gradients(c);
    ancestry_add(&needed, problem->gradients, problem->gradient_count);
    note_what_rules_read(c, &needed);

    ancestry_clear(&needed);
    needed.same = c->same;
    needed.is_given = ends_search;
    needed.context = c;
    ancestry_add(&needed, problem->gradients, problem->gradient_count);
    return cut(c, &needed);
}

status choose_saved(const saving_problem *problem, keeping *keep) {
    for (int id = 0; id < problem->graph->node_count; id++)
        keep[id] = KEEP_NOTHING;
    chooser c = {.problem = problem, .graph = problem->graph, .keep = keep};
    status outcome = choose(&c);
    network_free(&c.network);
    arena_free(&c.scratch);
    return outcome;
}
