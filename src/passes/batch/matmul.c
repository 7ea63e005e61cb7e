/* The batching rule for matmul. Each axis of a product has one of four roles. An operand's ragged
 * axes say which rows make a matrix, and its static ones make each row a block of that matrix. */
#include "passes/batch/layers.h"
#include "passes/batch/rules.h"

/* Common axes are the leading ones that both operands have. A leading axis of one operand alone
 * only adds rows, or columns. */
typedef enum role { ROLE_COMMON, ROLE_ROWS, ROLE_DEPTH, ROLE_COLUMNS } role;

/* The sets of a matrix's axes: the common ones, those that run down it, and those across it. */
enum { COMMON, DOWN, ACROSS, SETS };

typedef struct form {
    type type;
    uint32_t ragged[SETS], fixed[SETS]; /* leaving out sizes of 1 */
} form;

static dim size_from_end(const batcher *b, type t, int back) {
    return back > t.rank ? 1 : size_simplify(b->to->sizes, t.shape[t.rank - back]);
}

static role leading_role(const batcher *b, const batched *in, int back) {
    if (size_from_end(b, in[1].type, back) == 1)
        return ROLE_ROWS;
    return size_from_end(b, in[0].type, back) == 1 ? ROLE_COLUMNS : ROLE_COMMON;
}

static form form_of(const batcher *b, const batched *in, type t, role down) {
    form f = {.type = t};
    for (int back = 1; back <= t.rank; back++) {
        int set = back == 1 ? ACROSS : DOWN;
        if (back > 2 && leading_role(b, in, back) != down)
            set = leading_role(b, in, back) == ROLE_COMMON ? COMMON : ACROSS;
        const dim size = size_from_end(b, t, back);
        if (size != 1)
            (batch_is_ragged(b, size) ? f.ragged : f.fixed)[set] |= 1U << (t.rank - back);
    }
    return f;
}

static form transposed(form f) {
    return (form){f.type,
                  {f.ragged[COMMON], f.ragged[ACROSS], f.ragged[DOWN]},
                  {f.fixed[COMMON], f.fixed[ACROSS], f.fixed[DOWN]}};
}

static axis_list in_order(const uint32_t *sets) {
    return axes_then(axes_then(axes_of(sets[COMMON]), sets[DOWN]), sets[ACROSS]);
}

static dim set_size(batcher *b, const form *f, uint32_t set) {
    return axes_size(b->to, f->type, axes_of(set));
}

/* [rows, heads, down, across], where a shared operand has one row. */
static value blocks_of(batcher *b, batched x, const form *f) {
    graph *g = b->to;
    value data = x.is_batched ? lay(b, x, in_order(f->ragged)) : x.data;
    const dim rows = x.is_batched ? size_along(g, data, 0) : 1;
    const axis_list wanted = in_order(f->fixed);
    const axis_list has = axes_of(axes_set(wanted));
    data = reorder_data(b, reshape_rows(b, data, rows, f->type, has), has, wanted);
    const dim shape[] = {rows, set_size(b, f, f->fixed[COMMON]), set_size(b, f, f->fixed[DOWN]),
                         set_size(b, f, f->fixed[ACROSS])};
    return emit_reshape(g, data, 4, shape);
}

/* From any data whose elements come in the order of the blocks. */
static batched from_blocks(batcher *b, value data, dim rows, const form *f) {
    const axis_list has = in_order(f->fixed);
    data = reorder_data(b, reshape_rows(b, data, rows, f->type, has), has, axes_of(axes_set(has)));
    data = reshape_rows(b, data, rows, f->type, static_axes(b, f->type));
    return unlay(b, f->type, data, in_order(f->ragged));
}

/* The rows of all examples, times a shared operand. With no common axis this is one plain matmul,
 * whose weights are read as they were: `turned` says that they are the transpose of w's data. */
static batched times_shared(batcher *b, batched x, batched w, const form *forms, bool turned) {
    graph *g = b->to;
    value left = blocks_of(b, x, &forms[0]);
    if (graph_failed(g))
        return x;
    const dim *shape = left->type.shape;
    const dim heads = shape[1];
    const dim rows = size_mul(g, shape[0], shape[2]);
    const dim columns = set_size(b, &forms[1], forms[1].fixed[ACROSS]);
    value product;
    if (heads == 1) {
        value right = w.type.rank > 2 ? blocks_of(b, w, &forms[1])
                                      : emit_transpose(g, w.data, 0, turned ? 1 : 0);
        product = emit_matmul(g, emit_reshape(g, left, 2, (dim[]){rows, shape[3]}),
                              emit_reshape(g, right, 2, (dim[]){shape[3], columns}));
    } else {
        left = emit_reshape(g, emit_transpose(g, left, 0, 1), 3, (dim[]){heads, rows, shape[3]});
        product = emit_matmul(g, left, blocks_of(b, w, &forms[1]));
        product = emit_reshape(g, product, 4, (dim[]){heads, shape[0], shape[2], columns});
        product = emit_transpose(g, product, 0, 1);
    }
    return from_blocks(b, product, shape[0], &forms[2]);
}

/* Each example has a product for each place along its ragged common axes. */
static batched times_batched(batcher *b, const batched *in, const form *forms) {
    graph *g = b->to;
    const block_matrix left = {blocks_of(b, in[0], &forms[0]), false};
    const block_matrix right = {blocks_of(b, in[1], &forms[1]), false};
    const form *result = &forms[2];
    const dim products = set_size(b, result, result->ragged[COMMON]);
    const dim blocks[] = {set_size(b, result, result->ragged[DOWN]),
                          set_size(b, &forms[0], forms[0].ragged[ACROSS]),
                          set_size(b, result, result->ragged[ACROSS])};
    const dim rows = batch_total(b, batch_row_size(b, result->type));
    if (blocks[0] == 1 && blocks[1] == 1 && blocks[2] == 1)
        return from_blocks(b, emit_matmul(g, left.blocks, right.blocks), rows, result);
    const dim count = batch_total(b, products);
    value counts[3];
    for (int i = 0; i < 3; i++)
        counts[i] = emit_expand(g, batch_size_by_row(b, blocks[i], products), 1, &count);
    return from_blocks(b, emit_segment_matmul(g, left, right, counts, rows), rows, result);
}

bool batch_matmul(batcher *b, value n, const batched *operands, batched *out) {
    batched in[] = {operands[0], operands[1]};
    if (in[1].is_batched) { /* only a shared operand stays narrow */
        in[1].type.dtype = n->type.dtype;
        in[1].data = emit_cast(b->to, in[1].data, n->type.dtype);
    }
    const form forms[] = {form_of(b, in, in[0].type, ROLE_ROWS),
                          form_of(b, in, in[1].type, ROLE_DEPTH),
                          form_of(b, in, n->type, ROLE_ROWS)};
    if (!in[1].is_batched) {
        *out = times_shared(b, in[0], in[1], forms, false);
    } else if (!in[0].is_batched) {
        /* w x is the transpose of x^T w^T. */
        const form turned[] = {transposed(forms[1]), transposed(forms[0]), transposed(forms[2])};
        *out = times_shared(b, in[1], in[0], turned, true);
    } else {
        *out = times_batched(b, in, forms);
    }
    return true;
}
