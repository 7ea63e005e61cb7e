/* The groups of nodes that become single kernels, shared by the files of the `fuse` pass. */
#ifndef RUSH_PASSES_GROUPS_H
#define RUSH_PASSES_GROUPS_H

#include "passes/rewriter.h"

typedef struct member member;

typedef struct group {
    value root; /* the kernel takes its place */
    value anchor;
    member *first; /* the members in order, not counting the anchor */
    int node_count;
    value *operands; /* what the members read from outside, scalar constants aside */
    int operand_count;

    /* For join_groups. */
    int root_count; /* the groups that it is made of, each of which may store a value */
    bool is_read;   /* by a node before the one being looked at, so it cannot move down */
} group;

struct member {
    value node;
    int segment;
    group *readers; /* the group of its readers, if they have one */
    bool escapes;   /* read by an output, by more than one group, or by a node of none */
    value source;   /* the latest anchor from which elementwise nodes alone lead here */
    group *group;
    member *next;

    int time;     /* for join_groups: when a node of no group is there */
    bool stored;  /* read from outside its final group */
    value inside; /* what stands for it in the region being built */
};

typedef struct fuser {
    rewriter *rewriter;
    const target *target;
    member *members; /* by id */
} fuser;

static inline bool is_scalar_constant(value v) {
    return v->constant && v->type.rank == 0;
}

bool values_contain(const value *list, int count, value v);

/* Puts each elementwise node and each possible anchor in a group that stores one value. */
void form_groups(fuser *f);

/* Joins groups of one shape, where one reads another, into groups that store several values. */
void join_groups(fuser *f);

#endif
