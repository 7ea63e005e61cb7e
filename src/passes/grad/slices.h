/* The gradient of a tensor from those of all its slices at once. Padding each one to the whole
 * would make the gradient of a split into n parts cost n times too much. */
#ifndef RUSH_PASSES_GRAD_SLICES_H
#define RUSH_PASSES_GRAD_SLICES_H

#include "ir/graph.h"

typedef struct slice_gradient {
    value dy;
    int axis;
    dim start, length;
    int64_t step; /* positive */
    struct slice_gradient *next;
} slice_gradient;

slice_gradient slice_gradient_of(graph *g, value slice, value dy);

/* The sum of a list that is not empty, each in its place in a tensor of type `whole`. */
value emit_slice_gradients(graph *g, type whole, const slice_gradient *list);

#endif
