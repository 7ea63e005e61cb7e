/* Narrowing a weight ahead of its views, so that all of them share one narrow form. */
#ifndef RUSH_PASSES_PRECISION_VIEWS_H
#define RUSH_PASSES_PRECISION_VIEWS_H

#include "passes/precision/weights.h"

/* Finds the axes of a view's operand that hold its own `summed` axes. False if a reshape mixes
 * those with others. */
bool summed_before_view(value view, axis_set summed, axis_set *before);

/* The view of a narrow form of its operand. */
narrow_weight emit_narrow_view(graph *g, value view, axis_set summed, narrow_weight w);

#endif
