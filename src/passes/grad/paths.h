/* Which values a gradient can pass between, found without adding a node. */
#ifndef RUSH_PASSES_GRAD_PATHS_H
#define RUSH_PASSES_GRAD_PATHS_H

#include "ir/graph.h"

/* Each of these extends a set of nodes, given as one flag for each node of `g`. A node with regions
 * counts as joining each of its results to each operand. */

/* Adds the nodes that a gradient of the marked ones can reach. */
void mark_gradient_targets(const graph *g, bool *marked);

/* Adds the nodes whose gradient can reach a marked one. With `by_any_path`, adds all that
 * are computed from one, where a gradient would pass if nothing hid or stopped it. */
void mark_gradient_sources(const graph *g, bool by_any_path, bool *marked);

#endif
