/* Checking what callers of the public interface pass, and handing text back to them. */
#ifndef RUSH_API_ARGUMENTS_H
#define RUSH_API_ARGUMENTS_H

#include "ir/graph.h"

/* Returns from a public function, naming it and the argument, if a pointer is NULL. */
#define NEED(pointer)                                                        \
    do {                                                                     \
        if (!(pointer))                                                      \
            return fail(RUSH_INVALID, "%s: %s is NULL", __func__, #pointer); \
    } while (0)

/* The public handles are the library's own objects under other names. */
static inline graph *graph_of(rush_graph *g) {
    return (graph *)g;
}

static inline const graph *const_graph_of(const rush_graph *g) {
    return (const graph *)g;
}

/* A list must have a count that fits an int, and items unless it is empty. */
status check_list(const void *items, size_t count, const char *role);

status check_flags(uint64_t flags, uint64_t known);
status check_threads(size_t threads);
status check_kept(const char *const *keep_fp32, size_t count);

/* Fills `options` from a caller's struct of this or any other version, or NULL. */
status read_options(const void *given, void *options, size_t size);

/* Fills `result` and gives NULL, or says what `given` has that is wrong: "no data". */
const char *tensor_problem(const rush_tensor *given, tensor *result);

/* The same as a status. `role` and `index` start the message: "input 2". */
status import_tensor(const rush_tensor *given, const char *role, size_t index, tensor *result);

/* Points into `t`. */
rush_tensor export_tensor(const tensor *t);

/* Gives the caller the string if `code` and the text are both good, and otherwise frees it. */
status export_text(status code, text *t, char **result);

#endif
