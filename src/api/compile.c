/* The public functions that compile a graph. */
#include "api/program.h"
#include "cpu/cpu.h"
#include "ir/builder.h"

enum { THREADS_MAX = 1024 };

static int first_unbound_symbol(const graph *g, bool *bound) {
    for (int i = 0; i < sizes_symbol_count(g->sizes); i++)
        bound[i] = sizes_symbol(g->sizes, i)->at_run_time;
    for (int i = 0; i < g->input_count; i++) {
        const type *t = &g->inputs[i]->type;
        for (int axis = 0; axis < t->rank; axis++) {
            int index = size_symbol_index(g->sizes, t->shape[axis]);
            if (index >= 0)
                bound[index] = true;
        }
    }
    int index = -1;
    for (int i = 0; index < 0 && i < sizes_guard_count(g->sizes); i++)
        index = size_find_symbol_outside(g->sizes, sizes_guard(g->sizes, i), bound);
    return index >= 0 ? index : graph_find_symbol_outside(g, bound);
}

/* A C caller has no other way to give a symbol its value than through an input's shape. */
static status check_symbols_are_bound(const graph *g) {
    bool *bound = memory_new((size_t)sizes_symbol_count(g->sizes), sizeof *bound);
    if (!bound)
        return RUSH_NO_MEMORY;
    int index = first_unbound_symbol(g, bound);
    memory_free(bound);
    if (index < 0)
        return RUSH_OK;
    return fail(RUSH_INVALID, "the symbol %s has no value: it stands alone in no input's shape",
                sizes_symbol_label(g->sizes, index));
}

static status compile(const graph *g, rush_program *p) {
    if (g->builder->parent)
        return fail(RUSH_INVALID, "a region cannot be compiled without its graph");
    const backend *be = NULL;
    TRY(graph_verify(g));
    TRY(check_symbols_are_bound(g));
    TRY(cpu_backend(&be));
    return program_create(g, be, &p->program);
}

rush_status rush_compile(const rush_graph *g, const rush_compile_options *options,
                         rush_program **result) {
    NEED(g);
    NEED(result);
    rush_compile_options chosen;
    TRY(read_options(options, &chosen, sizeof chosen));
    if (chosen.threads > THREADS_MAX)
        return fail(RUSH_INVALID, "%zu threads are more than the limit of %d", chosen.threads,
                    THREADS_MAX);
    rush_program *p = memory_new(1, sizeof *p);
    if (!p)
        return RUSH_NO_MEMORY;
    p->threads = (int)chosen.threads;
    status code = compile(const_graph_of(g), p);
    if (code == RUSH_OK)
        *result = p;
    else
        rush_program_destroy(p);
    return code;
}

void rush_program_destroy(rush_program *p) {
    if (p && p->program)
        program_destroy(p->program);
    memory_free(p);
}

const rush_graph *rush_program_graph(const rush_program *p) {
    return p ? (const rush_graph *)program_graph(p->program) : NULL;
}
