/* Putting host nodes in the place of nodes that the library would run. */
#ifndef RUSH_PASSES_PARTITION_DELEGATE_H
#define RUSH_PASSES_PARTITION_DELEGATE_H

#include "passes/partition/partition.h"

typedef struct value_list {
    const value *values;
    int count;
} value_list;

/* One call that the host can make in place of a span's nodes. */
typedef struct delegation {
    span span;
    int64_t id;
    const char *name, *origin;
    value_list operands; /* from before the span */
    /* From the span's start on, the host's results stand for these. One may be older than the span,
     * where the call needed no node. */
    value_list results;
} delegation;

typedef struct delegations {
    value_list inputs, outputs; /* of the new graph */
    const delegation *calls;
    int call_count;
    /* Detach nodes that only marked a host node's gradient as unknown. They are left out. */
    value_list bypassed;
} delegations;

/* As graph_extract with its effects kept, but with a host node for each call whose results are
 * needed or whose span has an effect. Those effects become the host's affair. Other nodes of a span
 * stay if something still reads them or a size that they bind. The spans ascend and do not overlap.
 *
 * `places` gets, for each node and for the end, how many nodes the new graph had at that point. The
 * inputs come before all those. */
status graph_delegate(const graph *g, const delegations *what, int *places, graph **result);

/* Numbers the host nodes from 0, those of regions too, and gives their count. `old_ids` gets what
 * each was. If it is NULL, they are only counted. */
int graph_number_hosts(graph *g, int64_t *old_ids);

#endif
