/* Seeded random graphs over ragged sizes give, when batched, what they give on each example. Every
 * value is a small multiple of a half, so ties and branches fall the same way in any order. */
#include "batch_oracle.h"

#include "passes/grad/emit.h"

#include <stdlib.h>

enum { GRAPHS = 150, STEPS = 8, VALUES_MAX = 64, INPUTS_MAX = 12, SYMBOL_LIMIT = 32 };
enum { RANK_LIMIT = 4, COUNT_MAX = 600, LARGEST_SIZE = 4 };

typedef struct generator {
    rng rng;
    graph *graph;
    dtype dtype;
    dim sizes[3]; /* two ragged symbols and a shared one */
    value values[VALUES_MAX];
    int count;
} generator;

static int pick(generator *g, int count) {
    return (int)rng_int(&g->rng, 0, count - 1);
}

static dim apply(generator *g, size_op op, dim a, dim b) {
    return size_apply(g->graph->sizes, op, a, b);
}

static dim any_size(generator *g) {
    int choice = pick(g, 8);
    return choice < 5 ? g->sizes[choice / 2] : choice - 4;
}

static value any_value(generator *g) {
    return g->values[pick(g, 2) ? g->count - 1 : pick(g, g->count)];
}

static value new_input(generator *g, dtype t, int rank, const dim *shape) {
    bool is_shared = pick(g, 2);
    bool is_given = g->graph->input_count < INPUTS_MAX;
    for (int axis = 0; axis < rank; axis++) {
        bool ragged = shape[axis] == g->sizes[0] || shape[axis] == g->sizes[1];
        is_shared = is_shared && !ragged;
        is_given = is_given && (ragged || shape[axis] == g->sizes[2] || dim_is_number(shape[axis]));
    }
    if (is_given)
        return graph_input(g->graph, (type){t, rank, shape}, is_shared ? "w" : "x");
    dim count = size_product(g->graph, shape, rank);
    value range = emit_iota(g->graph, count, any_size(g), 3);
    range = emit_binary(g->graph, OP_MOD, range, emit_number(g->graph, range, 5));
    return emit_reshape(g->graph, emit_cast(g->graph, range, t), rank, shape);
}

/* Of the shape of `x`, but for one axis. */
static value new_beside(generator *g, dtype t, value x, int axis, dim size) {
    dim shape[RANK_MAX];
    for (int i = 0; i < x->type.rank; i++)
        shape[i] = i == axis ? size : x->type.shape[i];
    return new_input(g, t, x->type.rank, shape);
}

/* An example fails if it has indices and the size is 0, and so must its batch. */
static value within(generator *g, value indices, dim size) {
    return emit_binary(g->graph, OP_MOD, indices, emit_size(g->graph, RUSH_I64, size));
}

static value clamp(generator *g, value x) {
    x = emit_binary(g->graph, OP_MAX, x, emit_number(g->graph, x, -8));
    return emit_binary(g->graph, OP_MIN, x, emit_number(g->graph, x, 8));
}

/* Each maker gives a value computed from `x`, which has at least one axis. */

static value make_broadcast(generator *g, value x, int axis) {
    (void)axis;
    int rank = pick(g, x->type.rank + 1);
    dim shape[RANK_MAX];
    for (int i = 0; i < rank; i++) {
        dim size = x->type.shape[x->type.rank - rank + i];
        shape[i] = size == 1 ? any_size(g) : pick(g, 3) ? size : 1;
    }
    value y = new_input(g, g->dtype, rank, shape);
    static const opcode ops[] = {OP_ADD, OP_SUB, OP_MUL, OP_MAX};
    return clamp(g, emit_binary(g->graph, ops[pick(g, COUNT_OF(ops))], x, y));
}

static value make_permute(generator *g, value x, int axis) {
    return emit_transpose(g->graph, x, axis, pick(g, x->type.rank));
}

/* Merges two axes, exchanges their sizes, or adds one. */
static value make_reshape(generator *g, value x, int axis) {
    int rank = x->type.rank;
    if (axis == rank - 1 || pick(g, 4) == 0)
        return emit_unsqueeze(g->graph, x, pick(g, rank + 1));
    dim shape[RANK_MAX];
    for (int i = 0; i < rank; i++)
        shape[i] = x->type.shape[i];
    if (pick(g, 2)) {
        int other = pick(g, rank);
        shape[axis] = shape[other];
        shape[other] = x->type.shape[axis];
        return emit_reshape(g->graph, x, rank, shape);
    }
    shape[axis] = size_mul(g->graph, shape[axis], shape[axis + 1]);
    for (int i = axis + 1; i < rank - 1; i++)
        shape[i] = shape[i + 1];
    return emit_reshape(g->graph, x, rank - 1, shape);
}

static value make_expand(generator *g, value x, int axis) {
    x = emit_unsqueeze(g->graph, x, axis);
    dim shape[RANK_MAX];
    for (int i = 0; i < x->type.rank; i++)
        shape[i] = i == axis ? any_size(g) : x->type.shape[i];
    return emit_expand(g->graph, x, x->type.rank, shape);
}

static value make_slice(generator *g, value x, int axis) {
    dim size = x->type.shape[axis];
    if (pick(g, 4) == 0)
        return emit_flip(g->graph, x, axis);
    int64_t stride = 1 + pick(g, 2);
    dim start = apply(g, SIZE_MIN, any_size(g), size);
    dim span = size_add(g->graph, size_sub(g->graph, size, start), stride - 1);
    dim length = apply(g, SIZE_DIV, span, stride);
    value part = emit_slice(g->graph, x, axis, start, length, stride);
    if (pick(g, 2))
        return part;
    return emit_update(g->graph, x, emit_neg(g->graph, part), axis, start, stride);
}

static value make_concat(generator *g, value x, int axis) {
    value other = new_beside(g, g->dtype, x, axis, any_size(g));
    const value parts[] = {x, other, x};
    return emit_concat(g->graph, parts + pick(g, 2), 2, axis);
}

static value make_pad(generator *g, value x, int axis) {
    dim amounts[RANK_MAX][2] = {{0}};
    amounts[axis][pick(g, 2)] = any_size(g);
    amounts[pick(g, x->type.rank)][pick(g, 2)] = pick(g, 2);
    const value operands[] = {x, new_input(g, g->dtype, 0, NULL)};
    return emit_node(g->graph, OP_PAD, operands, 2, (const dim *)amounts, 2 * x->type.rank);
}

static value make_take(generator *g, value x, int axis) {
    const dim shape[RANK_MAX] = {any_size(g), any_size(g)};
    value indices = new_input(g, RUSH_I64, pick(g, 3), shape);
    return emit_take(g->graph, x, within(g, indices, x->type.shape[axis]), axis);
}

static value make_gather_or_scatter(generator *g, value x, int axis) {
    dim size = any_size(g);
    value indices = within(g, new_beside(g, RUSH_I64, x, axis, size), x->type.shape[axis]);
    if (pick(g, 2))
        return emit_gather(g->graph, x, indices, axis);
    static const scatter_mode modes[] = {SCATTER_SET, SCATTER_ADD, SCATTER_MAX};
    value updates = new_beside(g, g->dtype, x, axis, size);
    return emit_scatter(g->graph, x, indices, updates, axis, modes[pick(g, COUNT_OF(modes))]);
}

static value make_reduce(generator *g, value x, int axis) {
    dim axes[RANK_MAX];
    int count = 0;
    for (int i = 0; i < x->type.rank; i++)
        if (i == axis || pick(g, 3) == 0)
            axes[count++] = i;
    return clamp(g, emit_reduce(g->graph, pick(g, 2) ? OP_SUM : OP_AMAX, x, axes, count));
}

static value make_scan(generator *g, value x, int axis) {
    if (pick(g, 2))
        return clamp(g, emit_along(g->graph, OP_CUMSUM, x, axis));
    x = emit_pad(g->graph, x, axis, 0, 1, 1);
    return emit_gather(g->graph, x, emit_along(g->graph, OP_ARGMIN, x, axis), axis);
}

static value make_top(generator *g, value x, int axis) {
    (void)axis;
    const dim attrs[] = {apply(g, SIZE_MIN, any_size(g), size_along(g->graph, x, -1)), pick(g, 2)};
    return emit_gather(g->graph, x, emit_node(g->graph, OP_ARGSORT, &x, 1, attrs, 2), -1);
}

static value make_masked(generator *g, value x, int axis) {
    (void)axis;
    graph *to = g->graph;
    value flat = emit_reshape(to, x, 1, (dim[]){size_product(to, x->type.shape, x->type.rank)});
    value mask = emit_binary(to, OP_LT, flat, emit_number(to, x, 0));
    value count = emit_along(to, OP_SUM, emit_cast(to, mask, RUSH_I64), 0);
    count = emit_binary(to, OP_MIN, count, emit_number(to, count, LARGEST_SIZE));
    count = emit_reshape(to, count, 0, NULL);
    const dim size =
        size_symbol(to->sizes, (symbol){.max = INT64_MAX, .hint = NO_HINT, .at_run_time = true});
    emit_node(to, OP_BIND, &count, 1, &size, 1);
    return emit_take(to, flat, emit_node(to, OP_NONZERO, &mask, 1, &size, 1), 0);
}

static bool is_small(const generator *g, value x) {
    int64_t symbols[SYMBOL_LIMIT];
    for (int i = 0; i < SYMBOL_LIMIT; i++)
        symbols[i] = LARGEST_SIZE;
    int64_t count = 0;
    dim size = size_product(g->graph, x->type.shape, x->type.rank);
    return x->type.rank >= 1 && x->type.rank <= RANK_LIMIT &&
           size_evaluate(g->graph->sizes, size, symbols, &count) && count <= COUNT_MAX;
}

static void generate(generator *g) {
    static value (*const makers[])(generator *, value, int) = {
        make_broadcast, make_broadcast, make_permute, make_reshape, make_reshape,
        make_expand,    make_slice,     make_concat,  make_pad,     make_take,
        make_reduce,    make_scan,      make_top,     make_masked,  make_gather_or_scatter};
    static const char *const names[] = {"n", "m", "k"};
    for (int i = 0; i < COUNT_OF(names); i++)
        g->sizes[i] = size_symbol(g->graph->sizes,
                                  (symbol){.name = names[i], .max = INT64_MAX, .hint = NO_HINT});
    graph_input(g->graph, (type){RUSH_BOOL, 3, g->sizes}, "x");
    const dim shape[RANK_MAX] = {any_size(g), any_size(g), any_size(g)};
    g->values[g->count++] = new_input(g, g->dtype, 1 + pick(g, 3), shape);
    for (int i = 0; i < STEPS; i++) {
        value x = any_value(g);
        value y = makers[pick(g, COUNT_OF(makers))](g, x, pick(g, x->type.rank));
        assert_ok(graph_take_error(g->graph));
        if (is_small(g, y))
            g->values[g->count++] = y;
    }
    graph_output(g->graph, g->values[g->count - 1]);
    graph_output(g->graph, any_value(g));
}

static void random_graphs_match_the_loop_over_examples(void **state) {
    (void)state;
    batch_report total = {0};
    for (uint64_t seed = 0; seed < GRAPHS; seed++) {
        bool gradients = seed % 2;
        generator g = {{seed}, graph_create(NULL), gradients ? RUSH_F64 : RUSH_F32, {0}, {0}, 0};
        assert_non_null(g.graph);
        generate(&g);
        text source = {0};
        assert_ok(graph_print(g.graph, false, &source));
        batch_report report = check_batched(g.graph, seed, gradients, text_chars(&source));
        assert_int_equal(report.notes, 0);
        total.examples += report.examples;
        total.refusals += report.refusals;
        text_free(&source);
        graph_destroy(g.graph);
    }
    assert_true(total.examples > 8 * GRAPHS);
    assert_true(total.refusals > 0);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(random_graphs_match_the_loop_over_examples),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
