/* The public functions that run a program and hold its outputs. */
#include "api/program.h"
#include "cpu/cpu.h"

#include <inttypes.h>

typedef struct output {
    tensor owned;
    rush_tensor shown;
} output;

struct rush_outputs {
    size_t count;
    output items[];
};

/* The context of one run's callbacks. */
typedef struct run {
    rush_run_options options;
    rush_outputs *outputs;
    rush_tensor *host_tensors;
    size_t host_capacity;
} run;

static status allocate_output(void *context, int index, const layout *l, void **data) {
    output *o = &((run *)context)->outputs->items[index];
    size_t bytes = 0;
    TRY(layout_bytes(l, &bytes));
    o->owned = (tensor){data_new(bytes), *l};
    o->shown = export_tensor(&o->owned);
    *data = o->owned.data;
    return *data ? RUSH_OK : RUSH_NO_MEMORY;
}

static status call_host(void *context, value n, const tensor *operands, tensor *results) {
    run *r = context;
    size_t operand_count = (size_t)n->is.operand_count;
    size_t result_count = (size_t)n->result_count;
    if (!memory_reserve((void *)&r->host_tensors, &r->host_capacity,
                        operand_count + result_count + 1, sizeof(rush_tensor)))
        return RUSH_NO_MEMORY;
    rush_tensor *given = r->host_tensors + operand_count;
    for (size_t i = 0; i < operand_count; i++)
        r->host_tensors[i] = export_tensor(&operands[i]);
    for (size_t i = 0; i < result_count; i++)
        given[i] = (rush_tensor){.dtype = n->results[i].dtype, .rank = n->results[i].rank};

    int64_t id = n->is.attrs[0];
    int code = r->options.host(r->options.host_context, id, r->host_tensors, operand_count, given,
                               result_count);
    if (code != 0)
        return fail(RUSH_HOST_FAILED, "host: the function returned %d for the id %" PRId64 "%s%s",
                    code, id, n->origin ? ", in " : "", n->origin ? n->origin : "");
    for (size_t i = 0; i < result_count; i++)
        TRY(import_tensor(&given[i], "the host function's result", i, &results[i]));
    return RUSH_OK;
}

/* `tensors` has room for the inputs, and after them for the symbols. */
static status run_program(const rush_program *p, const rush_tensor *inputs, tensor *tensors,
                          run *r) {
    const graph *g = program_graph(p->program);
    for (int i = 0; i < g->input_count; i++)
        TRY(import_tensor(&inputs[i], "input", (size_t)i, &tensors[i]));
    int64_t *symbols = (int64_t *)(tensors + g->input_count);
    for (int i = 0; i < sizes_symbol_count(g->sizes); i++)
        symbols[i] = UNBOUND;
    call c = {.inputs = tensors,
              .symbols = symbols,
              .threads = p->threads > 0 ? cpu_usable_threads(p->threads) : cpu_default_threads(),
              .context = r,
              .allocate = allocate_output,
              .host = r->options.host ? call_host : NULL,
              .profile = r->options.profile ? &r->options.profile->profile : NULL};
    return program_run(p->program, &c);
}

rush_status rush_run(const rush_program *p, const rush_tensor *inputs, size_t input_count,
                     const rush_run_options *options, rush_outputs **result) {
    NEED(p);
    NEED(result);
    const graph *g = program_graph(p->program);
    if (input_count != (size_t)g->input_count)
        return fail(RUSH_INVALID, "the program takes %d input%s, not %zu", g->input_count,
                    g->input_count == 1 ? "" : "s", input_count);
    TRY(check_list(inputs, input_count, "inputs"));
    run r = {0};
    TRY(read_options(options, &r.options, sizeof r.options));

    size_t symbol_count = (size_t)sizes_symbol_count(g->sizes);
    tensor *tensors = memory_new(1, input_count * sizeof(tensor) + symbol_count * sizeof(int64_t));
    r.outputs = memory_new(1, sizeof(rush_outputs) + (size_t)g->output_count * sizeof(output));
    status code = RUSH_NO_MEMORY;
    if (tensors && r.outputs) {
        r.outputs->count = (size_t)g->output_count;
        code = run_program(p, inputs, tensors, &r);
    }
    memory_free(r.host_tensors);
    memory_free(tensors);
    if (code == RUSH_OK)
        *result = r.outputs;
    else
        rush_outputs_destroy(r.outputs);
    return code;
}

size_t rush_outputs_count(const rush_outputs *outputs) {
    return outputs ? outputs->count : 0;
}

const rush_tensor *rush_outputs_get(const rush_outputs *outputs, size_t index) {
    return index < rush_outputs_count(outputs) ? &outputs->items[index].shown : NULL;
}

void rush_outputs_destroy(rush_outputs *outputs) {
    for (size_t i = 0; i < rush_outputs_count(outputs); i++)
        data_free(outputs->items[i].owned.data);
    memory_free(outputs);
}
