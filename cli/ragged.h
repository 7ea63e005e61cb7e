/* Ragged batches among an engine's inputs: values named NAME, and then NAME.offsets for their one
 * ragged axis, or NAME.offsets.AXIS for each of several. */
#ifndef RUSH_CLI_RAGGED_H
#define RUSH_CLI_RAGGED_H

#include "inputs.h"

/* How many of the inputs after this one are its offsets. */
size_t ragged_axis_count(const inputs *all, size_t index);

/* The rows that a batch's offsets account for, or -1 if any is missing or they make no sense. */
int64_t ragged_rows(const input *offsets, size_t axis_count);

/* Fills the offsets that no file gave, so that the examples share the rows as evenly as they can.
 * The values and the offsets all have their shapes and their memory. */
void ragged_share_rows(const input *values, size_t axis_count);

#endif
