/* Computing some values of a region again elsewhere, without repeating its effects. */
#ifndef RUSH_PASSES_GRAD_REPLAY_H
#define RUSH_PASSES_GRAD_REPLAY_H

#include "ir/graph.h"

typedef struct replay {
    const graph *from;
    /* These are by node. */
    bool *needed;
    bool *promised; /* no input, but it will be given like one if it is needed */
    value *map;
    int done; /* the nodes before this id have been copied */
} replay;

/* Needs nothing yet. Its memory belongs to `g`, and is missing if `g` has failed. */
replay replay_of(graph *g, const graph *from);

/* `v` may be NULL. */
void replay_want(replay *r, value v);

static inline void replay_promise(replay *r, value v) {
    r->promised[v->id] = true;
}

/* Marks all that the wanted values need, the binders of their sizes included. */
void replay_complete(graph *g, replay *r);

static inline bool replay_needs_input(const replay *r, int input) {
    return r->needed[r->from->inputs[input]->id];
}

static inline void replay_give_input(replay *r, int input, value v) {
    r->map[r->from->inputs[input]->id] = v;
}

/* Whether `v` is promised and needed, and has not been given yet. */
static inline bool replay_is_owed(const replay *r, value v) {
    return r->promised[v->id] && r->needed[v->id] && !r->map[v->id];
}

static inline void replay_give(replay *r, value v, value given) {
    r->map[v->id] = given;
}

/* Copies the needed nodes, once those that are owed are given. Needing a host node is an error. */
void replay_into(graph *to, replay *r);

/* The same for the nodes before id `end`. A later call goes on from there. */
void replay_until(graph *to, replay *r, int end);

/* The copy of a wanted value; NULL for NULL. */
static inline value replayed(const replay *r, value v) {
    return v ? r->map[v->id] : NULL;
}

#endif
