/* Program: a compiled graph, run on PyTorch's tensors without the GIL. */
#include "extension.h"

#include "cpu/cpu.h"

typedef struct {
    PyObject_HEAD
    program *program;
    long long runs;
} program_object;

PyObject *program_wrap(program *p) {
    program_object *self = (program_object *)PyType_GenericAlloc(program_type, 0);
    if (self)
        self->program = p;
    else
        program_destroy(p);
    return (PyObject *)self;
}

static void program_object_dealloc(program_object *self) {
    program_destroy(self->program);
    object_free((PyObject *)self);
}

/* The Python side of one run. Callbacks take the GIL back for as long as they need it. */
typedef struct caller {
    PyThreadState *thread;
    PyObject *outputs;
    PyObject *host;
    PyObject *host_results; /* the latest, whose memory the runtime may still be reading */
} caller;

static status allocate_output(void *context, int output, const layout *l, void **data) {
    caller *who = context;
    tensor t = {0};
    PyEval_RestoreThread(who->thread);
    PyObject *object = tensor_create(l, &t);
    bool stored = object && PyList_SetItem(who->outputs, output, object) == 0;
    who->thread = PyEval_SaveThread();
    *data = t.data;
    return stored ? RUSH_OK : RUSH_HOST_FAILED;
}

/* Copies, since an operator may keep or change what it is given. */
static PyObject *copy_operands(const tensor *operands, int count) {
    PyObject *copies = PyList_New(count);
    for (int i = 0; copies && i < count; i++) {
        tensor copy;
        PyObject *object = tensor_create(&operands[i].layout, &copy);
        if (object && PyList_SetItem(copies, i, object) == 0)
            tensor_copy(&copy, &operands[i]);
        else
            Py_CLEAR(copies);
    }
    return copies;
}

static bool borrow_list(PyObject *list, tensor *tensors, int count) {
    if (!PyList_Check(list) || PyList_Size(list) != count)
        return raise_status(fail(RUSH_INVALID, "expected a list of %d tensors", count));
    for (int i = 0; i < count; i++)
        if (!tensor_borrow(PyList_GetItem(list, i), &tensors[i]))
            return false;
    return true;
}

static status call_host(void *context, value n, const tensor *operands, tensor *results) {
    caller *who = context;
    PyEval_RestoreThread(who->thread);
    Py_CLEAR(who->host_results);
    who->host_results = PyObject_CallFunction(who->host, "LN", (long long)n->is.attrs[0],
                                              copy_operands(operands, n->is.operand_count));
    status code = RUSH_HOST_FAILED;
    if (who->host_results == Py_None)
        code = RUSH_GUARD_FAILED;
    else if (who->host_results && borrow_list(who->host_results, results, n->result_count))
        code = RUSH_OK;
    who->thread = PyEval_SaveThread();
    return code;
}

/* The list of outputs, or the id of the guard that failed. */
static PyObject *run(program *p, call *c, PyObject *host) {
    caller who = {.outputs = PyList_New(program_graph(p)->output_count), .host = host};
    if (!who.outputs)
        return NULL;
    c->threads = cpu_usable_threads(c->threads);
    c->context = &who;
    c->allocate = allocate_output;
    c->host = call_host;
    c->failed_guard = -1;
    who.thread = PyEval_SaveThread();
    status code = program_run(p, c);
    PyEval_RestoreThread(who.thread);
    Py_XDECREF(who.host_results);
    if (code == RUSH_OK)
        return who.outputs;
    Py_DECREF(who.outputs);
    return code == RUSH_GUARD_FAILED ? PyLong_FromLongLong(c->failed_guard) : raise_status(code);
}

static bool append_profile(PyObject *list, const profile *timed) {
    for (size_t i = 0; i < timed->count; i++) {
        const profile_row *row = &timed->rows[i];
        PyObject *item = Py_BuildValue("szLdd", row->label, row->node ? row->node->origin : NULL,
                                       (long long)row->calls, row->seconds, row->flops);
        bool appended = item && PyList_Append(list, item) == 0;
        Py_XDECREF(item);
        if (!appended)
            return false;
    }
    return true;
}

PyObject *program_object_call(PyObject *self, match_object *match, int threads, PyObject *host,
                              PyObject *profile_rows) {
    program_object *compiled = (program_object *)self;
    const graph *g = program_graph(compiled->program);
    if (match->tensor_count < g->input_count || match->symbol_count < sizes_symbol_count(g->sizes))
        return raise_status(fail(RUSH_INVALID, "the match is of another program's guards"));

    profile timed = {0};
    call c = {.inputs = match->tensors,
              .symbols = match->symbols,
              .threads = threads,
              .profile = profile_rows ? &timed : NULL};
    PyObject *result = run(compiled->program, &c, host);
    compiled->runs += result && PyList_Check(result);
    if (profile_rows) {
        if (result && !append_profile(profile_rows, &timed))
            Py_CLEAR(result);
        profile_free(&timed);
    }
    return result;
}

long long program_object_runs(PyObject *self) {
    return ((program_object *)self)->runs;
}

static PyObject *program_object_run(PyObject *self, PyObject *args) {
    match_object *match;
    int threads;
    PyObject *host, *rows;
    if (!PyArg_ParseTuple(args, "O!iOO", match_type, &match, &threads, &host, &rows))
        return NULL;
    return program_object_call(self, match, threads, host, rows == Py_None ? NULL : rows);
}

static PyObject *program_object_run_count(PyObject *self, PyObject *Py_UNUSED(args)) {
    return PyLong_FromLongLong(program_object_runs(self));
}

static PyObject *program_object_evaluate(program_object *self, PyObject *args) {
    PyObject *inputs;
    call c = {0};
    if (!PyArg_ParseTuple(args, "Oi", &inputs, &c.threads))
        return NULL;
    const graph *g = program_graph(self->program);
    match_object *match = match_create(NULL, g->sizes, 0, g->input_count);
    if (!match)
        return NULL;
    for (int i = 0; i < match->symbol_count; i++)
        match->symbols[i] = sizes_symbol(g->sizes, i)->hint;
    c.inputs = match->tensors;
    c.symbols = match->symbols;
    PyObject *result = NULL;
    if (borrow_list(inputs, match->tensors, g->input_count))
        result = run(self->program, &c, Py_None);
    Py_DECREF(match);
    return result;
}

static PyObject *string_from_text(status code, text *t) {
    if (code == RUSH_OK && t->failed)
        code = RUSH_NO_MEMORY;
    PyObject *string = code == RUSH_OK
                           ? PyUnicode_DecodeUTF8(t->chars, (Py_ssize_t)t->length, "replace")
                           : raise_status(code);
    memory_free(t->chars);
    return string;
}

static PyObject *program_object_size_to_text(program_object *self, PyObject *args) {
    long long d;
    text out = {0};
    if (!PyArg_ParseTuple(args, "L", &d))
        return NULL;
    size_print(program_graph(self->program)->sizes, d, &out);
    return string_from_text(RUSH_OK, &out);
}

static PyObject *program_object_size_guards(program_object *self, PyObject *Py_UNUSED(args)) {
    const sizes *s = program_graph(self->program)->sizes;
    PyObject *list = PyList_New(sizes_guard_count(s));
    for (int i = 0; list && i < sizes_guard_count(s); i++) {
        PyObject *item = PyLong_FromLongLong(sizes_guard(s, i));
        if (!item || PyList_SetItem(list, i, item) < 0)
            Py_CLEAR(list);
    }
    return list;
}

static PyObject *program_object_plan_count(program_object *self, PyObject *Py_UNUSED(args)) {
    return PyLong_FromLong(program_plan_count(self->program));
}

const sizes *program_object_sizes(PyObject *self) {
    return program_graph(((program_object *)self)->program)->sizes;
}

static PyMethodDef methods[] = {
    {"run", (PyCFunction)program_object_run, METH_VARARGS, NULL},
    {"runs", program_object_run_count, METH_NOARGS, NULL},
    {"evaluate", (PyCFunction)program_object_evaluate, METH_VARARGS, NULL},
    {"size_to_text", (PyCFunction)program_object_size_to_text, METH_VARARGS, NULL},
    {"size_guards", (PyCFunction)program_object_size_guards, METH_NOARGS, NULL},
    {"plan_count", (PyCFunction)program_object_plan_count, METH_NOARGS, NULL},
    {0},
};

static PyType_Slot slots[] = {
    {Py_tp_dealloc, program_object_dealloc},
    {Py_tp_methods, methods},
    {0},
};

PyType_Spec program_spec = {"rushlight._native.Program", sizeof(program_object), 0,
                            Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION, slots};
