/* The rule of a kernel that simpler operators can spell: differentiate the spelling. */
#ifndef RUSH_PASSES_GRAD_SPELLING_H
#define RUSH_PASSES_GRAD_SPELLING_H

#include "passes/grad/rule.h"

/* Adds to `g` nodes that compute `what`, without using its operator. */
typedef value spelling_fn(graph *g, const operation *what);

/* The kernel if the first operand is f32, and otherwise its spelling. */
value emit_kernel(graph *g, const operation *what, spelling_fn *spell);

void grad_of_spelling(graph *g, const pullback *p, spelling_fn *spell);

spelling_fn spell_softmax_grad, spell_norm_grad, spell_attention_grad, spell_segment_attention;

#endif
