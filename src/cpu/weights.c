/* Packs weights, and unpacks them again so that a constant's plain bytes need not be kept. */
#include "cpu/weights.h"

#include "cpu/finish.h"

#include <string.h>

enum { RIGHT_OPERAND = 1U << 1, SHARED_PACKING_FLOATS = 1 << 16 };

/* Keys are compared as bytes, so they hold 64-bit fields only. */
typedef struct panels_key {
    const dense_kernels *kernels;
    int64_t offset;
    weight_layout layout;
} panels_key;

typedef struct reordered_key {
    int64_t offset, rank;
    int64_t shape[RANK_MAX], plain_strides[RANK_MAX], packed_strides[RANK_MAX];
} reordered_key;

/* For flipped windows, whose taps are adjacent but whose channels are not: each channel is read
 * forwards, from its last tap, and written backwards. */
static void pack_flipped(const dense_kernels *k, const weight_layout *l, const float *data,
                         int64_t first, int64_t depth, int64_t columns, float *panels,
                         int64_t width) {
    int64_t tap = first % l->taps;
    data += first / l->taps * l->channel_stride;
    for (int64_t row = 0; row < depth; tap = 0, data += l->channel_stride) {
        const int64_t taps = smaller_of(l->taps - tap, depth - row);
        const strided_matrix part = {.data = data - (tap + taps - 1),
                                     .depth = taps,
                                     .columns = columns,
                                     .depth_stride = 1,
                                     .column_stride = l->column_stride};
        row += taps;
        k->pack(&part, panels + (row - 1) * width, -width, depth * width);
    }
}

void pack_weights(const dense_kernels *k, const weight_layout *l, const float *data, int64_t first,
                  int64_t depth, int64_t columns, float *panels, int64_t width) {
    if (l->taps > 1 && l->tap_stride == -1) {
        pack_flipped(k, l, data, first, depth, columns, panels, width);
        return;
    }
    for (int64_t row = 0; row < smaller_of(l->taps, depth); row++) {
        int64_t channel = (first + row) / l->taps;
        int64_t tap = (first + row) % l->taps;
        strided_matrix part = {.data = data + channel * l->channel_stride + tap * l->tap_stride,
                               .depth = piece_count(depth - row, l->taps),
                               .columns = columns,
                               .depth_stride = l->channel_stride,
                               .column_stride = l->column_stride};
        k->pack(&part, panels + row * width, l->taps * width, depth * width);
    }
}

/* Some columns of each matrix, from the start of a panel. Both pointers are to the first of them.
 */
typedef struct packing_job {
    const panels_key *key;
    const float *plain;
    float *packed;
    int64_t columns;
} packing_job;

static void pack_share(const void *params, int64_t share, int64_t shares) {
    const packing_job *job = params;
    const dense_kernels *k = job->key->kernels;
    const weight_layout *l = &job->key->layout;
    const int64_t depth = l->channels * l->taps;
    const int64_t width = panel_width(k, l->columns);
    const int64_t panels = piece_count(job->columns, width);
    const int64_t first = share_start(panels, shares, share) * width;
    const int64_t end = smaller_of(job->columns, share_start(panels, shares, share + 1) * width);
    for (int64_t i = 0; i < l->count && first < end; i++)
        pack_weights(k, l, job->plain + i * l->matrix_stride + first * l->column_stride, 0, depth,
                     end - first,
                     job->packed + i * packed_floats(k, depth, l->columns) + first * depth, width);
}

/* Most of the time goes to the first touch of each page, which threads share well. */
static void run_packing(const packing_job *job) {
    const weight_layout *l = &job->key->layout;
    if (l->channels * l->taps * job->columns < SHARED_PACKING_FLOATS)
        pack_share(job, 0, 1);
    else
        cpu_share_out(pack_share, job);
}

static void pack_panels(const void *key, const void *plain, void *packed) {
    const panels_key *p = key;
    run_packing(&(packing_job){p, (const float *)((const char *)plain + p->offset), packed,
                               p->layout.columns});
}

/* In a weight that fills its blob one column after another, each panel is a run of its bytes. */
static size_t panel_bytes(const void *key) {
    const panels_key *p = key;
    const weight_layout *l = &p->layout;
    if (l->count != 1 || l->column_stride != l->channels * l->taps)
        return 0;
    return (size_t)(panel_width(p->kernels, l->columns) * l->column_stride) * sizeof(float);
}

static void pack_some_panels(const void *key, const blob_piece *piece, void *packed) {
    const panels_key *p = key;
    const int64_t columns = (int64_t)(piece->size / sizeof(float)) / p->layout.column_stride;
    run_packing(
        &(packing_job){p, piece->bytes, (float *)packed + piece->offset / sizeof(float), columns});
}

static void unpack_panels(const void *key, const void *packed, void *plain) {
    const panels_key *p = key;
    const weight_layout *l = &p->layout;
    const int64_t width = panel_width(p->kernels, l->columns);
    const float *row = packed;
    for (int64_t i = 0; i < l->count; i++) {
        for (int64_t column = 0; column < l->columns; column += width) {
            float *panel = (float *)((char *)plain + p->offset) + i * l->matrix_stride +
                           column * l->column_stride;
            for (int64_t k = 0; k < l->channels * l->taps; k++, row += width) {
                float *to = panel + k / l->taps * l->channel_stride + k % l->taps * l->tap_stride;
                for (int64_t j = 0; j < smaller_of(width, l->columns - column); j++)
                    to[j * l->column_stride] = row[j];
            }
        }
    }
}

static tensor reordered_side(const reordered_key *key, const void *data, const int64_t *strides) {
    tensor t = {.data = (void *)data, .layout = {.dtype = RUSH_F32, .rank = (int)key->rank}};
    memcpy(t.layout.shape, key->shape, sizeof key->shape);
    memcpy(t.layout.strides, strides, sizeof key->shape);
    return t;
}

static void pack_reordered(const void *key, const void *plain, void *packed) {
    const reordered_key *r = key;
    tensor from = reordered_side(r, (const char *)plain + r->offset, r->plain_strides);
    tensor to = reordered_side(r, packed, r->packed_strides);
    tensor_copy(&to, &from);
}

static void unpack_reordered(const void *key, const void *packed, void *plain) {
    const reordered_key *r = key;
    tensor from = reordered_side(r, packed, r->packed_strides);
    tensor to = reordered_side(r, (char *)plain + r->offset, r->plain_strides);
    tensor_copy(&to, &from);
}

bool constant_fills_blob(const constant *c) {
    const layout *l = &c->layout;
    int64_t covered = 1;
    for (int pass = 0; pass < l->rank; pass++)
        for (int axis = 0; axis < l->rank; axis++)
            if (l->strides[axis] == covered)
                covered *= l->shape[axis];
    return c->offset == 0 && covered == layout_count(l) &&
           (size_t)covered * dtype_size(l->dtype) == blob_size(c->blob);
}

const constant *constant_right_operand(value n) {
    value weights = n->is.operands[1];
    if (weights->is.op != OP_CONSTANT || layout_count(&weights->constant->layout) == 0)
        return NULL;
    if (n->is.op == OP_FUSED && region_uses(n->is.regions[0], n->is.regions[0]->inputs[1]) != 1)
        return NULL;
    return weights->constant;
}

const constant *constant_weights(value n) {
    return n->is.operands[1]->type.dtype == RUSH_F32 ? constant_right_operand(n) : NULL;
}

status prepare_panels(const dense_kernels *k, const constant *c, const weight_layout *l,
                      prepared *result) {
    static const blob_packing whole = {pack_panels, unpack_panels, panel_bytes, pack_some_panels};
    static const blob_packing part = {.pack = pack_panels};
    const panels_key key = {.kernels = k, .offset = (int64_t)c->offset, .layout = *l};
    int64_t floats = l->count * packed_floats(k, l->channels * l->taps, l->columns);
    TRY(blob_form(c->blob, constant_fills_blob(c) ? &whole : &part, &key, sizeof key,
                  (size_t)floats * sizeof(float), &result->state));
    result->packed_operands = RIGHT_OPERAND;
    return RUSH_OK;
}

status prepare_reordered(const constant *c, const layout *l, const uint8_t *order,
                         prepared *result) {
    static const blob_packing whole = {.pack = pack_reordered, .unpack = unpack_reordered};
    static const blob_packing part = {.pack = pack_reordered};
    const layout dense = layout_dense(RUSH_F32, l->rank, l->shape, order);
    reordered_key key = {.offset = (int64_t)c->offset, .rank = l->rank};
    for (int axis = 0; axis < l->rank; axis++) {
        key.shape[axis] = l->shape[axis];
        key.plain_strides[axis] = l->strides[axis];
        key.packed_strides[axis] = dense.strides[axis];
    }
    size_t bytes = 0;
    TRY(layout_bytes(&dense, &bytes));
    TRY(blob_form(c->blob, constant_fills_blob(c) ? &whole : &part, &key, sizeof key, bytes,
                  &result->state));
    result->packed_operands = RIGHT_OPERAND;
    return RUSH_OK;
}
