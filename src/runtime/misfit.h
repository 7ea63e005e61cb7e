/* Messages for inputs and sizes that a graph does not hold for. Each returns the run's status. */
#ifndef RUSH_RUNTIME_MISFIT_H
#define RUSH_RUNTIME_MISFIT_H

#include "runtime/program.h"

enum { NO_AXIS = -1 };

typedef struct input_axis {
    int input, axis;
} input_axis;

/* A wrong fixed size, or with NO_AXIS a wrong dtype or rank. */
status misfit_type(const graph *g, const call *c, input_axis at);

/* The size there would give a symbol a value outside its range. */
status misfit_range(const graph *g, const call *c, input_axis at, int index, int64_t solution);

/* The same for a value that no input gave. */
status misfit_symbol(const graph *g, int index, int64_t size);

/* No value of the symbol gives the size there. */
status misfit_no_solution(const graph *g, const call *c, input_axis at, int index);

/* The size there is not the one that the symbols make it. */
status misfit_disagreement(const graph *g, const call *c, input_axis at, int64_t expected);

/* The size guard of that number is broken. */
status misfit_guard(const graph *g, const call *c, int guard);

#endif
