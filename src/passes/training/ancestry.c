/* A search from the roots, with the list as its queue, and then a sort of what it found. */
#include "passes/training/ancestry.h"

#include "ir/rewrite.h"

#include <stdlib.h>

bool ancestry_prepare(ancestry *a, const graph *g, arena *memory) {
    a->count = 0;
    a->nodes = arena_new(memory, (size_t)g->node_count, sizeof(value));
    a->listed = arena_new(memory, (size_t)g->node_count, sizeof(bool));
    return a->nodes && a->listed;
}

static value stand_in(const ancestry *a, value n) {
    return a->same ? a->same[n->id] : n;
}

static bool is_given(const ancestry *a, value n) {
    return a->is_given && a->is_given(a->context, n);
}

static void list(ancestry *a, value n) {
    if (!a->listed[n->id])
        a->nodes[a->count++] = n;
    a->listed[n->id] = true;
}

static int compare_places(const void *first, const void *second) {
    return (*(const value *)first)->id - (*(const value *)second)->id;
}

void ancestry_add(ancestry *a, const value *roots, int count) {
    int start = a->count;
    for (int i = 0; i < count; i++)
        list(a, stand_in(a, roots[i]));
    for (int next = start; next < a->count; next++) {
        value n = a->nodes[next];
        int operands = is_given(a, n) ? 0 : n->is.operand_count;
        for (int i = 0; i < operands; i++)
            list(a, stand_in(a, n->is.operands[i]));
    }
    qsort((void *)(a->nodes + start), (size_t)(a->count - start), sizeof(value), compare_places);
}

void ancestry_clear(ancestry *a) {
    while (a->count > 0)
        a->listed[a->nodes[--a->count]->id] = false;
}

void ancestry_copy(const ancestry *a, graph *to, value *map) {
    for (int k = 0; k < a->count; k++) {
        value n = a->nodes[k];
        if (map[n->id])
            continue;
        if (is_given(a, n)) {
            map[n->id] = graph_input(to, n->type, n->name);
            continue;
        }
        for (int i = 0; i < n->is.operand_count; i++)
            map[n->is.operands[i]->id] = map[stand_in(a, n->is.operands[i])->id];
        map[n->id] = graph_copy_mapped(to, n, map);
    }
}
