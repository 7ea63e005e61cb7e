/* Follows the edges along which gradients pass, in either direction. */
#include "passes/grad/paths.h"

#include "passes/grad/rule.h"

void mark_gradient_targets(const graph *g, bool *marked) {
    for (int id = g->node_count - 1; id >= 0; id--) {
        value n = g->nodes[id];
        for (int i = 0; marked[id] && i < n->is.operand_count; i++)
            marked[n->is.operands[i]->id] |= gradient_passes(n, i);
    }
}

void mark_gradient_sources(const graph *g, bool by_any_path, bool *marked) {
    for (int id = 0; id < g->node_count; id++) {
        value n = g->nodes[id];
        for (int i = 0; !marked[id] && i < n->is.operand_count; i++)
            marked[id] = marked[n->is.operands[i]->id] && (by_any_path || gradient_passes(n, i));
    }
}
