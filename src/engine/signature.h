/* What an engine's inputs, outputs and host nodes stand for. docs/file-format.md gives its JSON. */
#ifndef RUSH_ENGINE_SIGNATURE_H
#define RUSH_ENGINE_SIGNATURE_H

#include "ir/graph.h"

typedef enum input_role { ROLE_ARGUMENT, ROLE_STATE, ROLE_SEED } input_role;

typedef struct signature_input {
    const char *name;
    input_role role;
    int writer; /* the output that is its new value, or -1 */
} signature_input;

typedef struct signature_output {
    const char *name;
    int writes; /* the input whose new value it is, or -1 */
} signature_output;

/* Axis `i` of a host node's tensor is axis `axes[i]` of the operator's. */
typedef struct axis_order {
    int rank; /* later axes stay where they are */
    uint8_t axes[RANK_MAX];
} axis_order;

typedef struct axis_orders {
    axis_order *items; /* by operand or by result; NULL if the file gives none */
    size_t count;
} axis_orders;

typedef struct signature_host {
    const char *name;
    const char *details; /* its whole JSON object */
    axis_orders operand_axes, result_axes;
    bool is_used; /* by a node of the graph */
} signature_host;

typedef struct signature {
    signature_input *inputs;   /* one for each of the graph's */
    signature_output *outputs; /* likewise */
    signature_host *hosts;     /* by id */
    int host_count;
    /* What a caller sees, as places in the graph's lists: the arguments, and the outputs that do
     * not write a state. */
    int *arguments, *results;
    int argument_count, result_count, state_count;
} signature;

/* Reads the JSON and checks it against the graph. All of the result lives in `memory`. A fault is
 * RUSH_BAD_FILE. */
status signature_parse(const char *json_text, const graph *g, arena *memory, signature *result);

enum { PLAIN_HOSTS_MAX = 1 << 16 };

/* The JSON for a graph whose inputs are all arguments. `output_names` may be NULL. */
status signature_print_plain(const graph *g, const char *const *output_names, text *out);

#endif
