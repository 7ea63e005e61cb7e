/* Which values a gradient can pass between, found without adding a node. */
#ifndef RUSH_PASSES_GRAD_PATHS_H
#define RUSH_PASSES_GRAD_PATHS_H

#include "ir/graph.h"

/* Each of these extends a set of nodes, given as one flag for each node of `g`. A node with regions
 * counts as joining each of its results to each operand. */

/* Adds the nodes that a gradient of the marked ones can reach. */
void mark_gradient_targets(const graph *g, bool *marked);

/* Adds the nodes whose gradient can reach a marked one. `through_hosts` takes a host node to pass
 * gradients to its operands, as the operator that it stands for may. */
void mark_gradient_sources(const graph *g, bool through_hosts, bool *marked);

#endif
