/* Made-up inputs, for timing an engine without data. */
#ifndef RUSH_CLI_GENERATE_H
#define RUSH_CLI_GENERATE_H

#include "inputs.h"

/* Gives a value to each input that has none. A dynamic size comes from --size, or else from the
 * inputs that are there, or else from the trace. */
outcome generate_inputs(const request *asked, const rush_engine *e, inputs *all);

#endif
