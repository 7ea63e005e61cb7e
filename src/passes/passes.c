/* The pipeline. */
#include "passes/passes.h"

status optimize(graph **g, const target *t) {
    (void)g;
    (void)t;
    return RUSH_OK;
}
