/* Gives each node a part.
 *
 * Parts alternate between the two sides. Once the first part's side is chosen, putting each node as
 * early as it can go needs the fewest parts, so both choices are tried. That count then says how
 * late each node may go, and between those bounds it follows the node before it. */
#include "passes/partition/mentions.h"
#include "passes/partition/partition.h"

typedef enum side { SIDE_NATIVE, SIDE_HOST, SIDE_EITHER } side;

/* Nodes that are placed together. */
typedef struct unit {
    side side;
    size_t first_edge, end_edge; /* the earlier units that may not come after it */
    int part;
    int bound; /* the latest part in which it may be */
} unit;

typedef struct placer {
    const graph *graph;
    const partition_rules *rules;
    mentions mentioned;
    value *binders; /* by symbol */
    int *unit_of;   /* by node, or NO_UNIT */
    unit *units;
    int unit_count;
    int *edges;
    size_t edge_count, edge_capacity;
    int last_effect, last_check; /* units */
    side first_side;
} placer;

enum { NO_UNIT = -1 };

static status follow(placer *p, int earlier) {
    if (earlier == NO_UNIT || earlier == p->unit_count - 1)
        return RUSH_OK;
    if (!memory_reserve((void *)&p->edges, &p->edge_capacity, p->edge_count + 1, sizeof(int)))
        return RUSH_NO_MEMORY;
    p->edges[p->edge_count++] = earlier;
    p->units[p->unit_count - 1].end_edge = p->edge_count;
    return RUSH_OK;
}

static bool is_pure_host(const partition_rules *rules, value n) {
    return n->is.op == OP_HOST && n->is.attrs[0] >= 0 && n->is.attrs[0] < rules->host_count &&
           rules->is_pure[n->is.attrs[0]];
}

/* A loop that a guard should have stopped may never end, which counts as failing. */
static bool may_fail(value n) {
    return node_may_fail(n) || op_has(n->is.op, OP_SPLITS);
}

/* Adds the edges of a node of the newest unit. */
static status link_node(placer *p, value n) {
    for (int i = 0; i < n->is.operand_count; i++)
        TRY(follow(p, p->unit_of[n->is.operands[i]->id]));

    bool binds = false;
    mention_node(&p->mentioned, n);
    for (int i = 0; i < p->mentioned.count; i++) {
        value binder = p->binders[p->mentioned.symbols[i]];
        binds = binds || binder == n;
        if (binder && binder->id < n->id)
            TRY(follow(p, p->unit_of[binder->id]));
    }
    mentions_clear(&p->mentioned);

    if (may_fail(n))
        TRY(follow(p, p->last_check));
    if (!binds && (is_pure_host(p->rules, n) || !node_has_effect(p->graph, n)))
        return RUSH_OK;
    TRY(follow(p, p->last_effect));
    p->last_effect = p->unit_count - 1;
    /* A host node that gives nothing is there to check something. */
    if (n->is.op != OP_HOST || n->result_count == 0)
        p->last_check = p->last_effect;
    return RUSH_OK;
}

static status check_spans(const graph *g, const partition_rules *rules) {
    int end = 0;
    for (int i = 0; i < rules->span_count; i++) {
        span s = rules->spans[i];
        if (s.first < end || s.end < s.first || s.end > g->node_count)
            return fail(RUSH_INVALID, "partition: span %d is out of order or out of range", i);
        for (end = s.first; end < s.end; end++)
            if (g->nodes[end]->is.op == OP_HOST)
                return fail(RUSH_INVALID, "partition: span %d holds a host node", i);
    }
    return RUSH_OK;
}

static side side_of(const partition_rules *rules, value n) {
    if (n->is.op == OP_HOST)
        return SIDE_HOST;
    return rules->is_portable[n->is.op] ? SIDE_EITHER : SIDE_NATIVE;
}

static status form_units(placer *p) {
    const partition_rules *rules = p->rules;
    int next_span = 0;
    int open_until = 0;
    for (int id = 0; id < p->graph->node_count; id++) {
        value n = p->graph->nodes[id];
        if (n->is.op == OP_INPUT || n->is.op == OP_CONSTANT) {
            p->unit_of[id] = NO_UNIT;
            continue;
        }
        /* Only tensors cross between parts. */
        if (n->is.op == OP_RESULT || n->is.op == OP_BYPRODUCT) {
            p->unit_of[id] = p->unit_of[n->is.operands[0]->id];
            continue;
        }
        if (id >= open_until) {
            while (next_span < rules->span_count && rules->spans[next_span].end <= id)
                next_span++;
            bool in_span = next_span < rules->span_count && rules->spans[next_span].first <= id;
            open_until = in_span ? rules->spans[next_span].end : 0;
            p->units[p->unit_count++] = (unit){.side = in_span ? SIDE_NATIVE : side_of(rules, n),
                                               .first_edge = p->edge_count,
                                               .end_edge = p->edge_count};
        }
        p->unit_of[id] = p->unit_count - 1;
        TRY(link_node(p, n));
    }
    return RUSH_OK;
}

static int later(int a, int b) {
    return a > b ? a : b;
}

static int earlier(int a, int b) {
    return a < b ? a : b;
}

static side side_of_part(const placer *p, int part) {
    return (side)((part + (int)p->first_side) % 2);
}

/* The last part that holds something that `u` follows, or NO_PART. */
static int last_source(const placer *p, const unit *u) {
    int part = NO_PART;
    for (size_t e = u->first_edge; e < u->end_edge; e++)
        part = later(part, p->units[p->edges[e]].part);
    return part;
}

static int first_fit(const placer *p, const unit *u, int from) {
    return from + (side_of_part(p, from) != u->side);
}

/* Gives the count of parts. A unit for either side only passes on the place of its sources. */
static int place_early(placer *p, side first_side) {
    p->first_side = first_side;
    int last = NO_PART;
    for (unit *u = p->units; u < p->units + p->unit_count; u++) {
        int source = last_source(p, u);
        u->part = u->side == SIDE_EITHER ? source : first_fit(p, u, later(source, 0));
        last = later(last, u->part);
    }
    return last + 1;
}

static int choose_first_side(placer *p) {
    int from_host = place_early(p, SIDE_HOST);
    int from_native = place_early(p, SIDE_NATIVE);
    int saved = (from_native + 1) / 2 - from_host / 2;
    if (saved < 0 || (saved == 0 && from_native <= from_host))
        return from_native;
    p->first_side = SIDE_HOST;
    return from_host;
}

static void bound_sources(placer *p, const unit *u, int part) {
    for (size_t e = u->first_edge; e < u->end_edge; e++) {
        unit *source = &p->units[p->edges[e]];
        source->bound = earlier(source->bound, part);
    }
}

static void reset_bounds(placer *p, int bound) {
    for (int i = 0; i < p->unit_count; i++)
        p->units[i].bound = bound;
}

static void place_in_order(placer *p, int part_count) {
    reset_bounds(p, part_count - 1);
    for (int i = p->unit_count - 1; i >= 0; i--) {
        unit *u = &p->units[i];
        u->bound -= u->side != SIDE_EITHER && side_of_part(p, u->bound) != u->side;
        bound_sources(p, u, u->bound);
    }
    int reached = 0;
    for (unit *u = p->units; u < p->units + p->unit_count; u++) {
        if (u->side == SIDE_EITHER) {
            u->part = last_source(p, u);
            continue;
        }
        u->part = earlier(first_fit(p, u, reached), u->bound);
        reached = later(reached, u->part);
    }
}

/* What either side can run stays with its source, unless only its first reader is native. */
static void place_the_rest(placer *p, const node_homes *h) {
    reset_bounds(p, h->part_count);
    for (int i = p->unit_count - 1; i >= 0; i--) {
        unit *u = &p->units[i];
        bool is_read = u->bound < h->part_count;
        if (u->part == NO_PART)
            u->part = is_read ? u->bound : last_native_part(h);
        else if (u->side == SIDE_EITHER && is_read && part_is_on_host(h, u->part) &&
                 !part_is_on_host(h, u->bound))
            u->part = u->bound;
        bound_sources(p, u, u->part);
    }
}

static status place(placer *p, node_homes *h) {
    find_binders(p->graph, p->binders);
    TRY(form_units(p));
    TRY(sizes_take_error(p->mentioned.sizes));
    h->part_count = choose_first_side(p);
    h->starts_on_host = p->first_side == SIDE_HOST;
    if (h->part_count == 0)
        h->part_count = p->unit_count > 0 || p->graph->output_count > 0;
    place_in_order(p, h->part_count);
    place_the_rest(p, h);
    for (int id = 0; id < p->graph->node_count; id++)
        h->homes[id] = p->unit_of[id] == NO_UNIT ? NO_PART : p->units[p->unit_of[id]].part;
    return RUSH_OK;
}

status graph_place(const graph *g, const partition_rules *rules, arena *memory,
                   node_homes *result) {
    TRY(check_spans(g, rules));
    size_t count = (size_t)g->node_count;
    arena scratch = {0};
    sizes *table = sizes_clone(g->sizes);
    placer p = {.graph = g, .rules = rules, .last_effect = NO_UNIT, .last_check = NO_UNIT};
    p.binders = (value *)arena_new(&scratch, (size_t)sizes_symbol_count(g->sizes), sizeof(value));
    p.unit_of = arena_new(&scratch, count, sizeof(int));
    p.units = arena_new(&scratch, count, sizeof(unit));
    result->homes = arena_new(memory, count, sizeof(int));

    status code = RUSH_NO_MEMORY;
    if (table && p.binders && p.unit_of && p.units && result->homes &&
        mentions_start(&p.mentioned, table, &scratch) == RUSH_OK)
        code = place(&p, result);
    memory_free(p.edges);
    sizes_release(table);
    arena_free(&scratch);
    return code;
}
