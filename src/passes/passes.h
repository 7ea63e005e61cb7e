/* The passes that make a graph faster. None changes a result beyond reordering its arithmetic. */
#ifndef RUSH_PASSES_PASSES_H
#define RUSH_PASSES_PASSES_H

#include "ir/target.h"

/* Runs the whole pipeline, replacing `*g`. On failure `*g` is still the caller's to destroy. */
status optimize(graph **g, const target *t);

#endif
