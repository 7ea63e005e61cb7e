/* Recognising an attention mask that has no effect. */
#ifndef RUSH_PASSES_MASKS_H
#define RUSH_PASSES_MASKS_H

#include "ir/graph.h"

/* Whether the mask is known to be all true, or all zeros if it is float. Models spell that as a
 * constant, or as a test that every position passes, such as `arange(n) >= 0`. */
bool mask_is_idle(sizes *table, value mask);

#endif
