/* The kernels that multiply f32 rows by f16, bf16 or i8 weights, and the forms that they read. */
#ifndef RUSH_CPU_NARROW_KERNELS_H
#define RUSH_CPU_NARROW_KERNELS_H

#include "cpu/dense_kernels.h"

/* A *word* is the four bytes that one column has at consecutive depths, and a *step* is a word for
 * each column of a panel. A panel is its steps, one after another, filled up with zeros. */
enum { WORD_BYTES = 4 };

/* What a row of the left operand is rounded to, and how it is stored. */
typedef enum row_form {
    ROW_F32,
    ROW_BF16,
    ROW_BF16_IN_F32,
    ROW_LEVELS_U8,  /* levels of the row's grid, counted from its lowest */
    ROW_LEVELS_I8,  /* counted from its middle */
    ROW_LEVELS_I16, /* counted from its zero, as are the next */
    ROW_LEVELS_F32
} row_form;

/* Bytes cannot count from a grid's zero, so their sums are corrected by those of the columns. */
static inline bool row_is_bytes(row_form form) {
    return form == ROW_LEVELS_U8 || form == ROW_LEVELS_I8;
}

static inline int64_t row_element_bytes(row_form form) {
    if (row_is_bytes(form))
        return 1;
    return form == ROW_BF16 || form == ROW_LEVELS_I16 ? 2 : 4;
}

/* Level q of 256 stands for (q - zero) * scale. The scale is NaN if the row is not finite. */
typedef struct row_grid {
    float scale;
    int32_t zero;
} row_grid;

/* What a row of bytes holds for zero. */
static inline int32_t zero_byte(row_form form, row_grid grid) {
    return form == ROW_LEVELS_I8 ? grid.zero + INT8_MIN : grid.zero;
}

/* c = a x b, or c += a x b, for the columns of one panel. */
typedef struct panel_product {
    int64_t rows, columns, steps;

    const char *a;    /* rounded; it can be read to a multiple of the tile's row_unit */
    int64_t a_stride; /* in bytes */
    const row_grid *grids;

    const uint32_t *panel;
    /* Or NULL. Each row's sums lose these times its zero, once for the steps that they cover. */
    const uint32_t *column_sums;
    const float *column_scales; /* of i8 weights, or NULL */

    /* Until the last piece of the depth, it holds sums in the tile's own type, unscaled. */
    float *c;
    int64_t c_stride;
    bool accumulates, is_last;
    const finish *finish; /* or NULL */

    /* Its `lines` are fetched before every FETCH_STEPS steps of each tile. */
    lookahead *ahead;
} panel_product;

enum { FETCH_STEPS = 16 };

/* One way to multiply by panels of one dtype. */
typedef struct narrow_tile {
    dtype dtype;
    row_form left;
    int64_t rows, columns;
    int64_t row_unit, step_unit; /* it works on multiples of these */
    bool splits; /* whether a step holds the first halves of its words, and then the second */
    int64_t block_steps; /* the most that it sums before it stores */
    int64_t block_rows;  /* of the left operand, which stay in the second-level cache */
    double speed;        /* roughly, as a multiple of the f32 tile's */

    void (*multiply)(const panel_product *p);
    /* Or NULL. A thread calls them before and after a task's products. */
    void (*begin)(void), (*end)(void);
} narrow_tile;

static inline int64_t step_depth(const narrow_tile *t) {
    return t->dtype == RUSH_I8 ? 4 : 2;
}

static inline int64_t step_count(const narrow_tile *t, int64_t depth) {
    return round_up(piece_count(depth, step_depth(t)), t->step_unit);
}

/* Where the left operand is bytes, one more step holds the sum of each column. */
static inline int64_t panel_words(const narrow_tile *t, int64_t steps) {
    return (steps + row_is_bytes(t->left)) * t->columns;
}

/* Where in a panel the element at that depth and column lies, in bytes. */
static inline int64_t panel_offset(const narrow_tile *t, int64_t k, int64_t column) {
    const int64_t byte = k * (WORD_BYTES / step_depth(t));
    const int64_t run = t->splits ? WORD_BYTES / 2 : WORD_BYTES;
    return ((byte & -run) * t->columns) + column * run + (byte & (run - 1));
}

/* A matrix with any strides, which count elements. */
typedef struct narrow_matrix {
    dtype dtype;
    const char *data;
    int64_t depth, columns;
    int64_t depth_stride, column_stride;
} narrow_matrix;

/* Writes panels of `steps` steps one after another, but not their sums. */
typedef struct packing {
    const narrow_tile *tile;
    narrow_matrix from; /* of the tile's dtype, or f32 */
    uint32_t *panels;
    int64_t steps;
    float *scales;    /* from f32 to i8, it receives each column's; otherwise NULL */
    lookahead *ahead; /* its `lines` are fetched for every FETCH_STEPS steps of a vector */
} packing;

/* c = a x b for a few rows of floats and a 16-bit `b`, which is read where it lies. */
typedef struct few_rows {
    int64_t rows;
    const float *a;
    int64_t a_stride;
    narrow_matrix b;
    float *c;
    int64_t c_stride;
} few_rows;

typedef struct narrow_kernels {
    /* Writes `padded` elements, with zero bits past `count`, and may write on to a line's end. */
    row_grid (*round_row)(row_form form, void *to, const float *from, int64_t count,
                          int64_t padded);

    void (*pack)(const packing *p);
    /* Completes one panel, if its tile needs that. */
    void (*sum_columns)(const narrow_tile *t, uint32_t *panel, int64_t steps);

    void (*by_columns)(const few_rows *p); /* where each column's elements are adjacent */
    void (*by_rows)(const few_rows *p);    /* where each row's are */
} narrow_kernels;

/* Tiles for extensions, each of which a build has only if its compiler knows the instructions. */
extern const narrow_tile i8_tile_avx_vnni, i8_tile_avx512_vnni, bf16_tile_avx512_bf16;
extern const narrow_tile bf16_tile_amx, i8_tile_amx, i8_tile_neon_dotprod;

#endif
