/* The public functions that divide a graph into parts. */
#include "api/arguments.h"
#include "ir/builder.h"
#include "passes/partition/partition.h"

struct rush_split {
    partition partition;
    rush_part *parts;
};

static status divide(const graph *g, rush_split *s) {
    if (g->builder->parent)
        return fail(RUSH_INVALID, "a region cannot be split without its graph");
    partition *p = &s->partition;
    TRY(graph_verify(g));
    TRY(graph_partition(g, &(partition_rules){0}, p));
    s->parts = arena_new(&p->memory, (size_t)p->placed.part_count, sizeof *s->parts);
    if (!s->parts)
        return RUSH_NO_MEMORY;
    for (int i = 0; i < p->placed.part_count; i++)
        s->parts[i] = (rush_part){.graph = (const rush_graph *)p->parts[i].graph,
                                  .sources = p->parts[i].sources,
                                  .is_host = part_is_on_host(&p->placed, i)};
    return RUSH_OK;
}

rush_status rush_graph_split(const rush_graph *g, rush_split **result) {
    NEED(g);
    NEED(result);
    rush_split *s = memory_new(1, sizeof *s);
    status code = s ? divide(const_graph_of(g), s) : RUSH_NO_MEMORY;
    if (code == RUSH_OK)
        *result = s;
    else
        rush_split_destroy(s);
    return code;
}

const rush_part *rush_split_part(const rush_split *s, size_t index) {
    return s && index < (size_t)s->partition.placed.part_count ? &s->parts[index] : NULL;
}

const int32_t *rush_split_outputs(const rush_split *s) {
    return s ? s->partition.results : NULL;
}

void rush_split_destroy(rush_split *s) {
    if (s)
        partition_free(&s->partition);
    memory_free(s);
}
