/* Graph's methods that enclose passages in regions, copy in other graphs, and follow gradients. */
#include "extension.h"

#include "ir/enclose.h"
#include "ir/inline.h"
#include "passes/grad/paths.h"

/* Reads (first, end, parameters, outputs). Whatever it returns, `p` is to be freed. */
static bool passage_from_tuple(const graph *g, PyObject *tuple, passage *p) {
    PyObject *parameters, *outputs;
    if (!PyArg_ParseTuple(tuple, "iiOO", &p->first, &p->end, &parameters, &outputs))
        return false;
    p->parameters = values_from_tuple(g, parameters, &p->parameter_count);
    p->outputs = p->parameters ? values_from_tuple(g, outputs, &p->output_count) : NULL;
    return p->outputs != NULL;
}

static void passage_free(const passage *p) {
    memory_free((void *)p->parameters);
    memory_free((void *)p->outputs);
}

PyObject *graph_object_enclose(graph_object *self, PyObject *args) {
    PyObject *operands, *attrs, *shared_ids, *first, *second = NULL;
    if (!PyArg_ParseTuple(args, "OOOO!|O!", &operands, &attrs, &shared_ids, &PyTuple_Type, &first,
                          &PyTuple_Type, &second))
        return NULL;
    graph *g = self->graph;
    operation what = {.op = second ? OP_IF : OP_WHILE};
    passage passages[REGIONS_MAX] = {0};
    int shared_count = 0;
    what.operands = values_from_tuple(g, operands, &what.operand_count);
    what.attrs = what.operands ? ints_from_tuple(attrs, &what.attr_count) : NULL;
    value *shared = what.attrs ? values_from_tuple(g, shared_ids, &shared_count) : NULL;
    PyObject *result = NULL;
    if (shared && passage_from_tuple(g, first, &passages[0]) &&
        (!second || passage_from_tuple(g, second, &passages[1])))
        result = describe(g, graph_enclose(g, &what, passages, shared, shared_count));
    for (int i = 0; i < REGIONS_MAX; i++)
        passage_free(&passages[i]);
    memory_free((void *)what.operands);
    memory_free((void *)what.attrs);
    memory_free((void *)shared);
    return result;
}

PyObject *graph_object_withdraw(graph_object *self, PyObject *args) {
    PyObject *shared_ids, *tuple;
    if (!PyArg_ParseTuple(args, "OO!", &shared_ids, &PyTuple_Type, &tuple))
        return NULL;
    graph *g = self->graph;
    passage p = {0};
    int shared_count = 0;
    value *shared = values_from_tuple(g, shared_ids, &shared_count);
    bool is_read = shared && passage_from_tuple(g, tuple, &p);
    if (is_read)
        graph_withdraw(g, &p, shared, shared_count);
    passage_free(&p);
    memory_free((void *)shared);
    return is_read && succeeded(g) ? Py_NewRef(Py_None) : NULL;
}

PyObject *graph_object_node_count(graph_object *self, PyObject *Py_UNUSED(args)) {
    return PyLong_FromLong(self->graph->node_count);
}

static PyObject *inline_call(graph *g, inlining *plan, int operand_count, int hint_count) {
    const graph *callee = plan->callee;
    if (operand_count != callee->input_count || hint_count != sizes_symbol_count(callee->sizes))
        return raise_status(fail(RUSH_INVALID, "inline: a count of operands or hints is wrong"));
    value *results = (value *)memory_new((size_t)callee->output_count, sizeof(value));
    status code = results ? graph_inline(g, plan, results) : RUSH_NO_MEMORY;
    PyObject *nodes =
        code == RUSH_OK ? describe_all(g, results, callee->output_count) : raise_status(code);
    memory_free((void *)results);
    return nodes ? Py_BuildValue("NL", nodes, (long long)plan->next_guard) : NULL;
}

PyObject *graph_object_inline(graph_object *self, PyObject *args) {
    graph_object *callee;
    PyObject *operands, *hints;
    const char *prefix;
    long long first_host, first_guard;
    if (!PyArg_ParseTuple(args, "O!OOsLL", graph_type, &callee, &operands, &hints, &prefix,
                          &first_host, &first_guard))
        return NULL;
    inlining plan = {.callee = callee->graph,
                     .prefix = prefix,
                     .first_host = first_host,
                     .next_guard = first_guard};
    int operand_count = 0, hint_count = 0;
    plan.operands = values_from_tuple(self->graph, operands, &operand_count);
    plan.hints = plan.operands ? ints_from_tuple(hints, &hint_count) : NULL;
    PyObject *result =
        plan.hints ? inline_call(self->graph, &plan, operand_count, hint_count) : NULL;
    memory_free((void *)plan.operands);
    memory_free((void *)plan.hints);
    return result;
}

/* Bytes with a flag for each node, set for those that the tuple names. */
static PyObject *marks_from_tuple(const graph *g, PyObject *ids) {
    int count = 0;
    value *values = values_from_tuple(g, ids, &count);
    PyObject *marks = values ? PyByteArray_FromStringAndSize(NULL, g->node_count) : NULL;
    if (marks) {
        bool *marked = (bool *)PyByteArray_AsString(marks);
        memset(marked, 0, (size_t)g->node_count);
        for (int i = 0; i < count; i++)
            marked[values[i]->id] = true;
    }
    memory_free((void *)values);
    return marks;
}

PyObject *graph_object_gradient_targets(graph_object *self, PyObject *ids) {
    PyObject *marks = marks_from_tuple(self->graph, ids);
    if (marks)
        mark_gradient_targets(self->graph, (bool *)PyByteArray_AsString(marks));
    return marks;
}

PyObject *graph_object_gradient_sources(graph_object *self, PyObject *args) {
    PyObject *ids;
    int by_any_path;
    if (!PyArg_ParseTuple(args, "Op", &ids, &by_any_path))
        return NULL;
    PyObject *marks = marks_from_tuple(self->graph, ids);
    if (marks)
        mark_gradient_sources(self->graph, by_any_path, (bool *)PyByteArray_AsString(marks));
    return marks;
}
