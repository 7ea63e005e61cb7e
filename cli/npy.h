/* Reads NumPy's .npy format, versions 1 to 3. */
#ifndef RUSH_CLI_NPY_H
#define RUSH_CLI_NPY_H

#include "base/tensor.h"

bool npy_has_magic(const void *bytes, size_t length);

/* The result has the machine's byte order, and the strides of the file's memory order. Its data is
 * the caller's, to be freed with data_free. */
status npy_read(const void *bytes, size_t length, tensor *result);

#endif
