/* Reverse-mode differentiation. */
#ifndef RUSH_PASSES_GRAD_GRAD_H
#define RUSH_PASSES_GRAD_GRAD_H

#include "ir/graph.h"

/* Appends to `g` the gradient of sum(outputs[i] * seeds[i]), over all i and with the seeds held
 * still, with respect to each of `inputs`. A seed has its output's type. All may be any tensors of
 * `g`, and may repeat.
 *
 * gradients[i] gets the type of inputs[i], or is NULL if no gradient reaches it. None passes
 * through a host node, a `detach`, or a value that is not float. The new nodes are ordinary ones,
 * so they can be differentiated in turn. Each has the origin of the node that it is the gradient
 * of. They repeat no guard or host node, and hold for all the sizes that `g` does.
 *
 * `gradients` may be the array `inputs` itself. After a failure `g` is still valid, and may have
 * gained nodes that nothing uses. */
status graph_gradients(graph *g, const value *outputs, const value *seeds, int output_count,
                       const value *inputs, int input_count, value *gradients);

#endif
