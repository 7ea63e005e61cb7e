/* A graph prepared for training: one forward run, and the parts that each run backwards alone. */
#ifndef RUSH_PASSES_TRAINING_JOINT_H
#define RUSH_PASSES_TRAINING_JOINT_H

#include "ir/graph.h"

typedef struct joint joint;

typedef struct input_role {
    bool needs_grad;
    bool overwritten; /* the caller writes to it after the forward run, so only a copy may be saved
                       */
} input_role;

/* Tensors are named by slot: the forward graph's inputs, and after them its outputs. */
typedef struct slot_list {
    int *slots;
    int count;
} slot_list;

/* What a caller's autograd sees as one node. It comes after the parts that make its inputs. */
typedef struct joint_part {
    slot_list inputs; /* those that it gives gradients for */
    /* Those that it takes gradients of: results, values that later parts read, and saved values
     * that vary with its inputs, through which gradients of a higher order come back. */
    slot_list outputs;
    /* What its backward graphs read. An input or a result of the caller's is among these only if a
     * gradient rule reads it, so changing any other in place does no harm. */
    slot_list saved;
} joint_part;

/* `roles` has an entry for each input of `g`, and `needs_grad` one for each output. If that is
 * NULL, an output needs a gradient when one can pass from it to an input. `g` is copied. */
status joint_create(const graph *g, const input_role *roles, const bool *needs_grad,
                    joint **result);
void joint_destroy(joint *j);

/* It has the inputs, effects and outputs of `g`, and then outputs of any order for the parts. */
const graph *joint_forward(const joint *j);

int joint_part_count(const joint *j);
const joint_part *joint_part_at(const joint *j, int index);

/* A new graph whose inputs are the part's saved tensors, and then a gradient for each of its
 * outputs that `seeded` marks. Its outputs are the gradients of the part's inputs that `wanted`
 * marks; the mark is cleared for those that no seed reaches. It may read any symbol that the
 * forward run was given or has bound. */
status joint_backward(const joint *j, int index, const bool *seeded, bool *wanted, graph **result);

#endif
