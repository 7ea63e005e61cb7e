/* Moves constants into the regions that they are passed to, where they can be folded and packed. */
#include "passes/passes.h"

/* The node's other operands, and so its region's other inputs, close up. */
static value sink_into(rewriter *r, value n) {
    /* An if's condition has no input to match, and a while's first input is the iteration. */
    int shift = n->is.op == OP_IF ? 1 : 0;
    int first_fixed = 1 + (n->is.op == OP_IF ? 0 : (int)n->is.attrs[WHILE_CARRIED]);
    value *sunk = rewriter_alloc(r, (size_t)n->is.operand_count, sizeof(value));
    if (!sunk)
        return NULL;
    value *operands = rewriter_operands(r, n);
    operation what = n->is;
    what.operands = operands;
    what.operand_count = first_fixed;
    for (int i = first_fixed; i < n->is.operand_count; i++) {
        if (operands[i]->constant)
            sunk[i - shift] = operands[i];
        else
            operands[what.operand_count++] = operands[i];
    }
    for (int i = 0; i < REGIONS_MAX && n->is.regions[i]; i++)
        what.regions[i] = rewriter_region(r, n->is.regions[i], sunk);
    return rewriter_emit(r, &what);
}

void sink_constants(rewriter *r) {
    int input = 0;
    for (value n; (n = rewriter_next(r));) {
        value replacement = n->is.op == OP_INPUT && r->sunk ? r->sunk[input++] : NULL;
        if (replacement)
            r->map[n->id] = graph_constant(r->to, replacement->constant);
        else if (n->is.op == OP_IF || n->is.op == OP_WHILE)
            r->map[n->id] = sink_into(r, n);
        else
            r->map[n->id] = rewriter_copy(r, n);
    }
}
