/* Chooses what to take out of a loop's body, and computes it before the loop. */
#include "passes/batch/hoist.h"

#include "passes/rewriter.h"

/* A larger value is not worth keeping for every trip. */
enum { TRIP_ELEMENTS_MAX = 1 << 14 };

/* Where a node of the body can be computed. */
typedef enum place { ONCE, BY_TRIP, INSIDE } place;

typedef struct hoister {
    batcher *b;
    hoisting *h;
    const graph *body;
    const bool *live;
    place *places;
} hoister;

static bool can_leave(const hoister *o, value n) {
    op_family family = op_table[n->is.op].family;
    return family != FAMILY_RANDOM && (family != FAMILY_CONTROL || n->is.op == OP_GUARD) &&
           reads_known_sizes(o->b, n);
}

static bool is_small(const hoister *o, type t) {
    graph *g = o->b->to;
    int64_t count = 0;
    return batch_ragged_axes(o->b, t) == 0 &&
           size_hint(g->sizes, size_product(g, t.shape, t.rank), &count) &&
           count <= TRIP_ELEMENTS_MAX;
}

/* Whether the node reads a few rows of its first operand where they lie. */
static bool takes_rows(const hoister *o, value n) {
    if (n->is.op != OP_TAKE)
        return false;
    const type *x = &n->is.operands[0]->type;
    int axis = (int)n->is.attrs[0];
    return batch_is_ragged(o->b, x->shape[axis]) || size_product(o->b->to, x->shape, axis) == 1;
}

/* Each trip gets its own copy of a batched operand, and of one that only the iteration changes. The
 * latter would keep a costly node from sharing its weights. */
static bool suits_trips(const hoister *o, value n) {
    op_family family = op_table[n->is.op].family;
    bool costly = family == FAMILY_MATMUL || family == FAMILY_CONVOLUTION ||
                  family == FAMILY_NORM || family == FAMILY_ATTENTION;
    for (int i = 0; i < n->is.operand_count; i++) {
        value x = n->is.operands[i];
        bool varies = o->h->varies[x->id];
        if (o->places[x->id] == BY_TRIP
                ? costly && !varies
                : varies && !is_small(o, x->type) && !(i == 0 && takes_rows(o, n)))
            return false;
    }
    return n->is.op != OP_EXPAND && is_small(o, n->type);
}

static bool acts(value n) {
    return n->is.op == OP_GUARD || n->is.op == OP_HOST || node_holds_effect(n);
}

/* A node that may fail never passes an effect, nor leaves for where it might run in vain. Returns
 * whether an effect stays in the loop, which `trips_may_fail` takes to be false. */
static bool place_nodes(hoister *o, bool trips_may_fail) {
    const hoisting *h = o->h;
    bool follows_effect = false;
    bool effect_stays = false;
    for (int id = 0; id < o->body->node_count; id++) {
        value n = o->body->nodes[id];
        if (n->is.op == OP_INPUT || !o->live[id])
            continue;
        place at = can_leave(o, n) ? ONCE : INSIDE;
        for (int i = 0; i < n->is.operand_count; i++)
            if (o->places[n->is.operands[i]->id] > at)
                at = o->places[n->is.operands[i]->id];
        bool is_reached = !h->runs || (h->all_run && h->varies[id]);
        if (at == ONCE && node_may_fail(n) && (follows_effect || !is_reached))
            at = h->is_counted && h->varies[id] ? BY_TRIP : INSIDE;
        if (at == BY_TRIP && ((node_may_fail(n) && !trips_may_fail) || !suits_trips(o, n)))
            at = INSIDE;
        o->places[id] = at;
        follows_effect = follows_effect || (acts(n) && at != ONCE);
        effect_stays = effect_stays || (acts(n) && at == INSIDE);
    }
    return effect_stays;
}

/* Whether the loop reads the node's value from outside. What all examples share in an iteration,
 * the loop computes itself. */
static bool comes_from_outside(const hoister *o, int id) {
    if (o->body->nodes[id]->is.op == OP_CONSTANT)
        return false;
    return o->places[id] == ONCE || (o->places[id] == BY_TRIP &&
                                     (o->h->varies[id] || o->body->nodes[id]->is.op == OP_GUARD));
}

/* Finds what the loop computes or reads, and what is computed for all trips. */
static void find_needs(const hoister *o, bool *read, bool *for_trips) {
    const graph *body = o->body;
    for (int i = 0; i < body->output_count; i++)
        read[body->outputs[i]->id] = true;
    for (int id = body->node_count - 1; id >= 0; id--) {
        value n = body->nodes[id];
        bool needed = read[id] || node_has_effect(body, n);
        o->h->inside[id] = needed && !comes_from_outside(o, id);
        for_trips[id] = for_trips[id] || (needed && !o->h->inside[id] && o->places[id] == BY_TRIP);
        for (int i = 0; i < n->is.operand_count; i++) {
            int operand = n->is.operands[i]->id;
            read[operand] = read[operand] || o->h->inside[id];
            for_trips[operand] = for_trips[operand] || (for_trips[id] && o->places[id] == BY_TRIP);
        }
    }
}

/* Whether some arithmetic on floats is hoisted to where no example may need it. */
static bool may_compute_in_vain(const hoister *o) {
    for (int id = 0; o->h->runs && id < o->body->node_count; id++) {
        value n = o->body->nodes[id];
        op_family family = op_table[n->is.op].family;
        if (o->live[id] && o->places[id] == ONCE && family != FAMILY_LEAF &&
            family != FAMILY_VIEW && dtype_is_float(n->type.dtype) &&
            !(o->h->all_run && o->h->varies[id]))
            return true;
    }
    return false;
}

/* The same values, with no gradient unless the loop runs: zero times an infinite slope is NaN. */
static batched gate(const hoister *o, batched x) {
    graph *g = o->b->to;
    if (dtype_is_float(x.type.dtype) && !x.data->constant && !(x.is_batched && o->h->all_run))
        x.data = emit_binary(g, OP_DETACH, x.data, emit_keep(g, o->h->runs, x.data));
    return x;
}

static void compute_once(const hoister *o, const batched *operands, const batched **map,
                         bool *wanted) {
    const graph *body = o->body;
    bool gated = may_compute_in_vain(o);
    for (int i = 1 + (int)o->h->loop->is.attrs[WHILE_CARRIED]; i < body->input_count; i++) {
        int id = body->inputs[i]->id;
        o->h->values[id] = gated ? gate(o, operands[i]) : operands[i];
        map[id] = &o->h->values[id];
    }
    for (int id = 0; id < body->node_count; id++)
        wanted[id] = o->live[id] && o->places[id] == ONCE;
    batch_nodes(o->b, body, wanted, map);
    for (int id = 0; id < body->node_count && !graph_failed(o->b->to); id++)
        if (wanted[id])
            o->h->values[id] = *map[id];
}

static void compute_by_trip(const hoister *o, const bool *wanted, const batched **map) {
    batcher *b = o->b;
    const graph *body = o->body;
    dim limit = o->h->loop->is.attrs[WHILE_LIMIT];
    batcher *trips = batch_subset(b, batch_examples(b, limit));
    batched *selected = batch_alloc(b, (size_t)body->node_count, sizeof *selected);
    if (graph_failed(b->to))
        return;
    for (int id = 0; id < body->node_count; id++) {
        bool is_given = wanted[id] && o->places[id] == ONCE;
        if (is_given)
            selected[id] = batch_select(trips, o->h->values[id]);
        map[id] = is_given ? &selected[id] : NULL;
    }
    value iteration = body->inputs[0];
    selected[iteration->id] = batch_of(iteration->type, batch_positions(b, limit));
    map[iteration->id] = &selected[iteration->id];
    batch_nodes(trips, body, wanted, map);
    for (int id = 0; id < body->node_count && !graph_failed(b->to); id++) {
        o->h->by_trip[id] = wanted[id] && o->places[id] == BY_TRIP && comes_from_outside(o, id) &&
                            value_is_tensor(body->nodes[id]);
        if (o->h->by_trip[id])
            o->h->values[id] = (batched){body->nodes[id]->type, batch_packed(trips, *map[id]), true,
                                         batch_starts(b, limit)};
    }
}

void hoist(batcher *b, hoisting *h, const batched *operands) {
    const graph *body = h->loop->is.regions[0];
    size_t count = (size_t)body->node_count;
    hoister o = {b, h, body, batch_find_live(b, body), batch_alloc(b, count, sizeof(place))};
    const batched **map = (const batched **)batch_alloc(b, count, sizeof *map);
    bool *once = batch_alloc(b, count, sizeof(bool));
    bool *for_trips = batch_alloc(b, count, sizeof(bool));
    bool *read = batch_alloc(b, count, sizeof(bool));
    h->inside = batch_alloc(b, count, sizeof(bool));
    h->by_trip = batch_alloc(b, count, sizeof(bool));
    h->values = batch_alloc(b, count, sizeof(batched));
    if (graph_failed(b->to))
        return;
    for (int i = 0; i <= h->loop->is.attrs[WHILE_CARRIED]; i++)
        o.places[body->inputs[i]->id] = i == 0 && h->is_counted ? BY_TRIP : INSIDE;
    if (place_nodes(&o, true))
        place_nodes(&o, false);
    find_needs(&o, read, for_trips);

    compute_once(&o, operands, map, once);
    bool any_by_trip = false;
    for (size_t id = 0; id < count; id++)
        any_by_trip = any_by_trip || for_trips[id];
    if (any_by_trip && !graph_failed(b->to))
        compute_by_trip(&o, for_trips, map);
    for (size_t id = 0; id < count; id++)
        if (!read[id] || h->inside[id])
            h->values[id] = (batched){0};
}
