/* Graph.batch: from a graph for one example, a new one for a batch. */
#include "extension.h"

#include "passes/batch/batch.h"

/* From None or a set of ragged axes for each input, in new memory. */
static batch_input *inputs_from_tuple(const graph *g, PyObject *tuple) {
    if (!PyTuple_Check(tuple) || PyTuple_Size(tuple) != g->input_count) {
        raise_status(fail(RUSH_INVALID, "batch: it needs a tuple of %d inputs", g->input_count));
        return NULL;
    }
    batch_input *inputs = memory_new((size_t)g->input_count, sizeof *inputs);
    if (!inputs)
        raise_status(RUSH_NO_MEMORY);
    for (int i = 0; inputs && i < g->input_count; i++) {
        PyObject *item = PyTuple_GetItem(tuple, i);
        unsigned long axes = item == Py_None ? 0 : PyLong_AsUnsignedLong(item);
        if (PyErr_Occurred()) {
            memory_free(inputs);
            return NULL;
        }
        inputs[i] = (batch_input){item != Py_None, axes > UINT32_MAX ? UINT32_MAX : (uint32_t)axes};
    }
    return inputs;
}

static PyObject *describe_outputs(const batch_result *made, int count) {
    PyObject *tuple = PyTuple_New(count);
    for (int i = 0; tuple && i < count; i++) {
        PyObject *item = PyLong_FromUnsignedLong(made->ragged[i]);
        if (!item || PyTuple_SetItem(tuple, i, item) < 0)
            Py_CLEAR(tuple);
    }
    return tuple;
}

static PyObject *describe_notes(const batch_result *made) {
    PyObject *list = PyList_New(made->note_count);
    for (int i = 0; list && i < made->note_count; i++) {
        const batch_note *note = &made->notes[i];
        PyObject *item = Py_BuildValue("szs", op_table[note->op].name, note->origin, note->why);
        if (!item || PyList_SetItem(list, i, item) < 0)
            Py_CLEAR(list);
    }
    return list;
}

PyObject *graph_object_batch(graph_object *self, PyObject *tuple) {
    batch_input *inputs = inputs_from_tuple(self->graph, tuple);
    if (!inputs)
        return NULL;
    batch_result made;
    status code = graph_batch(self->graph, inputs, &made);
    memory_free(inputs);
    if (code != RUSH_OK)
        return raise_status(code);
    PyObject *wrapped = graph_wrap(made.graph, NULL);
    PyObject *outputs = wrapped ? describe_outputs(&made, self->graph->output_count) : NULL;
    PyObject *notes = outputs ? describe_notes(&made) : NULL;
    PyObject *result = notes ? PyTuple_Pack(3, wrapped, outputs, notes) : NULL;
    Py_XDECREF(wrapped);
    Py_XDECREF(outputs);
    Py_XDECREF(notes);
    return result;
}
