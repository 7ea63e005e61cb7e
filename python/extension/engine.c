/* Engines: describing their sizes, making their weights constants, and saving and loading them. */
#include "extension.h"

PyObject *engine_describe_size(PyObject *Py_UNUSED(module), PyObject *args) {
    graph_object *owner;
    long long d;
    if (!PyArg_ParseTuple(args, "O!L", graph_type, &owner, &d))
        return NULL;
    sizes *table = owner->graph->sizes;
    if (!size_is_valid(table, d))
        return raise_status(fail(RUSH_INVALID, "the graph has no such size"));
    int64_t least, most;
    text spelling = {0};
    size_bounds(table, d, &least, &most);
    size_print(table, d, &spelling);
    PyObject *result = NULL;
    if (spelling.failed)
        raise_status(RUSH_NO_MEMORY);
    else
        result = Py_BuildValue("sLN", text_chars(&spelling), (long long)(least > 0 ? least : 0),
                               most == INT64_MAX ? Py_NewRef(Py_None) : PyLong_FromLongLong(most));
    text_free(&spelling);
    return result;
}
