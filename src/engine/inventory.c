/* Finding a graph's stored constants, the ties among them, and names for those that lack one. */
#include "engine/inventory.h"

#include "engine/format.h"
#include "engine/safetensors.h"
#include "ir/rewrite.h"

#include <stdio.h>
#include <stdlib.h>

#define GENERATED_PREFIX KEY_PREFIX "constant."

enum { TEXT_ELEMENTS_MAX = 64 };

/* One element that stands for all is written once, however many those are. */
static bool is_large(const layout *l) {
    bool varies = false;
    for (int axis = 0; axis < l->rank; axis++)
        varies = varies || (l->shape[axis] > 1 && l->strides[axis] != 0);
    return varies && layout_count(l) > TEXT_ELEMENTS_MAX;
}

static status list_constants(graph *g, inventory *list) {
    for (int id = 0; id < g->node_count; id++) {
        value n = g->nodes[id];
        for (int r = 0; r < REGIONS_MAX && n->is.regions[r]; r++)
            TRY(list_constants(n->is.regions[r], list));
        if (!n->constant || (!n->name && !is_large(&n->constant->layout)))
            continue;
        if (n->name && strcmp(n->name, METADATA_KEY) == 0)
            graph_set_name(g, n, NULL);
        if (!memory_reserve((void *)&list->items, &list->capacity, list->count + 1,
                            sizeof(holding)))
            return RUSH_NO_MEMORY;
        list->items[list->count] = (holding){.graph = g, .node = n, .place = list->count};
        list->count++;
    }
    return RUSH_OK;
}

static int compare_numbers(uint64_t a, uint64_t b) {
    return (a > b) - (a < b);
}

static int compare_views(const constant *a, const constant *b) {
    int order = compare_numbers((uintptr_t)a->blob, (uintptr_t)b->blob);
    order = order ? order : compare_numbers(a->offset, b->offset);
    order = order ? order : compare_numbers(a->layout.dtype, b->layout.dtype);
    order = order ? order : a->layout.rank - b->layout.rank;
    size_t bytes = (size_t)a->layout.rank * sizeof(int64_t);
    order = order ? order : memcmp(a->layout.shape, b->layout.shape, bytes);
    return order ? order : memcmp(a->layout.strides, b->layout.strides, bytes);
}

static int by_place(const void *a, const void *b) {
    return compare_numbers(((const holding *)a)->place, ((const holding *)b)->place);
}

/* Within one view, those with a name come first. */
static int by_view(const void *a, const void *b) {
    value first = ((const holding *)a)->node;
    value second = ((const holding *)b)->node;
    int order = compare_views(first->constant, second->constant);
    order = order ? order : !first->name - !second->name;
    return order ? order : by_place(a, b);
}

static int by_name(const void *a, const void *b) {
    int order = strcmp(((const holding *)a)->node->name, ((const holding *)b)->node->name);
    return order ? order : by_place(a, b);
}

static void sort(inventory *list, int (*compare)(const void *, const void *)) {
    if (list->count > 0)
        qsort(list->items, list->count, sizeof(holding), compare);
}

/* For now, each holding's `owner` is the place of the one whose name it will take. */
static void find_ties(inventory *list) {
    sort(list, by_view);
    for (size_t i = 0; i < list->count; i++) {
        holding *h = &list->items[i];
        h->is_tied = i > 0 && compare_views(h[-1].node->constant, h->node->constant) == 0;
        h->owner = h->is_tied ? h[-1].owner : h->place;
    }
    sort(list, by_place);
}

/* Notes that the name, if it looks generated, is not free. */
static void mark_taken(const char *name, bool *is_taken, size_t limit) {
    size_t length = strlen(GENERATED_PREFIX);
    if (!name || strncmp(name, GENERATED_PREFIX, length) != 0)
        return;
    unsigned long long number = strtoull(name + length, NULL, 10);
    if (number < limit)
        is_taken[number] = true;
}

static status give_names(inventory *list, const char *const *taken, size_t taken_count) {
    size_t limit = list->count + taken_count;
    bool *is_taken = memory_new(limit, sizeof *is_taken);
    if (!is_taken)
        return RUSH_NO_MEMORY;
    for (size_t i = 0; i < limit; i++)
        mark_taken(i < taken_count ? taken[i] : list->items[i - taken_count].node->name, is_taken,
                   limit);
    size_t number = 0;
    for (size_t i = 0; i < list->count; i++) {
        const holding *h = &list->items[i];
        if (h->node->name || h->is_tied)
            continue;
        while (is_taken[number])
            number++;
        char name[sizeof GENERATED_PREFIX + 20];
        (void)snprintf(name, sizeof name, GENERATED_PREFIX "%zu", number++);
        graph_set_name(h->graph, h->node, name);
    }
    memory_free(is_taken);
    for (size_t i = 0; i < list->count; i++) {
        const holding *h = &list->items[i];
        if (h->is_tied)
            graph_set_name(h->graph, h->node, list->items[h->owner].node->name);
    }
    return RUSH_OK;
}

static void find_owners(inventory *list) {
    sort(list, by_name);
    for (size_t i = 0; i < list->count; i++) {
        holding *h = &list->items[i];
        bool repeats = i > 0 && strcmp(h[-1].node->name, h->node->name) == 0;
        h->owner = repeats ? h[-1].owner : h->place;
    }
    sort(list, by_place);
}

status inventory_take(graph *g, const char *const *taken, size_t taken_count, inventory *result) {
    TRY(list_constants(g, result));
    find_ties(result);
    TRY(give_names(result, taken, taken_count));
    TRY(graph_take_error(g));
    find_owners(result);
    return RUSH_OK;
}
