/* Finds, for each node, the set of results that depend on it, and makes a part of each set. */
#include "passes/training/division.h"

#include "passes/grad/rule.h"

#include <stdlib.h>
#include <string.h>

enum { WORD_BITS = 64, BUCKETS_PER_RESULT = 8 };

/* Results are numbered in the graph's order. Equal sets are one object. */
typedef struct result_set {
    struct result_set *next; /* in its bucket */
    int first, size;
    int serial; /* in the order of making */
    int part;
    uint64_t bits[];
} result_set;

typedef struct divider {
    const graph *graph;
    arena scratch;
    size_t words;
    uint64_t *bits; /* the set being made */
    result_set **buckets;
    size_t bucket_count;
    int set_count;
    result_set **dependents; /* by id, and NULL for none */
} divider;

static result_set *new_set(divider *v) {
    result_set *made = arena_new(&v->scratch, 1, sizeof *made + v->words * sizeof(uint64_t));
    if (!made)
        return NULL;
    *made = (result_set){.serial = v->set_count++, .part = NO_PART};
    for (size_t i = v->words; i-- > 0;) {
        made->bits[i] = v->bits[i];
        made->size += __builtin_popcountll(v->bits[i]);
        if (v->bits[i])
            made->first = (int)i * WORD_BITS + __builtin_ctzll(v->bits[i]);
    }
    return made;
}

/* Adds the set being made to the node's. */
static status add_dependents(divider *v, value n) {
    result_set **own = &v->dependents[n->id];
    uint64_t hash = 0;
    for (size_t i = 0; i < v->words; i++) {
        v->bits[i] |= *own ? (*own)->bits[i] : 0;
        hash = (hash ^ v->bits[i]) * 0x9e3779b97f4a7c15U;
        hash ^= hash >> 32;
    }
    result_set **link = &v->buckets[hash % v->bucket_count];
    while (*link && memcmp((*link)->bits, v->bits, v->words * sizeof(uint64_t)) != 0)
        link = &(*link)->next;
    if (!*link)
        *link = new_set(v);
    *own = *link;
    return *own ? RUSH_OK : RUSH_NO_MEMORY;
}

static status pass_dependents(divider *v, value from, value to) {
    result_set *set = v->dependents[from->id];
    if (!v->dependents[to->id] || v->dependents[to->id] == set) {
        v->dependents[to->id] = set;
        return RUSH_OK;
    }
    memcpy(v->bits, set->bits, v->words * sizeof(uint64_t));
    return add_dependents(v, to);
}

static status find_dependents(divider *v, const bool *varies, const bool *is_result,
                              size_t results) {
    for (int id = v->graph->node_count - 1; id >= 0; id--) {
        value n = v->graph->nodes[id];
        if (is_result[id]) {
            results--;
            memset(v->bits, 0, v->words * sizeof(uint64_t));
            v->bits[results / WORD_BITS] = (uint64_t)1 << results % WORD_BITS;
            TRY(add_dependents(v, n));
        }
        for (int i = 0; v->dependents[id] && i < n->is.operand_count; i++) {
            value x = n->is.operands[i];
            if (varies[x->id] && gradient_passes(n, i) && x->is.op != OP_INPUT)
                TRY(pass_dependents(v, n, x));
        }
    }
    return RUSH_OK;
}

/* A set comes before its subsets, and otherwise in the order of the graph. */
static int compare_sets(const void *first, const void *second) {
    const result_set *a = *(result_set *const *)first;
    const result_set *b = *(result_set *const *)second;
    if (a->first != b->first)
        return a->first - b->first;
    return a->size != b->size ? b->size - a->size : b->serial - a->serial;
}

static status number_parts(divider *v, division *d) {
    const graph *g = v->graph;
    result_set **sets = arena_new(&v->scratch, (size_t)v->set_count, sizeof(result_set *));
    if (!sets)
        return RUSH_NO_MEMORY;
    for (int id = 0; id < g->node_count; id++) {
        value n = g->nodes[id];
        result_set **set = &v->dependents[id];
        if (op_table[n->is.op].family == FAMILY_VIEW && !d->crosses[id])
            *set = NULL;
        /* A tuple cannot leave its part, so its results do. */
        if (*set && n->is.op == OP_RESULT && v->dependents[n->is.operands[0]->id])
            *set = v->dependents[n->is.operands[0]->id];
        if (*set && (*set)->part == NO_PART) {
            (*set)->part = d->part_count;
            sets[d->part_count++] = *set;
        }
    }
    qsort((void *)sets, (size_t)d->part_count, sizeof(result_set *), compare_sets);
    for (int part = 0; part < d->part_count; part++)
        sets[part]->part = part;
    for (int id = 0; id < g->node_count; id++)
        d->part[id] = v->dependents[id] ? v->dependents[id]->part : NO_PART;
    return RUSH_OK;
}

value division_source(const division *d, value x) {
    while (op_table[x->is.op].family == FAMILY_VIEW && d->part[x->id] == NO_PART)
        x = x->is.operands[0];
    return x;
}

static void mark_crossings(const graph *g, const bool *varies, division *d) {
    for (int id = 0; id < g->node_count; id++) {
        value n = g->nodes[id];
        for (int i = 0; d->part[id] != NO_PART && i < n->is.operand_count; i++) {
            int source = division_source(d, n->is.operands[i])->id;
            if (varies[source] && gradient_passes(n, i) && d->part[source] != NO_PART)
                d->crosses[source] |= d->part[source] != d->part[id];
        }
    }
}

status divide(const graph *g, const bool *varies, const value *results, int result_count,
              arena *memory, division *d) {
    divider v = {.graph = g,
                 .words = (size_t)result_count / WORD_BITS + 1,
                 .bucket_count = (size_t)result_count * BUCKETS_PER_RESULT + 1};
    v.bits = arena_new(&v.scratch, v.words, sizeof(uint64_t));
    v.buckets = arena_new(&v.scratch, v.bucket_count, sizeof(result_set *));
    v.dependents = arena_new(&v.scratch, (size_t)g->node_count, sizeof(result_set *));
    *d = (division){arena_new(memory, (size_t)g->node_count, sizeof(int)),
                    arena_new(memory, (size_t)g->node_count, sizeof(bool)), 0};
    status outcome = RUSH_NO_MEMORY;
    if (v.bits && v.buckets && v.dependents && d->part && d->crosses) {
        for (int i = 0; i < result_count; i++)
            d->crosses[results[i]->id] = true;
        outcome = find_dependents(&v, varies, d->crosses, (size_t)result_count);
    }
    if (outcome == RUSH_OK)
        outcome = number_parts(&v, d);
    if (outcome == RUSH_OK)
        mark_crossings(g, varies, d);
    arena_free(&v.scratch);
    return outcome;
}
