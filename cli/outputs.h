/* Writing a run's outputs where --output says. */
#ifndef RUSH_CLI_OUTPUTS_H
#define RUSH_CLI_OUTPUTS_H

#include "inputs.h"

/* Whether the path is "-", or another name for it. */
bool is_standard_output(const char *path);

/* Refuses a path whose file the user cannot have meant to replace. */
outcome outputs_check_path(const char *path, const request *asked, const inputs *given);

/* A regular file is replaced whole or not at all. A pipe or a device is written to. */
outcome outputs_write(const char *path, const rush_engine *e, const rush_outputs *outputs);

#endif
