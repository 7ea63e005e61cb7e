/* Giving a graph a precision, and listing the weights that may be kept from it. */
#include "extension.h"

#include "cpu/cpu.h"

typedef struct uses {
    const unsigned char *inputs;
    PyObject *constants; /* a dict, by name */
} uses;

static tensor_use look_up_use(const void *context, value leaf, int input) {
    const uses *given = context;
    PyObject *found = input < 0 ? PyDict_GetItemString(given->constants, leaf->name) : NULL;
    long use = USE_PARAMETER;
    if (input >= 0 || found)
        use = found ? PyLong_AsLong(found) : given->inputs[input];
    return use >= 0 && use < USE_COUNT ? (tensor_use)use : USE_DATA;
}

static status narrow(const graph *g, const char *name, const uses *given, graph **result,
                     int *changes) {
    precision p = {.use_of = look_up_use, .context = given};
    const backend *be = NULL;
    TRY(precision_find(name, &p.weights));
    TRY(cpu_backend(&be));
    const program_target t = program_target_for(be);
    return graph_with_precision(g, &p, &t.target, result, changes);
}

PyObject *graph_object_with_precision(graph_object *self, PyObject *args) {
    const char *name;
    uses given;
    Py_ssize_t count;
    if (!PyArg_ParseTuple(args, "sy#O!", &name, &given.inputs, &count, &PyDict_Type,
                          &given.constants))
        return NULL;
    if (count != self->graph->input_count)
        return raise_status(fail(RUSH_INVALID, "the graph has another count of inputs"));
    graph *result = NULL;
    int changes = 0;
    status code = narrow(self->graph, name, &given, &result, &changes);
    return code == RUSH_OK ? Py_BuildValue("Ni", graph_wrap(result, NULL), changes)
                           : raise_status(code);
}

PyObject *graph_weight_names(PyObject *Py_UNUSED(module), PyObject *args) {
    graph_object *owner;
    if (!PyArg_ParseTuple(args, "O!", graph_type, &owner))
        return NULL;
    named_constants weights = {0};
    status code = list_named_constants(owner->graph, &weights);
    PyObject *names = code == RUSH_OK ? PyList_New((Py_ssize_t)weights.count) : raise_status(code);
    for (size_t i = 0; names && i < weights.count; i++) {
        PyObject *name = PyUnicode_FromString(weights.items[i].node->name);
        if (!name || PyList_SetItem(names, (Py_ssize_t)i, name) < 0)
            Py_CLEAR(names);
    }
    memory_free(weights.items);
    return names;
}
