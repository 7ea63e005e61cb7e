/* Gradients of a loop's fixed operands that are better worked out once, after the reverse loop.
 *
 * Adding to the whole gradient in each iteration is wasteful if the body takes a few rows of the
 * operand, or multiplies a few rows by it. For such a use the reverse loop only stacks the use's
 * own gradient and its *partner*, the other operand. */
#ifndef RUSH_PASSES_GRAD_HOIST_H
#define RUSH_PASSES_GRAD_HOIST_H

#include "passes/grad/rule.h"

/* Finds the wanted fixed operands of a `while` that have only such uses. Sets `hoisted`, by
 * operand, and `sources`, by the body's node: the operand that it is a use of, or else 0. */
void find_hoisted_uses(graph *g, const pullback *loop, bool *hoisted, int *sources);

static inline value partner_of(value use) {
    return use->is.operands[use->is.op == OP_TAKE ? 1 : 0];
}

/* Adds two outputs to the reverse loop: the rows of the use's gradient, and of its partner. */
void stack_hoisted_use(loop_builder *reverse, const pullback *loop, value use, value gradient,
                       value partner);

/* What one use adds to its operand's gradient, given those two stacks. */
value emit_hoisted_gradient(graph *g, const pullback *loop, value use, value gradients,
                            value partners);

#endif
