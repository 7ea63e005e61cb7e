/* Packs constant narrow weights, and unpacks them again so that they are held once. */
#include "cpu/narrow.h"

enum { RIGHT_OPERAND = 1U << 1, SHARED_PACKING_ELEMENTS = 1 << 17, OFFSETS_AT_ONCE = 256 };

/* Compared as bytes, so it holds 64-bit fields only. */
typedef struct narrow_key {
    const narrow_kernels *kernels;
    const narrow_tile *tile;
    int64_t offset; /* in bytes */
    nest depth;
    int64_t columns, column_stride;
} narrow_key;

static int64_t depth_of(const narrow_key *key) {
    return key->depth.shape[0] * key->depth.shape[1] * key->depth.shape[2];
}

static int64_t words_of_panel(const narrow_key *key) {
    return panel_words(key->tile, step_count(key->tile, depth_of(key)));
}

static int64_t column_bytes(const narrow_key *key) {
    return key->column_stride * (int64_t)dtype_size(key->tile->dtype);
}

/* Copies a panel's elements from the plain columns, or with `unpacks` to them. */
static void transfer(const narrow_key *key, char *plain, char *panel, int64_t columns,
                     bool unpacks) {
    const narrow_tile *t = key->tile;
    const int64_t size = (int64_t)dtype_size(t->dtype);
    const int64_t gap = panel_offset(t, 0, 1) / size;
    int64_t offsets[OFFSETS_AT_ONCE];
    for (int64_t k = 0; k < depth_of(key); k++) {
        if (k % OFFSETS_AT_ONCE == 0)
            nest_offsets(&key->depth, k, smaller_of(OFFSETS_AT_ONCE, depth_of(key) - k), offsets);
        char *row = plain + offsets[k % OFFSETS_AT_ONCE] * size;
        char *packed = panel + panel_offset(t, k, 0);
        if (unpacks)
            copy_elements(row, key->column_stride, packed, gap, columns, size);
        else
            copy_elements(packed, gap, row, key->column_stride, columns, size);
    }
}

/* Some columns, from the start of a panel. Both pointers are to the first of them. */
typedef struct narrow_job {
    const narrow_key *key;
    const char *plain;
    uint32_t *panels;
    int64_t columns;
} narrow_job;

static void pack_share(const void *params, int64_t share, int64_t shares) {
    const narrow_job *job = params;
    const narrow_key *key = job->key;
    const narrow_tile *t = key->tile;
    const int64_t steps = step_count(t, depth_of(key));
    const int64_t panels = piece_count(job->columns, t->columns);
    const int64_t end = share_start(panels, shares, share + 1);
    for (int64_t i = share_start(panels, shares, share); i < end; i++) {
        uint32_t *panel = job->panels + i * words_of_panel(key);
        const narrow_matrix part = {.dtype = t->dtype,
                                    .data = job->plain + i * t->columns * column_bytes(key),
                                    .depth = depth_of(key),
                                    .columns =
                                        smaller_of(t->columns, job->columns - i * t->columns),
                                    .depth_stride = key->depth.strides[2],
                                    .column_stride = key->column_stride};
        if (part.depth == key->depth.shape[2]) {
            key->kernels->pack(&(packing){t, part, panel, steps, NULL, &(lookahead){0}});
        } else {
            memset(panel, 0, (size_t)words_of_panel(key) * WORD_BYTES);
            transfer(key, (char *)part.data, (char *)panel, part.columns, false);
        }
        key->kernels->sum_columns(t, panel, steps);
    }
}

static void run_job(const narrow_job *job) {
    if (depth_of(job->key) * job->columns < SHARED_PACKING_ELEMENTS)
        pack_share(job, 0, 1);
    else
        cpu_share_out(pack_share, job);
}

static void pack_all(const void *key, const void *plain, void *packed) {
    const narrow_key *k = key;
    run_job(&(narrow_job){k, (const char *)plain + k->offset, packed, k->columns});
}

/* In a weight that fills its blob one column after another, each panel is a run of its bytes. */
static size_t plain_panel_bytes(const void *key) {
    const narrow_key *k = key;
    return k->column_stride == depth_of(k) ? (size_t)(k->tile->columns * column_bytes(k)) : 0;
}

static void pack_some(const void *key, const blob_piece *part, void *packed) {
    const narrow_key *k = key;
    const int64_t panel = (int64_t)part->offset / column_bytes(k) / k->tile->columns;
    run_job(&(narrow_job){k, part->bytes, (uint32_t *)packed + panel * words_of_panel(k),
                          (int64_t)part->size / column_bytes(k)});
}

static void unpack_all(const void *key, const void *packed, void *plain) {
    const narrow_key *k = key;
    const uint32_t *panel = packed;
    for (int64_t j = 0; j < k->columns; j += k->tile->columns, panel += words_of_panel(k))
        transfer(k, (char *)plain + j * column_bytes(k), (char *)panel,
                 smaller_of(k->tile->columns, k->columns - j), true);
}

status prepare_narrow_panels(const kernel_table *k, const narrow_tile *t, const constant *c,
                             const nest *depth, int columns_axis, prepared *result) {
    static const blob_packing whole = {pack_all, unpack_all, plain_panel_bytes, pack_some};
    static const blob_packing part = {.pack = pack_all};
    const narrow_key key = {.kernels = k->narrow,
                            .tile = t,
                            .offset = (int64_t)c->offset,
                            .depth = *depth,
                            .columns = c->layout.shape[columns_axis],
                            .column_stride = c->layout.strides[columns_axis]};
    const int64_t words = piece_count(key.columns, t->columns) * words_of_panel(&key);
    TRY(blob_form(c->blob, constant_fills_blob(c) ? &whole : &part, &key, sizeof key,
                  (size_t)words * WORD_BYTES, &result->state));
    result->packed_operands = RIGHT_OPERAND;
    return RUSH_OK;
}

status prepare_narrow_matmul(const kernel_table *k, value n, prepared *result) {
    const constant *c = constant_right_operand(n);
    if (!c)
        return RUSH_OK;
    const layout *l = &c->layout;
    for (int axis = 0; axis < l->rank - 2; axis++)
        if (l->shape[axis] > 1 && l->strides[axis] != 0)
            return RUSH_OK;
    const nest depth = {{1, 1, l->shape[l->rank - 2]}, {0, 0, l->strides[l->rank - 2]}};
    const narrow_tile *t = narrow_tile_for(k, RUSH_F32, l->dtype, depth.shape[2]);
    const bool stays = l->dtype != RUSH_I8 && l->shape[l->rank - 1] <= UNPACKED_COLUMNS_MAX &&
                       depth.strides[2] == 1;
    return t && !stays ? prepare_narrow_panels(k, t, c, &depth, l->rank - 1, result) : RUSH_OK;
}
