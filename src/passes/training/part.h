/* A joint's insides, shared by the files that build it and that make its backward graphs. */
#ifndef RUSH_PASSES_TRAINING_PART_H
#define RUSH_PASSES_TRAINING_PART_H

#include "passes/training/ancestry.h"
#include "passes/training/division.h"
#include "passes/training/joint.h"
#include "passes/training/saving.h"

typedef struct part {
    joint_part shown;
    /* Its forward nodes, and then the gradients by which its saved values were chosen. */
    graph *graph;
    value *inputs, *outputs, *saved; /* the nodes for the slots in `shown` */
} part;

struct joint {
    graph *forward;
    part *parts;
    int part_count;
    arena memory;
};

enum { NO_TENSOR = -1 };

/* What is known of one node of the whole graph. */
typedef struct standing {
    int slot; /* of the tensor that holds it, or NO_TENSOR */
    custody custody;
    bool constant;  /* it depends on no input */
    int plain_slot; /* of a saved tensor that no gradient passes through, which parts may share */
    value next_output; /* of the same part */
} standing;

/* A joint under construction. Arrays by id cover the nodes that were there before any part. */
typedef struct assembly {
    joint *joint;
    graph *whole; /* the parts append the nodes that they move into the forward run */
    arena scratch;

    bool *varies;
    division division;
    standing *nodes;
    value *first_outputs; /* by part */

    int current; /* the part being built */
    ancestry ancestry;
    value *map; /* by id, and all NULL between parts */

    value *outputs; /* of the forward graph */
    size_t output_count, output_capacity;
} assembly;

/* Gives the forward graph one more output. */
status assembly_add_output(assembly *a, value v, int *slot);

status part_build(assembly *a, int index);

#endif
