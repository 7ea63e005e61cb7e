/* Computes each value once: merges nodes that apply one operator to the same operands. */
#include "passes/equal_nodes.h"
#include "passes/passes.h"

void merge_common(rewriter *r) {
    value *same = rewriter_alloc(r, (size_t)r->from->node_count, sizeof(value));
    if (!same)
        return;
    status outcome = find_equal_nodes(r->from, r->live, same);
    if (outcome != RUSH_OK)
        rewriter_fail(r, outcome);
    for (value n; (n = rewriter_next(r));)
        r->map[n->id] = same[n->id] == n ? rewriter_copy(r, n) : r->map[same[n->id]->id];
}
