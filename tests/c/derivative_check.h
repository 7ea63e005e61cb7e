/* Checking a graph's derivatives against finite differences in doubles. */
#ifndef RUSH_TESTS_DERIVATIVE_CHECK_H
#define RUSH_TESTS_DERIVATIVE_CHECK_H

#include "support.h"

/* A graph that has the inputs of `g`, then a seed for each of its outputs, and gives a gradient for
 * each input of `g` that gets one. `g` gains the nodes. `reached` is by input, and may be NULL. */
graph *gradient_graph(graph *g, bool *reached);

/* Checks the derivatives up to `order` of the text form of a graph over f64, and that they add no
 * guard. It runs with the symbols at their hints, and again with each at its minimum.
 *
 * Inputs are drawn from [-2, 2], or by their names: "positive" ones from [0.5, 2], and "sparse"
 * ones are a third zeros. */
void check_derivatives(const char *source, int order);

#endif
