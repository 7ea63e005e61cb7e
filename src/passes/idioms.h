/* Operators that models spell out in smaller ones. */
#ifndef RUSH_PASSES_IDIOMS_H
#define RUSH_PASSES_IDIOMS_H

#include "passes/rewriter.h"

/* `v` is an elementwise node of the new graph. Gives one operator that computes it, or NULL. */
value recognize_idiom(rewriter *r, value v);

#endif
