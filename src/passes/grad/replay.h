/* Computing some values of a region again elsewhere, without repeating its effects. */
#ifndef RUSH_PASSES_GRAD_REPLAY_H
#define RUSH_PASSES_GRAD_REPLAY_H

#include "ir/graph.h"

typedef struct replay {
    const graph *from;
    bool *needed; /* by node */
    value *map;   /* by node */
} replay;

/* Needs nothing yet. Its memory belongs to `g`, and is missing if `g` has failed. */
replay replay_of(graph *g, const graph *from);

/* `v` may be NULL. */
void replay_want(replay *r, value v);

/* Marks all that the wanted values need, the binders of their sizes included. */
void replay_complete(graph *g, replay *r);

static inline bool replay_needs_input(const replay *r, int input) {
    return r->needed[r->from->inputs[input]->id];
}

static inline void replay_give_input(replay *r, int input, value v) {
    r->map[r->from->inputs[input]->id] = v;
}

/* Copies the needed nodes, once the needed inputs are given. Needing a host node is an error. */
void replay_into(graph *to, replay *r);

/* The copy of a wanted value; NULL for NULL. */
static inline value replayed(const replay *r, value v) {
    return v ? r->map[v->id] : NULL;
}

#endif
