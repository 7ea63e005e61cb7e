/* Guards: a list of checks that decides whether a recording holds for a call.
 *
 * Register 0 holds the positional arguments and register 1 the keywords. A load reads one register
 * and fills the next free one; a test reads one. The first check that fails or raises ends the
 * list. guards.py writes these lists and documents each check. */
#include "extension.h"

#include <math.h>

typedef struct check check;

/* The state of one pass over the checks. */
typedef struct checking {
    match_object *match;
    PyObject **seen; /* an open-addressed set of the objects that must be distinct */
    size_t seen_mask;
} checking;

/* A load returns a new reference, or NULL to fail. */
typedef PyObject *load_fn(check *c, PyObject *subject);
typedef bool test_fn(check *c, PyObject *subject, checking *state);

struct check {
    load_fn *load;
    test_fn *test;
    int subject;
    Py_ssize_t number;
    PyObject *object;    /* borrowed from the guards' description */
    Py_ssize_t position; /* where in a dict the latest call found what it wanted */
    int64_t *dims;       /* of a shape check: the sizes, then the strides */
    int dim_count;
};

typedef struct {
    PyObject_HEAD
    PyObject *description;
    PyObject *program; /* or None */
    check *checks;
    int check_count, register_count, tensor_count;
    size_t seen_capacity;
} guards_object;

static PyObject *load_constant(check *c, PyObject *Py_UNUSED(subject)) {
    return Py_NewRef(c->object);
}

/* An entry seldom moves, so its old position is tried before the key is hashed. */
static PyObject *load_item(check *c, PyObject *subject) {
    PyObject *key, *item;
    Py_ssize_t next = c->position;
    if (next >= 0 && PyDict_Next(subject, &next, &key, &item) && key == c->object)
        return Py_NewRef(item);
    PyObject *found = PyDict_GetItemWithError(subject, c->object);
    if (found && c->position >= 0) {
        /* A long dict, or one whose key is only equal, is not searched for again. */
        c->position = -1;
        Py_ssize_t at = next = 0;
        while (at < 256 && PyDict_Next(subject, &next, &key, &item) && c->position < 0) {
            c->position = key == c->object ? at : -1;
            at = next;
        }
    }
    return Py_XNewRef(found);
}

static PyObject *load_index(check *c, PyObject *subject) {
    return Py_XNewRef(PyTuple_Check(subject) ? PyTuple_GetItem(subject, c->number)
                                             : PyList_GetItem(subject, c->number));
}

static PyObject *load_namespace(check *Py_UNUSED(c), PyObject *subject) {
    return PyObject_GenericGetDict(subject, NULL);
}

static PyObject *load_attribute(check *c, PyObject *subject) {
    return PyObject_GenericGetAttr(subject, c->object);
}

static PyObject *load_call(check *c, PyObject *subject) {
    return PyObject_CallFunctionObjArgs(c->object, subject, NULL);
}

static PyObject *load_probe(check *c, PyObject *Py_UNUSED(subject)) {
    return PyObject_CallNoArgs(c->object);
}

static bool equal(PyObject *a, PyObject *b) {
    if (a == b)
        return true;
    if (Py_TYPE(a) != Py_TYPE(b))
        return false;
    if (PyFloat_Check(a)) {
        double x = PyFloat_AsDouble(a), y = PyFloat_AsDouble(b);
        return x == y ? !signbit(x) == !signbit(y) : isnan(x) && isnan(y);
    }
    return PyObject_RichCompareBool(a, b, Py_EQ) == 1;
}

static bool test_is(check *c, PyObject *subject, checking *Py_UNUSED(state)) {
    return subject == c->object;
}

static bool test_equal(check *c, PyObject *subject, checking *Py_UNUSED(state)) {
    return equal(subject, c->object);
}

static bool test_type(check *c, PyObject *subject, checking *Py_UNUSED(state)) {
    return (PyObject *)Py_TYPE(subject) == c->object;
}

static bool test_length(check *c, PyObject *subject, checking *Py_UNUSED(state)) {
    if ((PyObject *)Py_TYPE(subject) != c->object)
        return false;
    if (PyDict_Check(subject))
        return PyDict_Size(subject) == c->number;
    return (PyTuple_Check(subject) ? PyTuple_Size(subject) : PyList_Size(subject)) == c->number;
}

static bool test_keys(check *c, PyObject *subject, checking *Py_UNUSED(state)) {
    PyObject *key;
    Py_ssize_t next = 0;
    for (Py_ssize_t i = 0; PyDict_Next(subject, &next, &key, NULL); i++) {
        PyObject *wanted = PyTuple_GetItem(c->object, i);
        if (!wanted || !equal(key, wanted))
            return false;
    }
    return true;
}

/* The object is [names, allowed, last key]. A dict grows only at its end, so one whose size and
 * last entry are as they were when it last passed has gained no key. */
static bool test_lacks(check *c, PyObject *subject, checking *Py_UNUSED(state)) {
    PyObject *key, *last = Py_None;
    Py_ssize_t next = c->position, at = 0;
    if (PyDict_Size(subject) == c->number && PyDict_Next(subject, &next, &key, NULL) &&
        key == PyList_GetItem(c->object, 2) && !PyDict_Next(subject, &next, &key, NULL))
        return true;

    PyObject *names = PyList_GetItem(c->object, 0), *allowed = PyList_GetItem(c->object, 1);
    for (Py_ssize_t before = next = 0; PyDict_Next(subject, &next, &key, NULL); before = next) {
        if ((names == Py_None || PySet_Contains(names, key)) && PySet_Contains(allowed, key) != 1)
            return false;
        last = key;
        at = before;
    }
    c->number = PyDict_Size(subject);
    c->position = at;
    return PyList_SetItem(c->object, 2, Py_NewRef(last)) == 0;
}

static bool test_same(check *c, PyObject *subject, checking *state) {
    return subject == state->match->registers[c->number];
}

static bool test_distinct(check *Py_UNUSED(c), PyObject *subject, checking *state) {
    size_t slot = (size_t)(((uint64_t)(uintptr_t)subject * 0x9e3779b97f4a7c15U) >> 32);
    for (;; slot++) {
        PyObject **entry = &state->seen[slot & state->seen_mask];
        if (*entry == subject)
            return false;
        if (!*entry) {
            *entry = subject;
            return true;
        }
    }
}

static bool test_tensor(check *c, PyObject *subject, checking *state) {
    tensor *t = &state->match->tensors[c->number];
    return tensor_borrow(subject, t) && t->layout.dtype == PyLong_AsLong(c->object);
}

/* Compares a size with its dim, or gives a symbol its value if this is where it first appears. */
static bool size_matches(const match_object *match, dim d, int64_t actual) {
    if (dim_is_number(d))
        return d == actual;
    int index = size_symbol_index(match->sizes, d);
    if (index >= 0 && match->symbols[index] == UNBOUND) {
        match->symbols[index] = actual;
        return actual >= sizes_symbol(match->sizes, index)->min;
    }
    int64_t expected;
    return size_evaluate(match->sizes, d, match->symbols, &expected) && expected == actual;
}

static bool test_shape(check *c, PyObject *Py_UNUSED(subject), checking *state) {
    const layout *l = &state->match->tensors[c->number].layout;
    if (2 * l->rank != c->dim_count)
        return false;
    bool empty = false;
    for (int axis = 0; axis < l->rank; axis++) {
        if (!size_matches(state->match, c->dims[axis], l->shape[axis]))
            return false;
        empty |= l->shape[axis] == 0;
    }
    for (int axis = 0; axis < l->rank; axis++) {
        bool matches = size_matches(state->match, c->dims[l->rank + axis], l->strides[axis]);
        if (!matches && l->shape[axis] > 1 && !empty)
            return false;
    }
    return true;
}

/* A condition on run-time symbols cannot be evaluated yet, and is left to the program. */
static bool test_holds(check *c, PyObject *Py_UNUSED(subject), checking *state) {
    int64_t holds;
    const match_object *match = state->match;
    if (size_evaluate(match->sizes, c->number, match->symbols, &holds))
        return holds;
    return !size_is_bound(match->sizes, c->number, match->symbols);
}

static const struct {
    const char *name;
    load_fn *load;
    test_fn *test;
} kinds[] = {
    {"item", load_item, NULL},           {"equal", NULL, test_equal},
    {"length", NULL, test_length},       {"is", NULL, test_is},
    {"type", NULL, test_type},           {"distinct", NULL, test_distinct},
    {"namespace", load_namespace, NULL}, {"lacks", NULL, test_lacks},
    {"keys", NULL, test_keys},           {"tensor", NULL, test_tensor},
    {"shape", NULL, test_shape},         {"index", load_index, NULL},
    {"attribute", load_attribute, NULL}, {"same", NULL, test_same},
    {"constant", load_constant, NULL},   {"call", load_call, NULL},
    {"probe", load_probe, NULL},         {"holds", NULL, test_holds},
};

/* Reads (kind, subject, number, object). */
static bool check_from_tuple(PyObject *tuple, check *c) {
    const char *name;
    if (!PyArg_ParseTuple(tuple, "sinO", &name, &c->subject, &c->number, &c->object))
        return false;
    for (size_t i = 0; i < sizeof kinds / sizeof *kinds; i++) {
        if (strcmp(name, kinds[i].name) != 0)
            continue;
        c->load = kinds[i].load;
        c->test = kinds[i].test;
        return c->test != test_shape || (c->dims = ints_from_tuple(c->object, &c->dim_count));
    }
    return raise_status(fail(RUSH_INVALID, "there is no check '%s'", name));
}

static bool read_checks(guards_object *self) {
    int count = (int)PyTuple_Size(self->description);
    self->checks = memory_new((size_t)count, sizeof(check));
    if (!self->checks)
        return raise_status(RUSH_NO_MEMORY);
    self->check_count = count;
    self->register_count = 2;
    size_t distinct = 0;
    for (int i = 0; i < count; i++) {
        check *c = &self->checks[i];
        if (!check_from_tuple(PyTuple_GetItem(self->description, i), c))
            return false;
        self->register_count += c->load != NULL;
        self->tensor_count += c->test == test_tensor;
        distinct += c->test == test_distinct;
    }
    for (self->seen_capacity = 1; self->seen_capacity < 2 * distinct;)
        self->seen_capacity *= 2;
    return true;
}

static PyObject *guards_new(PyTypeObject *class, PyObject *args, PyObject *Py_UNUSED(kwargs)) {
    PyObject *description, *compiled = Py_None;
    if (!PyArg_ParseTuple(args, "O!|O!", &PyTuple_Type, &description, program_type, &compiled))
        return NULL;
    guards_object *self = (guards_object *)PyType_GenericAlloc(class, 0);
    if (!self)
        return NULL;
    self->description = Py_NewRef(description);
    self->program = Py_NewRef(compiled);
    if (!read_checks(self))
        Py_CLEAR(self);
    return (PyObject *)self;
}

static int guards_traverse(guards_object *self, visitproc visit, void *arg) {
    Py_VISIT(Py_TYPE((PyObject *)self));
    Py_VISIT(self->description);
    return 0;
}

static void guards_dealloc(guards_object *self) {
    PyObject_GC_UnTrack(self);
    for (int i = 0; i < self->check_count; i++)
        memory_free(self->checks[i].dims);
    memory_free(self->checks);
    Py_XDECREF(self->description);
    Py_XDECREF(self->program);
    object_free((PyObject *)self);
}

/* The index of the first check that fails, or their count. */
static int first_failure(guards_object *self, checking *state) {
    PyObject **registers = state->match->registers;
    PyObject **next = registers + 2;
    for (int i = 0; i < self->check_count; i++) {
        check *c = &self->checks[i];
        PyObject *subject = registers[c->subject];
        if (c->load ? !(*next++ = c->load(c, subject)) : !c->test(c, subject, state))
            return i;
    }
    return self->check_count;
}

PyObject *guards_match(PyObject *object, PyObject *args, PyObject *kwargs) {
    guards_object *self = (guards_object *)object;
    const sizes *s = self->program == Py_None ? NULL : program_object_sizes(self->program);
    checking state = {
        .match = match_create((PyObject *)self, s, self->register_count, self->tensor_count),
        .seen_mask = self->seen_capacity - 1,
    };
    if (!state.match)
        return NULL;
    state.seen = PyMem_Calloc(self->seen_capacity, sizeof(PyObject *));
    if (!state.seen) {
        Py_DECREF(state.match);
        return PyErr_NoMemory();
    }
    state.match->registers[0] = Py_NewRef(args);
    state.match->registers[1] = Py_NewRef(kwargs);
    int failed = first_failure(self, &state);
    PyMem_Free(state.seen);
    if (failed == self->check_count)
        return (PyObject *)state.match;

    if (PyErr_Occurred() && PyErr_ExceptionMatches(PyExc_Exception))
        PyErr_Clear();
    Py_DECREF(state.match);
    return PyErr_Occurred() ? NULL : PyLong_FromLong(failed);
}

static PyObject *guards_match_method(PyObject *self, PyObject *args) {
    PyObject *positional, *keywords;
    if (!PyArg_UnpackTuple(args, "match", 2, 2, &positional, &keywords))
        return NULL;
    return guards_match(self, positional, keywords);
}

static PyMethodDef methods[] = {
    {"match", guards_match_method, METH_VARARGS, NULL},
    {0},
};

static PyType_Slot slots[] = {
    {Py_tp_new, guards_new},
    {Py_tp_dealloc, guards_dealloc},
    {Py_tp_traverse, guards_traverse},
    {Py_tp_methods, methods},
    {0},
};

PyType_Spec guards_spec = {"rushlight._native.Guards", sizeof(guards_object), 0,
                           Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC, slots};
