/* The tensors for one run of an engine, read from the files that --input names. */
#ifndef RUSH_CLI_INPUTS_H
#define RUSH_CLI_INPUTS_H

#include "base/tensor.h"
#include "options.h"

typedef struct input {
    rush_spec spec;
    tensor value;     /* owned; its data is NULL until it is given */
    const char *path; /* of the file that gave it, or NULL */
} input;

/* In the engine's order. A zeroed one is empty. */
typedef struct inputs {
    size_t count;
    input *items;
    rush_tensor *views; /* of the values, as the engine takes them */
} inputs;

/* Reads every --input. Some inputs may still be missing. Free `result` even after a failure. */
outcome inputs_read(const request *asked, const rush_engine *e, inputs *result);
void inputs_free(inputs *all);

/* Takes the tensor's data. */
void inputs_set(inputs *all, size_t index, const tensor *value);

/* Fails with the names of those that are missing. */
outcome inputs_require_all(const inputs *all);

/* The file in a value of --input, without its NAME=. */
const char *inputs_path_in(const inputs *all, const char *word);

outcome inputs_run(const inputs *all, const rush_engine *e, const rush_engine_run_options *options,
                   rush_outputs **result);

#endif
