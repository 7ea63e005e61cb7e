/* Match: what the guards found in one call, for its program to run on and its outputs to cite. */
#include "extension.h"

match_object *match_create(PyObject *guards, const sizes *s, int register_count, int tensor_count) {
    match_object *self = (match_object *)PyType_GenericAlloc(match_type, 0);
    if (!self)
        return NULL;
    int symbol_count = s ? sizes_symbol_count(s) : 0;
    size_t tensor_bytes = (size_t)tensor_count * sizeof(tensor);
    size_t symbol_bytes = (size_t)symbol_count * sizeof(int64_t);
    size_t register_bytes = (size_t)register_count * sizeof(PyObject *);
    char *block = PyMem_Malloc(tensor_bytes + symbol_bytes + register_bytes);
    if (!block) {
        Py_DECREF(self);
        return (match_object *)PyErr_NoMemory();
    }
    self->guards = Py_XNewRef(guards);
    self->sizes = s;
    self->tensors = (tensor *)block;
    self->symbols = (int64_t *)(block + tensor_bytes);
    self->registers = memset(block + tensor_bytes + symbol_bytes, 0, register_bytes);
    self->register_count = register_count;
    self->tensor_count = tensor_count;
    self->symbol_count = symbol_count;
    for (int i = 0; i < symbol_count; i++)
        self->symbols[i] = UNBOUND;
    return self;
}

static void match_dealloc(match_object *self) {
    for (int i = 0; i < self->register_count; i++)
        Py_XDECREF(self->registers[i]);
    PyMem_Free(self->tensors);
    Py_XDECREF(self->guards);
    object_free((PyObject *)self);
}

static PyObject *match_item(match_object *self, Py_ssize_t index) {
    if (index >= 0 && index < self->register_count && self->registers[index])
        return Py_NewRef(self->registers[index]);
    PyErr_SetString(PyExc_IndexError, "no such register");
    return NULL;
}

static PyObject *match_size(match_object *self, PyObject *args) {
    long long d;
    int64_t result;
    if (!PyArg_ParseTuple(args, "L", &d))
        return NULL;
    if (!self->sizes || !size_evaluate(self->sizes, d, self->symbols, &result))
        return raise_status(fail(RUSH_INVALID, "the size has no value in this call"));
    return PyLong_FromLongLong(result);
}

static bool share_memory(const tensor *a, const tensor *b) {
    uintptr_t a_start = (uintptr_t)a->data, a_end = a_start + tensor_extent(a);
    uintptr_t b_start = (uintptr_t)b->data, b_end = b_start + tensor_extent(b);
    return a_start < a_end && b_start < b_end && a_start < b_end && b_start < a_end;
}

static PyObject *match_overlaps(match_object *self, PyObject *slots) {
    int count;
    int64_t *written = ints_from_tuple(slots, &count);
    if (!written)
        return NULL;
    bool overlaps = false;
    for (int i = 0; i < count; i++)
        for (int other = 0; other < self->tensor_count; other++)
            overlaps |= other != written[i] &&
                        share_memory(&self->tensors[written[i]], &self->tensors[other]);
    memory_free(written);
    return PyBool_FromLong(overlaps);
}

static PyMethodDef methods[] = {
    {"size", (PyCFunction)match_size, METH_VARARGS, NULL},
    {"overlaps", (PyCFunction)match_overlaps, METH_O, NULL},
    {0},
};

static PyType_Slot slots[] = {
    {Py_tp_dealloc, match_dealloc},
    {Py_sq_item, match_item},
    {Py_tp_methods, methods},
    {0},
};

PyType_Spec match_spec = {"rushlight._native.Match", sizeof(match_object), 0,
                          Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION, slots};
