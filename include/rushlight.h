/* The public C interface of Rushlight: build or parse a graph, compile it, run it.
 *
 * No function aborts, exits or prints. One that can fail returns a status, leaves a message for
 * rush_last_error, and stores nothing through its result pointers. Objects are opaque, and each
 * destroy function accepts NULL. Nothing that a caller passes is kept after the call.
 *
 * Any number of threads may share an object that they pass as const. */
#ifndef RUSHLIGHT_H
#define RUSHLIGHT_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#if defined(__GNUC__)
#define RUSH_API __attribute__((visibility("default")))
#else
#define RUSH_API
#endif

#define RUSH_VERSION "0.1.0"

/* The version of the library that is running, which may be later than this header's. */
RUSH_API const char *rush_version(void);

typedef enum rush_status {
    RUSH_OK = 0,
    RUSH_INVALID = 1,          /* a wrong argument, shape, dtype or text */
    RUSH_UNSUPPORTED = 2,      /* valid, but beyond this build or back end */
    RUSH_NO_MEMORY = 3,        /* an allocation failed */
    RUSH_INDEX_ERROR = 4,      /* an index held in a tensor is out of range */
    RUSH_ARITHMETIC_ERROR = 5, /* an integer division by zero */
    RUSH_GUARD_FAILED = 6,     /* the graph does not hold for these inputs */
    RUSH_HOST_FAILED = 7       /* a callback reported failure */
} rush_status;

/* The message of the calling thread's latest failure, valid until its next call. */
RUSH_API const char *rush_last_error(void);

typedef enum rush_dtype {
    RUSH_BOOL = 0, /* one byte, 0 or 1 */
    RUSH_U8 = 1,
    RUSH_I8 = 2,
    RUSH_I16 = 3,
    RUSH_I32 = 4,
    RUSH_I64 = 5,
    RUSH_F16 = 6,
    RUSH_BF16 = 7,
    RUSH_F32 = 8,
    RUSH_F64 = 9
} rush_dtype;

/* A borrowed tensor. `data` needs only the alignment of one element. */
typedef struct rush_tensor {
    void *data;
    rush_dtype dtype;
    int32_t rank;
    const int64_t *shape;
    const int64_t *strides; /* in elements; NULL means row-major */
} rush_tensor;

/* Frees a string that a print function made. */
RUSH_API void rush_text_destroy(char *chars);

/* ---- Graphs ---- */

typedef struct rush_graph rush_graph;

RUSH_API rush_status rush_graph_create(rush_graph **result);

/* Reads the text form. A message gives the line and the column. */
RUSH_API rush_status rush_graph_parse(const char *source, size_t length, rush_graph **result);

/* Leaves out the elements of large constants, so that the text cannot be parsed back. */
#define RUSH_PRINT_BRIEF 1U

RUSH_API rush_status rush_graph_print(const rush_graph *g, uint32_t flags, char **result);

/* Also ends the graph's values, sizes and regions. Does nothing to a region itself. */
RUSH_API void rush_graph_destroy(rush_graph *g);

/* ---- Sizes ---- */

/* A number from -2^62 up stands for itself. Anything lower names an expression over one graph's
 * symbols, so in a shape every negative size is symbolic. */
typedef int64_t rush_size;

/* The symbol is bound by a node during the run, and not from the shape of an input. */
#define RUSH_SYMBOL_RUN_TIME 1U

/* A size that may be anything from `min` to `max` in each run. `name` may be NULL. */
RUSH_API rush_status rush_graph_symbol(rush_graph *g, const char *name, int64_t min, int64_t max,
                                       uint32_t flags, rush_size *result);

/* Division and remainder round down. A condition is a size that is 0 or 1. NOT ignores `b`. */
typedef enum rush_size_op {
    RUSH_SIZE_ADD = 0,
    RUSH_SIZE_SUB = 1,
    RUSH_SIZE_MUL = 2,
    RUSH_SIZE_DIV = 3,
    RUSH_SIZE_MOD = 4,
    RUSH_SIZE_MIN = 5,
    RUSH_SIZE_MAX = 6,
    RUSH_SIZE_EQ = 7,
    RUSH_SIZE_LT = 8,
    RUSH_SIZE_LE = 9,
    RUSH_SIZE_AND = 10,
    RUSH_SIZE_OR = 11,
    RUSH_SIZE_NOT = 12
} rush_size_op;

RUSH_API rush_status rush_size_apply(rush_graph *g, rush_size_op op, rush_size a, rush_size b,
                                     rush_size *result);

/* Has every run check the condition. Operators add the conditions that they need themselves. */
RUSH_API rush_status rush_graph_require(rush_graph *g, rush_size condition);

RUSH_API rush_status rush_size_print(const rush_graph *g, rush_size size, char **result);

/* ---- Building ----
 *
 * A call that fails adds no node, and building may go on. */

typedef const struct rush_node *rush_value;

/* The type of a tensor. In one that the library fills in, the pointers last as long as the graph.
 */
typedef struct rush_spec {
    const char *name; /* of an input, or NULL */
    rush_dtype dtype;
    int32_t rank;
    const rush_size *shape;
} rush_spec;

/* A symbol is bound from the first input in whose shape it stands alone. */
RUSH_API rush_status rush_graph_input(rush_graph *g, const rush_spec *spec, rush_value *result);

/* Copies the elements. */
RUSH_API rush_status rush_graph_constant(rush_graph *g, const rush_tensor *elements,
                                         rush_value *result);

/* One node, with its operator and its lists as in the text form. A list that is not used is zero.
 */
typedef struct rush_operation {
    const char *name;
    const rush_value *operands;
    size_t operand_count;
    const rush_size *attributes;
    size_t attribute_count;
    const double *reals;
    size_t real_count;
    rush_graph *const *regions;
    size_t region_count;
} rush_operation;

RUSH_API rush_status rush_graph_emit(rush_graph *g, const rush_operation *what, rush_value *result);

/* An empty region of `g`, to be built like a graph and then given to one "if" or "while" node. */
RUSH_API rush_status rush_graph_region(rush_graph *g, rush_graph **result);

/* A node that calls the run's host function with `id`. Like "if" and "while", it gives a tuple,
 * whose members "result" nodes read. A run-time symbol that stands alone in a spec is bound by it.
 */
RUSH_API rush_status rush_graph_host(rush_graph *g, int64_t id, const rush_value *operands,
                                     size_t operand_count, const rush_spec *specs,
                                     size_t spec_count, rush_value *result);

RUSH_API rush_status rush_graph_output(rush_graph *g, rush_value v);

/* The source line that messages about later nodes end with, or NULL for none. */
RUSH_API rush_status rush_graph_set_origin(rush_graph *g, const char *origin);

/* Adds the nodes that compute the gradient of sum(outputs[i] * seeds[i]) with respect to each of
 * `inputs`, which may be any values. A seed has its output's type. results[i] has the type of
 * inputs[i], or is NULL if no gradient reaches it: none passes through a host node, a "detach" or a
 * value that is not float. The results can be differentiated in turn. A failure may leave nodes
 * that nothing uses. */
RUSH_API rush_status rush_graph_gradients(rush_graph *g, const rush_value *outputs,
                                          const rush_value *seeds, size_t output_count,
                                          const rush_value *inputs, size_t input_count,
                                          rush_value *results);

/* ---- Describing ---- */

RUSH_API rush_status rush_value_spec(rush_value v, rush_spec *result);

RUSH_API size_t rush_graph_input_count(const rush_graph *g);
RUSH_API size_t rush_graph_output_count(const rush_graph *g);
RUSH_API rush_status rush_graph_input_spec(const rush_graph *g, size_t index, rush_spec *result);
RUSH_API rush_status rush_graph_output_spec(const rush_graph *g, size_t index, rush_spec *result);

/* ---- Compiling ----
 *
 * A struct of options may gain fields at its end, whose default is always zero. Start one as
 * `{.struct_size = sizeof options}`, or pass NULL for all the defaults. */

typedef struct rush_program rush_program;

typedef struct rush_compile_options {
    size_t struct_size;
    size_t threads; /* at most 1024; by default OpenMP's count, which OMP_NUM_THREADS sets */
} rush_compile_options;

/* The program does not need the graph afterwards. */
RUSH_API rush_status rush_compile(const rush_graph *g, const rush_compile_options *options,
                                  rush_program **result);
RUSH_API void rush_program_destroy(rush_program *p);

/* The optimised graph, with the same inputs and outputs. It belongs to the program. */
RUSH_API const rush_graph *rush_program_graph(const rush_program *p);

/* ---- Running ---- */

/* Time for each kernel, summed over the runs that are given it, one at a time. */
typedef struct rush_profile rush_profile;

RUSH_API rush_status rush_profile_create(rush_profile **result);

/* A table, with the slowest kernel first. */
RUSH_API rush_status rush_profile_print(const rush_profile *p, char **result);
RUSH_API void rush_profile_destroy(rush_profile *p);

/* Runs a host node, on the thread that called rush_run. The operands are read-only, and valid until
 * it returns. Each result comes with its dtype and rank; the function sets `data`, `shape` and
 * perhaps `strides`, to memory that stays valid until its next call or the end of the run. It
 * returns 0, or anything else to end the run with RUSH_HOST_FAILED. */
typedef int (*rush_host_function)(void *context, int64_t id, const rush_tensor *operands,
                                  size_t operand_count, rush_tensor *results, size_t result_count);

typedef struct rush_run_options {
    size_t struct_size;
    rush_host_function host;
    void *host_context;
    rush_profile *profile;
} rush_run_options;

/* The row-major outputs of one run. They may outlive the program. */
typedef struct rush_outputs rush_outputs;

/* Inputs are never written. After a failure the program is as good as before. */
RUSH_API rush_status rush_run(const rush_program *p, const rush_tensor *inputs, size_t input_count,
                              const rush_run_options *options, rush_outputs **result);

RUSH_API size_t rush_outputs_count(const rush_outputs *outputs);

/* NULL if there is no such output. */
RUSH_API const rush_tensor *rush_outputs_get(const rush_outputs *outputs, size_t index);
RUSH_API void rush_outputs_destroy(rush_outputs *outputs);

#ifdef __cplusplus
}
#endif

#endif
