/* Makes a graph of each part, with all the tensors and sizes that cross into it as inputs. */
#include "ir/rewrite.h"
#include "passes/partition/mentions.h"
#include "passes/partition/partition.h"

#include <stdlib.h>

/* What may cross between parts. These are numbered as the nodes are, and after those comes one for
 * each symbol: the empty tensor that carries it. */
typedef struct cargo {
    int seen_by; /* one more than the latest part that has taken it in */
    bool leaves;
    bool is_result; /* its slot already serves an output of the whole */
    int slot;
} cargo;

/* Numbers that each belong to one part, as chains in ascending order. */
typedef struct chains {
    int *first, *next;
} chains;

/* The cargo that a part takes in, and the symbols that then have values somewhere in it. */
typedef struct manifest {
    int *cargo, *symbols;
    int cargo_count, symbol_count;
} manifest;

typedef struct cutter {
    const graph *graph;
    partition *result;
    arena scratch;
    mentions mentioned;
    value *binders; /* by symbol */
    value *givers;  /* by symbol: the input of the whole whose shape gives it */
    int64_t *given; /* by symbol: UNBOUND, unless the shapes of the part's inputs give it */
    cargo *cargo;
    value *map; /* by node, into the part that is being built */
    chains nodes, outputs, guards, carriers;
    manifest *manifests;
    int *taken, taken_count; /* the cargo of the manifest that is being made */
    int slot_count;
} cutter;

enum { END = -1 };

static int home_of(const cutter *c, value n) {
    return c->result->placed.homes[n->id];
}

static status start_chains(cutter *c, chains *list, int count) {
    int part_count = c->result->placed.part_count;
    list->first = arena_new(&c->scratch, (size_t)part_count, sizeof(int));
    list->next = arena_new(&c->scratch, (size_t)count, sizeof(int));
    if (!list->first || !list->next)
        return RUSH_NO_MEMORY;
    for (int part = 0; part < part_count; part++)
        list->first[part] = END;
    return RUSH_OK;
}

static void prepend(chains *list, int part, int number) {
    if (part == NO_PART)
        return;
    list->next[number] = list->first[part];
    list->first[part] = number;
}

/* A condition on run-time symbols is checked in the part where the last of them is first met. */
static status chain_guards(cutter *c) {
    const graph *g = c->graph;
    mentions *m = &c->mentioned;
    int *met_in = arena_new(&c->scratch, (size_t)sizes_symbol_count(g->sizes), sizeof(int));
    if (!met_in)
        return RUSH_NO_MEMORY;
    for (int i = 0; i < sizes_symbol_count(g->sizes); i++)
        met_in[i] = NO_PART;
    for (int id = 0; id < g->node_count; id++) {
        int known = m->count;
        mention_node(m, g->nodes[id]);
        for (int i = known; i < m->count; i++)
            if (sizes_symbol(g->sizes, m->symbols[i])->at_run_time)
                met_in[m->symbols[i]] = home_of(c, g->nodes[id]);
    }
    for (int guard = sizes_guard_count(g->sizes) - 1; guard >= 0; guard--) {
        mentions_clear(m);
        mention_size(m, sizes_guard(g->sizes, guard));
        int part = NO_PART;
        for (int i = 0; i < m->count; i++)
            part = met_in[m->symbols[i]] > part ? met_in[m->symbols[i]] : part;
        prepend(&c->guards, part, guard);
    }
    mentions_clear(m);
    return RUSH_OK;
}

static status chain_by_part(cutter *c) {
    const graph *g = c->graph;
    TRY(start_chains(c, &c->nodes, g->node_count));
    TRY(start_chains(c, &c->outputs, g->output_count));
    TRY(start_chains(c, &c->carriers, sizes_symbol_count(g->sizes)));
    TRY(start_chains(c, &c->guards, sizes_guard_count(g->sizes)));
    for (int id = g->node_count - 1; id >= 0; id--)
        prepend(&c->nodes, home_of(c, g->nodes[id]), id);
    for (int i = g->output_count - 1; i >= 0; i--) {
        int home = home_of(c, g->outputs[i]);
        prepend(&c->outputs, home == NO_PART ? last_native_part(&c->result->placed) : home, i);
    }
    for (int i = sizes_symbol_count(g->sizes) - 1; i >= 0; i--)
        prepend(&c->carriers, c->binders[i] ? home_of(c, c->binders[i]) : NO_PART, i);
    return chain_guards(c);
}

/* The size of an axis as a part's input has it. Those of the whole's inputs stay as written. */
static dim incoming_size(cutter *c, value v, int axis) {
    dim d = v->type.shape[axis];
    return v->is.op == OP_INPUT ? d : size_simplify(c->mentioned.sizes, d);
}

/* Notes the symbols that a tensor's shape gives, as a run would, and tells whether any is new. */
static bool learn_from(cutter *c, value v, value *givers) {
    bool learnt = false;
    for (int axis = 0; axis < v->type.rank; axis++) {
        int index = size_unknown(c->mentioned.sizes, incoming_size(c, v, axis), c->given);
        if (index < 0)
            continue;
        c->given[index] = 0;
        if (givers)
            givers[index] = v;
        learnt = true;
    }
    return learnt;
}

static void forget_all_sizes(cutter *c) {
    for (int i = 0; i < sizes_symbol_count(c->graph->sizes); i++)
        c->given[i] = UNBOUND;
}

static void find_givers(cutter *c) {
    forget_all_sizes(c);
    for (bool learnt = true; learnt;) {
        learnt = false;
        for (int i = 0; i < c->graph->input_count; i++)
            learnt |= learn_from(c, c->graph->inputs[i], c->givers);
    }
    forget_all_sizes(c);
}

static void take_cargo(cutter *c, int part, int number) {
    if (c->cargo[number].seen_by == part + 1)
        return;
    c->cargo[number].seen_by = part + 1;
    c->cargo[number].leaves = true;
    c->taken[c->taken_count++] = number;
}

static void take_value(cutter *c, int part, value v) {
    if (v->constant || home_of(c, v) == part)
        return;
    take_cargo(c, part, v->id);
    mention_type(&c->mentioned, v->type);
}

static void learn_from_taken(cutter *c) {
    for (bool learnt = true; learnt;) {
        learnt = false;
        for (int i = 0; i < c->taken_count; i++)
            if (c->taken[i] < c->graph->node_count)
                learnt |= learn_from(c, c->graph->nodes[c->taken[i]], NULL);
    }
}

static bool is_bound_before(const cutter *c, int index, int part) {
    return c->binders[index] && home_of(c, c->binders[index]) < part;
}

/* An input that is taken for one symbol may mention others, so the list grows meanwhile. */
static void take_missing_sizes(cutter *c, int part) {
    learn_from_taken(c);
    for (int i = 0; i < c->mentioned.count; i++) {
        int index = c->mentioned.symbols[i];
        if (c->given[index] != UNBOUND)
            continue;
        if (is_bound_before(c, index, part)) {
            take_cargo(c, part, c->graph->node_count + index);
        } else if (c->givers[index]) {
            take_value(c, part, c->givers[index]);
            learn_from(c, c->givers[index], NULL);
        }
    }
    for (int i = 0; i < c->mentioned.count; i++)
        c->given[c->mentioned.symbols[i]] = UNBOUND;
}

static status make_manifest(cutter *c, int part) {
    const graph *g = c->graph;
    mentions *m = &c->mentioned;
    for (int id = c->nodes.first[part]; id != END; id = c->nodes.next[id]) {
        mention_node(m, g->nodes[id]);
        for (int i = 0; i < g->nodes[id]->is.operand_count; i++)
            take_value(c, part, g->nodes[id]->is.operands[i]);
    }
    for (int i = c->outputs.first[part]; i != END; i = c->outputs.next[i])
        take_value(c, part, g->outputs[i]);
    for (int i = c->guards.first[part]; i != END; i = c->guards.next[i])
        mention_size(m, sizes_guard(g->sizes, i));
    take_missing_sizes(c, part);

    manifest *made = &c->manifests[part];
    *made = (manifest){
        .cargo = arena_copy(&c->result->memory, c->taken, (size_t)c->taken_count * sizeof(int)),
        .symbols = arena_copy(&c->scratch, m->symbols, (size_t)m->count * sizeof(int)),
        .cargo_count = c->taken_count,
        .symbol_count = m->count};
    c->taken_count = 0;
    mentions_clear(m);
    return made->cargo && made->symbols ? sizes_take_error(m->sizes) : RUSH_NO_MEMORY;
}

static graph *start_part(cutter *c, int part) {
    sizes *table = sizes_clone(c->mentioned.sizes);
    if (!table)
        return NULL;
    const manifest *needs = &c->manifests[part];
    for (int i = 0; i < needs->symbol_count; i++) {
        mention_symbol(&c->mentioned, needs->symbols[i]);
        if (is_bound_before(c, needs->symbols[i], part))
            sizes_bind_at_start(table, needs->symbols[i]);
    }
    sizes_keep_guards_within(table, c->mentioned.has);
    mentions_clear(&c->mentioned);
    graph *to = graph_create(table);
    sizes_release(table);
    return to;
}

static type carrier_type(const graph *g, int index, dim shape[2]) {
    shape[0] = sizes_symbol_size(g->sizes, index);
    shape[1] = 0;
    return (type){RUSH_BOOL, 2, shape};
}

static void add_input(cutter *c, graph *to, int number) {
    const graph *g = c->graph;
    dim shape[RANK_MAX];
    text name = {0};
    if (number >= g->node_count) {
        text_append(&name, "size_%s", sizes_symbol_label(g->sizes, number - g->node_count));
        graph_input(to, carrier_type(g, number - g->node_count, shape), name.chars);
    } else {
        value v = g->nodes[number];
        for (int axis = 0; axis < v->type.rank; axis++)
            shape[axis] = incoming_size(c, v, axis);
        text_append(&name, "value_%d", v->id);
        c->map[number] = graph_input(to, (type){v->type.dtype, v->type.rank, shape},
                                     v->is.op == OP_INPUT && v->name ? v->name : name.chars);
    }
    if (text_status(&name) != RUSH_OK)
        graph_fail(to, RUSH_NO_MEMORY, "%s", status_message());
    text_free(&name);
}

/* Orders cargo by slot, which is in the upper half. */
static int compare_keys(const void *a, const void *b) {
    int64_t left = *(const int64_t *)a;
    int64_t right = *(const int64_t *)b;
    return (left > right) - (left < right);
}

/* The manifest's cargo becomes the list of sources. */
static status add_inputs(cutter *c, graph *to, manifest *needs) {
    int64_t *keys = arena_new(&c->scratch, (size_t)needs->cargo_count, sizeof *keys);
    if (!keys)
        return RUSH_NO_MEMORY;
    for (int i = 0; i < needs->cargo_count; i++)
        keys[i] = (int64_t)c->cargo[needs->cargo[i]].slot << 32 | needs->cargo[i];
    qsort(keys, (size_t)needs->cargo_count, sizeof *keys, compare_keys);
    for (int i = 0; i < needs->cargo_count; i++) {
        add_input(c, to, (int)(keys[i] & INT32_MAX));
        needs->cargo[i] = (int)(keys[i] >> 32);
    }
    return RUSH_OK;
}

/* Each part that reads a constant has its own node for it. */
static value local(cutter *c, graph *to, value v) {
    if (v->constant && !graph_owns(to, c->map[v->id]))
        c->map[v->id] = graph_copy_node(to, v, NULL, NULL);
    return c->map[v->id];
}

static int add_output(cutter *c, graph *to, value v) {
    graph_output(to, v);
    return c->slot_count++;
}

static void add_outputs(cutter *c, graph *to, int part, int *results) {
    const graph *g = c->graph;
    for (int id = c->nodes.first[part]; id != END; id = c->nodes.next[id])
        if (c->cargo[id].leaves)
            c->cargo[id].slot = add_output(c, to, c->map[id]);
    for (int i = c->outputs.first[part]; i != END; i = c->outputs.next[i]) {
        value v = g->outputs[i];
        cargo *crossing = &c->cargo[v->id];
        bool shares = home_of(c, v) == part && crossing->leaves && !crossing->is_result;
        results[i] = shares ? crossing->slot : add_output(c, to, local(c, to, v));
        crossing->is_result = true;
    }
    for (int i = c->carriers.first[part]; i != END; i = c->carriers.next[i]) {
        if (!c->cargo[g->node_count + i].leaves)
            continue;
        dim shape[2];
        type t = carrier_type(g, i, shape);
        value nothing = graph_integer(to, t.dtype, 0);
        operation spread = {.op = OP_EXPAND,
                            .operands = &nothing,
                            .operand_count = 1,
                            .attrs = t.shape,
                            .attr_count = t.rank};
        c->cargo[g->node_count + i].slot = add_output(c, to, graph_emit(to, &spread));
    }
}

static status build_part(cutter *c, int part, int *results) {
    graph *to = start_part(c, part);
    if (!to)
        return RUSH_NO_MEMORY;
    c->result->parts[part] = (graph_part){to, c->manifests[part].cargo};
    TRY(add_inputs(c, to, &c->manifests[part]));
    for (int id = c->nodes.first[part]; id != END; id = c->nodes.next[id]) {
        value n = c->graph->nodes[id];
        for (int i = 0; i < n->is.operand_count; i++)
            local(c, to, n->is.operands[i]);
        c->map[id] = graph_copy_mapped(to, n, c->map);
    }
    add_outputs(c, to, part, results);
    return graph_take_error(to);
}

static status cut(cutter *c, sizes *table) {
    const graph *g = c->graph;
    partition *p = c->result;
    size_t symbol_count = (size_t)sizes_symbol_count(g->sizes);
    size_t cargo_count = (size_t)g->node_count + symbol_count;
    int *results = arena_new(&p->memory, (size_t)g->output_count, sizeof(int));
    p->results = results;
    p->parts = arena_new(&p->memory, (size_t)p->placed.part_count, sizeof(graph_part));
    c->manifests = arena_new(&c->scratch, (size_t)p->placed.part_count, sizeof(manifest));
    c->binders = (value *)arena_new(&c->scratch, symbol_count, sizeof(value));
    c->givers = (value *)arena_new(&c->scratch, symbol_count, sizeof(value));
    c->given = arena_new(&c->scratch, symbol_count, sizeof(int64_t));
    c->cargo = arena_new(&c->scratch, cargo_count, sizeof(cargo));
    c->taken = arena_new(&c->scratch, cargo_count, sizeof(int));
    c->map = (value *)arena_new(&c->scratch, (size_t)g->node_count, sizeof(value));
    if (!table || !results || !p->parts || !c->manifests || !c->binders || !c->givers ||
        !c->given || !c->cargo || !c->taken || !c->map)
        return RUSH_NO_MEMORY;
    TRY(mentions_start(&c->mentioned, table, &c->scratch));

    find_binders(g, c->binders);
    find_givers(c);
    TRY(chain_by_part(c));
    for (int part = 0; part < p->placed.part_count; part++)
        TRY(make_manifest(c, part));
    for (int i = 0; i < g->input_count; i++)
        c->cargo[g->inputs[i]->id].slot = c->slot_count++;
    for (int part = 0; part < p->placed.part_count; part++)
        TRY(build_part(c, part, results));
    return RUSH_OK;
}

status graph_partition(const graph *g, const partition_rules *rules, partition *result) {
    *result = (partition){0};
    status code = graph_place(g, rules, &result->memory, &result->placed);
    if (code == RUSH_OK) {
        cutter c = {.graph = g, .result = result};
        sizes *table = sizes_clone(g->sizes);
        code = cut(&c, table);
        sizes_release(table);
        arena_free(&c.scratch);
    }
    if (code != RUSH_OK)
        partition_free(result);
    return code;
}

void partition_free(partition *p) {
    for (int i = 0; p->parts && i < p->placed.part_count; i++)
        graph_destroy(p->parts[i].graph);
    arena_free(&p->memory);
    *p = (partition){0};
}
