/* The public function that turns a graph for one example into one for a batch. */
#include "passes/batch/batch.h"

#include "api/arguments.h"

static status import_inputs(const int32_t *given, size_t count, batch_input *inputs) {
    for (size_t i = 0; i < count; i++) {
        if (given[i] < RUSH_SHARED)
            return fail(RUSH_INVALID, "batch: input %zu is neither RUSH_SHARED nor a set of axes",
                        i);
        if (given[i] != RUSH_SHARED)
            inputs[i] = (batch_input){true, (uint32_t)given[i]};
    }
    return RUSH_OK;
}

rush_status rush_graph_batch(const rush_graph *g, const int32_t *inputs, size_t input_count,
                             int32_t *outputs, rush_graph **result) {
    NEED(g);
    NEED(result);
    const graph *one = const_graph_of(g);
    TRY(check_list(inputs, input_count, "inputs"));
    if (input_count != (size_t)one->input_count)
        return fail(RUSH_INVALID, "batch: the graph has %d inputs, not %zu", one->input_count,
                    input_count);
    batch_input *imported = memory_new(input_count, sizeof *imported);
    if (!imported)
        return RUSH_NO_MEMORY;
    batch_result made;
    status code = import_inputs(inputs, input_count, imported);
    if (code == RUSH_OK)
        code = graph_batch(one, imported, &made);
    memory_free(imported);
    TRY(code);
    for (int i = 0; outputs && i < one->output_count; i++)
        outputs[i] = (int32_t)made.ragged[i];
    *result = (rush_graph *)made.graph;
    return RUSH_OK;
}
