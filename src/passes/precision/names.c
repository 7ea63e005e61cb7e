/* The names of precisions and of weights, and a precision that is asked for by those alone. */
#include "passes/precision/precision.h"

#include "ir/rewrite.h"

#include <fnmatch.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static const char *const precision_names[DTYPE_COUNT] = {
    [RUSH_F32] = "fp32", [RUSH_BF16] = "bf16", [RUSH_F16] = "fp16", [RUSH_I8] = "int8"};

const char *precision_name(dtype weights) {
    return precision_names[weights];
}

status precision_find(const char *name, dtype *weights) {
    for (int t = 0; t < DTYPE_COUNT; t++) {
        if (precision_names[t] && strcmp(precision_names[t], name) == 0) {
            *weights = (dtype)t;
            return RUSH_OK;
        }
    }
    return fail(RUSH_INVALID, "there is no precision \"%s\"; choose fp32, bf16, fp16 or int8",
                name);
}

status list_named_constants(const graph *g, named_constants *list) {
    for (int id = 0; id < g->node_count; id++) {
        value n = g->nodes[id];
        for (int i = 0; i < REGIONS_MAX && n->is.regions[i]; i++)
            TRY(list_named_constants(n->is.regions[i], list));
        if (!n->constant || !n->name)
            continue;
        if (!memory_reserve((void *)&list->items, &list->capacity, list->count + 1,
                            sizeof *list->items))
            return RUSH_NO_MEMORY;
        list->items[list->count] = (named_constant){(graph *)g, n, list->count};
        list->count++;
    }
    return RUSH_OK;
}

static int by_name_and_claim(const void *first, const void *second) {
    const named_constant *a = first;
    const named_constant *b = second;
    int order = strcmp(a->node->name, b->node->name);
    if (order == 0)
        order = (int)dtype_size(b->node->type.dtype) - (int)dtype_size(a->node->type.dtype);
    return order ? order : (a->place > b->place) - (a->place < b->place);
}

status settle_constant_names(graph *g) {
    named_constants list = {0};
    status code = list_named_constants(g, &list);
    if (code == RUSH_OK && list.count > 0)
        qsort(list.items, list.count, sizeof *list.items, by_name_and_claim);
    value owner = NULL;
    for (size_t i = 0; code == RUSH_OK && i < list.count; i++) {
        const named_constant *each = &list.items[i];
        if (!owner || strcmp(owner->name, each->node->name) != 0)
            owner = each->node;
        else if (owner->constant->blob != each->node->constant->blob)
            graph_set_name(each->graph, each->node, NULL);
    }
    memory_free(list.items);
    return code;
}

/* The request's globs, each followed by its form for all that a module holds: "head", "head.*". */
typedef struct globs {
    const char **items;
    size_t count;
} globs;

static status read_globs(const precision_request *request, arena *memory, globs *result) {
    result->items = (const char **)arena_new(memory, request->kept_count, 2 * sizeof(char *));
    if (!result->items)
        return RUSH_NO_MEMORY;
    for (size_t i = 0; i < request->kept_count; i++) {
        const char *glob = request->kept[i];
        const size_t room = strlen(glob) + sizeof ".*";
        char *within = arena_new(memory, room, 1);
        if (!within)
            return RUSH_NO_MEMORY;
        (void)snprintf(within, room, "%s.*", glob);
        result->items[result->count++] = glob;
        result->items[result->count++] = within;
    }
    return RUSH_OK;
}

static bool any_matches(const globs *kept, const char *name) {
    for (size_t i = 0; name && i < kept->count; i++)
        if (fnmatch(kept->items[i], name, 0) == 0)
            return true;
    return false;
}

static bool names_something(const globs *entry, const graph *g, const named_constants *weights) {
    bool found = false;
    for (int i = 0; i < g->input_count && !found; i++)
        found = any_matches(entry, g->inputs[i]->name);
    for (size_t i = 0; i < weights->count && !found; i++)
        found = any_matches(entry, weights->items[i].node->name);
    return found;
}

static status check_globs(const globs *kept, const graph *g) {
    named_constants weights = {0};
    status code = list_named_constants(g, &weights);
    for (size_t i = 0; code == RUSH_OK && i < kept->count; i += 2)
        if (!names_something(&(globs){kept->items + i, 2}, g, &weights))
            code = fail(RUSH_INVALID, "keep_fp32: no weight is named \"%s\" or \"%s\"",
                        kept->items[i], kept->items[i + 1]);
    memory_free(weights.items);
    return code;
}

static tensor_use use_by_name(const void *context, value leaf, int input) {
    if (any_matches(context, leaf->name))
        return USE_KEPT;
    return input < 0 ? USE_PARAMETER : USE_ARGUMENT;
}

status graph_with_requested_precision(const graph *g, const precision_request *request,
                                      const target *t, graph **result) {
    *result = NULL;
    if (!request->name)
        return request->kept_count ? fail(RUSH_INVALID, "keep_fp32 needs a precision") : RUSH_OK;
    globs kept = {0};
    precision p = {.use_of = use_by_name, .context = &kept};
    TRY(precision_find(request->name, &p.weights));
    arena memory = {0};
    status code = read_globs(request, &memory, &kept);
    if (code == RUSH_OK)
        code = check_globs(&kept, g);
    if (code == RUSH_OK)
        code = graph_with_precision(g, &p, t, result, NULL);
    arena_free(&memory);
    return code;
}
