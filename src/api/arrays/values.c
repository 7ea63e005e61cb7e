/* The public functions that put values into arrays and take them out. */
#include "api/arrays/trace.h"

#include <inttypes.h>
#include <math.h>

static rush_array give_array(rush_context *c, status code, lazy *x) {
    rush_array made = {c, 0};
    if (code == RUSH_OK)
        code = context_add(c, (entry){.lazy = x}, &made.id);
    context_note(c, code);
    return made;
}

static status copy_tensor(rush_context *c, const rush_tensor *elements, lazy **result) {
    TRY(context_status(c));
    tensor from;
    const char *problem = elements ? tensor_problem(elements, &from) : "the address NULL";
    if (problem)
        return fail(RUSH_INVALID, "from_tensor: the tensor has %s", problem);
    return lazy_copy(c->queue, &from, result);
}

rush_array rush_from_tensor(rush_context *c, const rush_tensor *elements) {
    lazy *x = NULL;
    status code = copy_tensor(c, elements, &x);
    return give_array(c, code, x);
}

rush_array rush_scalar(rush_context *c, rush_dtype t, double number) {
    lazy *x = NULL;
    status code = context_status(c);
    if (code == RUSH_OK && (unsigned)t >= DTYPE_COUNT)
        code = fail(RUSH_INVALID, "scalar: %d is no dtype", (int)t);
    if (code == RUSH_OK)
        code = lazy_real(c->queue, t, number, &x);
    return give_array(c, code, x);
}

rush_spec rush_array_spec(rush_array x) {
    static const rush_size zeros[RANK_MAX];
    rush_context *c = x.context;
    entry *e = NULL;
    if (c)
        context_note(c, context_find_array(c, x, "spec", "array", 0, &e));
    if (!e)
        return (rush_spec){NULL, RUSH_F32, 0, zeros};
    if (!e->lazy)
        return (rush_spec){NULL, e->value->type.dtype, e->value->type.rank, e->value->type.shape};
    const layout *l = &lazy_tensor(e->lazy)->layout;
    return (rush_spec){NULL, l->dtype, l->rank, l->shape};
}

static status evaluate(rush_context *c, const char *user, const rush_array *arrays, size_t count) {
    lazy **values = NULL;
    TRY(context_find_values(c, user, arrays, count, &values));
    status code = context_evaluate(c, values, (int)count);
    memory_free((void *)values);
    return code;
}

rush_status rush_evaluate(rush_context *c, const rush_array *arrays, size_t count) {
    return context_note(c, evaluate(c, "evaluate", arrays, count));
}

static status read_array(rush_array x, const char *user, const tensor **result) {
    entry *e = NULL;
    TRY(evaluate(x.context, user, &x, 1));
    TRY(context_find_array(x.context, x, user, "array", 0, &e));
    *result = lazy_tensor(e->lazy);
    return RUSH_OK;
}

rush_status rush_array_read(rush_array x, rush_tensor *result) {
    const tensor *t = NULL;
    status code = result ? read_array(x, "read", &t) : fail(RUSH_INVALID, "read: result is NULL");
    if (t)
        *result = export_tensor(t);
    return context_note(x.context, code);
}

double rush_array_item(rush_array x) {
    const tensor *t = NULL;
    status code = read_array(x, "item", &t);
    if (t && layout_count(&t->layout) == 1)
        return element_as_double(t->data, t->layout.dtype);
    if (t)
        code = fail(RUSH_INVALID, "item: the array has %" PRId64 " elements, and must have one",
                    layout_count(&t->layout));
    context_note(x.context, code);
    return NAN;
}

static status print_pending(rush_context *c, const rush_array *arrays, size_t count, uint32_t flags,
                            char **result) {
    lazy **values = NULL;
    graph *g = NULL;
    TRY(context_find_values(c, "print", arrays, count, &values));
    status code = lazy_graph(c->queue, values, (int)count, &g);
    if (code == RUSH_OK)
        code = rush_graph_print((const rush_graph *)g, flags, result);
    graph_destroy(g);
    memory_free((void *)values);
    return code;
}

rush_status rush_print_pending(rush_context *c, const rush_array *arrays, size_t count,
                               uint32_t flags, char **result) {
    return context_note(c, print_pending(c, arrays, count, flags, result));
}
