/* The batched graph's inputs: packed values and offsets, checked, and the symbols that they give.
 */
#include "passes/batch/movement.h"
#include "passes/batch/private.h"

#include <stdarg.h>
#include <stdio.h>

/* A ragged axis of an input. */
typedef struct ragged_axis {
    int input, axis;
    dim size; /* as it is written */
    value sizes;
} ragged_axis;

typedef struct boundary {
    batcher *b;
    const graph *from;
    const batch_input *inputs;
    ragged_axis *axes;
    int axis_count;
} boundary;

enum { PHRASE_MAX = 256 };

static void check(batcher *b, value holds, batch_check_kind kind, const char *format, ...)
    PRINTF_LIKE(4, 5);

static void check(batcher *b, value holds, batch_check_kind kind, const char *format, ...) {
    char what[PHRASE_MAX];
    va_list arguments;
    va_start(arguments, format);
    (void)vsnprintf(what, sizeof what, format, arguments);
    va_end(arguments);
    batch_add_check(b, holds, kind, what);
}

/* For messages: its name, or else its number. */
static const char *input_label(const boundary *at, int input, char label[PHRASE_MAX]) {
    const char *name = at->from->inputs[input]->name;
    if (name)
        (void)snprintf(label, PHRASE_MAX, "'%s'", name);
    else
        (void)snprintf(label, PHRASE_MAX, "%d", input);
    return label;
}

static bool check_description(graph *to, const graph *from, const batch_input *inputs) {
    bool any = false;
    for (int i = 0; i < from->input_count; i++) {
        any = any || inputs[i].is_batched;
        if (inputs[i].ragged != 0 && !inputs[i].is_batched)
            graph_fail(to, RUSH_INVALID, "batch: input %d is shared, so no axis may be ragged", i);
        if ((inputs[i].ragged & ~all_axes(from->inputs[i]->type)) != 0)
            graph_fail(to, RUSH_INVALID, "batch: input %d has a ragged axis beyond its rank of %d",
                       i, from->inputs[i]->type.rank);
    }
    if (!any)
        graph_fail(to, RUSH_INVALID, "batch: no input is batched");
    return !graph_failed(to);
}

/* A symbol is ragged if only ragged axes give it. One that another axis has too is shared, and the
 * examples must then all agree with it. */
static void find_ragged_symbols(const boundary *at) {
    batch_pass *p = at->b->pass;
    sizes *s = at->b->to->sizes;
    bool *on_ragged = batch_alloc(at->b, 2 * (size_t)p->symbol_count, sizeof(bool));
    if (!on_ragged)
        return;
    bool *on_static = on_ragged + p->symbol_count;
    for (int i = 0; i < at->from->input_count; i++) {
        type t = at->from->inputs[i]->type;
        for (int axis = 0; axis < t.rank; axis++)
            size_mark_symbols(s, t.shape[axis],
                              has_axis(at->inputs[i].ragged, axis) ? on_ragged : on_static);
    }
    for (int i = 0; i < p->symbol_count; i++)
        p->shared[i] = on_static[i] || !on_ragged[i];
    for (int i = 0; i < p->symbol_count; i++)
        if (on_static[i] && !sizes_untie_symbol(s, i, p->shared))
            graph_fail(at->b->to, RUSH_UNSUPPORTED,
                       "batch: the shared size %s is required to equal a ragged one",
                       sizes_symbol_label(s, i));
}

static value add_offsets(const boundary *at, int input, int axis) {
    graph *g = at->b->to;
    const char *name = at->from->inputs[input]->name;
    uint32_t ragged = at->inputs[input].ragged;
    text label = {0};
    if (name)
        text_append(&label, "%s.offsets", name);
    if (name && (ragged & (ragged - 1)) != 0)
        text_append(&label, ".%d", axis);
    if (text_status(&label) != RUSH_OK)
        graph_fail(g, RUSH_NO_MEMORY, "%s", status_message());
    const dim length = size_add(g, at->b->count, 1);
    value offsets = graph_input(g, (type){RUSH_I64, 1, &length}, label.chars);
    text_free(&label);
    return offsets;
}

static dim new_symbol(graph *g, const char *name) {
    return size_symbol(g->sizes, (symbol){.name = name, .max = INT64_MAX, .hint = NO_HINT});
}

/* Adds the values and offsets of one batched input, and gives the values. */
static value add_batched(boundary *at, int input) {
    batcher *b = at->b;
    value old = at->from->inputs[input];
    axis_list ragged = axes_of(at->inputs[input].ragged);
    dim size = axes_size(b->to, old->type, ragged);
    dim total = 0;
    if (!batch_find_total(b, size, &total)) {
        total = new_symbol(b->to, "rows");
        batch_set_total(b, size, total);
    }
    data_shape shape =
        shape_of_rows(total, old->type, axes_of(all_axes(old->type) & ~axes_set(ragged)));
    value data = graph_input(b->to, (type){old->type.dtype, shape.rank, shape.sizes}, old->name);
    for (int i = 0; i < ragged.count; i++) {
        int axis = ragged.axes[i];
        at->axes[at->axis_count++] =
            (ragged_axis){input, axis, old->type.shape[axis], add_offsets(at, input, axis)};
    }
    return data;
}

/* Checks one input's offsets, and replaces them in its `axes` by the sizes that they give. */
static void read_offsets(const boundary *at, ragged_axis *axes, int count, value data) {
    batcher *b = at->b;
    graph *g = b->to;
    char label[PHRASE_MAX];
    input_label(at, axes->input, label);
    value valid = graph_integer(g, RUSH_BOOL, 1);
    /* A product of sizes could wrap round as an integer. */
    value rows = graph_integer(g, count > 1 ? RUSH_F64 : RUSH_I64, 1);
    for (int i = 0; i < count; i++) {
        value offsets = axes[i].sizes;
        value starts = emit_slice(g, offsets, 0, 0, b->count, 1);
        value ends = emit_slice(g, offsets, 0, 1, b->count, 1);
        value rises = emit_along(g, OP_AMIN, emit_binary(g, OP_LE, starts, ends), 0);
        rises = emit_binary(g, OP_AND, rises, emit_is_zero(g, emit_slice(g, offsets, 0, 0, 1, 1)));
        valid = emit_binary(g, OP_AND, valid, rises);
        axes[i].sizes = emit_sub(g, ends, starts);
        rows = emit_mul(g, rows, emit_cast(g, axes[i].sizes, rows->type.dtype));

        row_space *space = batch_space(b, axes[i].size);
        if (!space->offsets && batch_is_ragged(b, axes[i].size)) {
            space->offsets = offsets;
            space->starts = starts;
            space->sizes = axes[i].sizes;
        }
    }
    value given = emit_size(g, rows->type.dtype, size_along(g, data, 0));
    value fits = emit_binary(g, OP_EQ, emit_along(g, OP_SUM, rows, 0), given);
    check(b, emit_binary(g, OP_AND, valid, fits), BATCH_CHECK_OFFSETS,
          "the offsets of input %s start at 0, never fall, and account for all its rows", label);
}

/* The values of the one symbol in `size` that has none, which size_unknown has found. */
static value solve(batcher *b, dim size, value result, int unknown) {
    static const opcode inverses[] = {[SIZE_ADD] = OP_SUB, [SIZE_MUL] = OP_FLOOR_DIV};
    graph *g = b->to;
    for (size_parts parts; size_split(g->sizes, size, &parts);) {
        bool in_first = size_reads_symbol(g->sizes, parts.a, unknown);
        value other = batch_evaluate(b, in_first ? parts.b : parts.a);
        if (parts.op == SIZE_SUB)
            result = emit_binary(g, in_first ? OP_ADD : OP_SUB, other, result);
        else
            result = emit_binary(g, inverses[parts.op], result, other);
        size = in_first ? parts.a : parts.b;
    }
    return result;
}

/* Gives values to ragged symbols: first to those that stand alone, as a run does. */
static void solve_symbols(const boundary *at, int64_t *given) {
    batcher *b = at->b;
    const sizes *s = b->to->sizes;
    for (int i = 0; i < b->pass->symbol_count; i++)
        given[i] = b->pass->shared[i] ? 0 : UNBOUND;
    for (bool alone = true, progress = true; progress; alone = false) {
        progress = alone;
        for (const ragged_axis *a = at->axes; a < at->axes + at->axis_count; a++) {
            int index = size_unknown(s, a->size, given);
            if (index < 0 || (alone && size_symbol_index(s, a->size) < 0))
                continue;
            batch_set_symbol(b, index, solve(b, a->size, a->sizes, index));
            given[index] = 0;
            progress = true;
        }
    }
    for (int i = 0; i < b->pass->symbol_count; i++)
        if (given[i] == UNBOUND)
            graph_fail(b->to, RUSH_INVALID, "batch: no ragged axis is linear in the symbol %s",
                       sizes_symbol_label(s, i));
}

static void check_agreement(const boundary *at, const ragged_axis *a) {
    graph *g = at->b->to;
    value expected = batch_evaluate(at->b, a->size);
    if (expected == a->sizes)
        return;
    char label[PHRASE_MAX];
    text size = {0};
    size_print(g->sizes, a->size, &size);
    if (text_status(&size) != RUSH_OK)
        graph_fail(g, RUSH_NO_MEMORY, "%s", status_message());
    check(at->b, emit_binary(g, OP_EQ, a->sizes, expected), BATCH_CHECK_AGREEMENT,
          "axis %d of input %s has the size %s in every example", a->axis,
          input_label(at, a->input, label), text_chars(&size));
    text_free(&size);
}

static void check_inputs(const boundary *at, const batched *values, int64_t *given) {
    for (int first = 0; first < at->axis_count;) {
        int input = at->axes[first].input;
        int count = __builtin_popcount(at->inputs[input].ragged);
        read_offsets(at, &at->axes[first], count, values[input].data);
        first += count;
    }
    solve_symbols(at, given);
    for (int i = 0; i < at->axis_count; i++)
        check_agreement(at, &at->axes[i]);
    batch_check_given_symbols(at->b);
}

batcher *batch_begin(batch_pass *pass, graph *to, const graph *from, const batch_input *inputs,
                     batched *values) {
    if (!check_description(to, from, inputs))
        return NULL;
    batcher *b = batcher_create(pass, to, new_symbol(to, "examples"));
    if (!b)
        return NULL;
    size_t axis_count = 0;
    for (int i = 0; i < from->input_count; i++)
        axis_count += (size_t)__builtin_popcount(inputs[i].ragged);
    boundary at = {b, from, inputs, batch_alloc(b, axis_count, sizeof(ragged_axis)), 0};
    int64_t *given = batch_alloc(b, (size_t)pass->symbol_count, sizeof *given);
    find_ragged_symbols(&at);
    if (!at.axes || !given || graph_failed(to))
        return NULL;

    for (int i = 0; i < from->input_count; i++)
        values[i] = inputs[i].is_batched
                        ? batch_of(from->inputs[i]->type, add_batched(&at, i))
                        : batch_shared(graph_copy_node(to, from->inputs[i], NULL, NULL));
    check_inputs(&at, values, given);
    /* The guards may have made an axis that was given as ragged a static one. */
    for (int i = 0; i < from->input_count; i++)
        if (inputs[i].is_batched)
            values[i] = unlay(b, values[i].type, values[i].data, axes_of(inputs[i].ragged));
    return graph_failed(to) ? NULL : b;
}
