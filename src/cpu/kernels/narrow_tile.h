/* The narrow tile in vector registers. It has the f32 tile's shape, and differs from one arithmetic
 * to the next only in what the file that includes this has defined:
 *
 *   LEFT                            the left operand's row_form
 *   PARTS                           how many instructions a word of weights takes; each uses four
 *                                   bytes of a left row
 *   load_part(at_step, vector, part) the weights of one such instruction
 *   multiply_add(&sum, a, b)        the instruction
 *
 * Whatever the lanes mean, they are passed as a vec. */
#ifndef RUSH_CPU_KERNELS_NARROW_TILE_H
#define RUSH_CPU_KERNELS_NARROW_TILE_H

#include "cpu/kernels/narrow.h"

/* The fields of a narrow_tile that do not depend on its arithmetic. */
#define VECTOR_TILE                                                                          \
    .left = LEFT, .rows = TILE_ROWS, .columns = TILE_COLUMNS, .row_unit = 1, .step_unit = 1, \
    .block_steps = NARROW_BLOCK_STEPS, .block_rows = NARROW_BLOCK_ROWS, .multiply = multiply_panel

static NEVER_INLINE void store_tile(const panel_product *p, const vec *sums, int64_t row,
                                    int64_t rows) {
    store_sums(p, LEFT, sums, TILE_VECTORS, row, rows);
}

ALWAYS_INLINE void take_step(vec *sums, const char *const *a, int64_t at, const uint32_t *at_step,
                             int rows, int sets) {
    UNROLL
    for (int part = 0; part < PARTS; part++) {
        vec weights[TILE_VECTORS];
        UNROLL
        for (int v = 0; v < TILE_VECTORS; v++)
            weights[v] = load_part(at_step, v, part);
        UNROLL
        for (int r = 0; r < rows; r++) {
            float word;
            memcpy(&word, a[r] + at + part * WORD_BYTES, sizeof word);
            const vec spread = vec_broadcast(word);
            UNROLL
            for (int v = 0; v < TILE_VECTORS; v++)
                multiply_add(&sums[(part % sets * rows + r) * TILE_VECTORS + v], spread,
                             weights[v]);
        }
    }
}

ALWAYS_INLINE void multiply_tile(const panel_product *p, int64_t row, int rows) {
    /* A low tile of floats hides their latency by giving its parts to two sets of sums in turn. */
    const int count = rows * TILE_VECTORS;
    const int sets = row_element_bytes(LEFT) == sizeof(float) && count <= 4 ? 2 : 1;
    vec sums[TILE_ROWS * TILE_VECTORS];
    UNROLL
    for (int i = 0; i < sets * count; i++)
        sums[i] = vec_zero();
    const char *a[TILE_ROWS];
    UNROLL
    for (int r = 0; r < rows; r++)
        a[r] = p->a + (row + r) * p->a_stride;

    const uint32_t *at_step = p->panel;
    const int64_t end = p->steps * PARTS * WORD_BYTES;
    for (int64_t at = 0; at < end;) {
        const int64_t pause =
            p->ahead->runs > 0 ? smaller_of(at + FETCH_STEPS * PARTS * WORD_BYTES, end) : end;
        fetch_some(p->ahead);
        ROLLED
        do {
            take_step(sums, a, at, at_step, rows, sets);
            at_step += TILE_COLUMNS;
            at += PARTS * WORD_BYTES;
        } while (at < pause);
    }

    vec in_memory[TILE_ROWS * TILE_VECTORS];
    UNROLL
    for (int i = 0; i < count; i++) {
        in_memory[i] = sums[i];
        if (sets == 2)
            in_memory[i] += sums[count + i];
    }
    store_tile(p, in_memory, row, rows);
}

#define TILE_OF_HEIGHT(rows)                                          \
    static void tile_of_##rows(const panel_product *p, int64_t row) { \
        multiply_tile(p, row, rows);                                  \
    }
TILE_OF_HEIGHT(1)
TILE_OF_HEIGHT(2)
TILE_OF_HEIGHT(3)
TILE_OF_HEIGHT(4)
TILE_OF_HEIGHT(5)
TILE_OF_HEIGHT(6)

static void multiply_panel(const panel_product *p) {
    static void (*const by_height[TILE_ROWS])(const panel_product *, int64_t) = {
        tile_of_1, tile_of_2, tile_of_3, tile_of_4, tile_of_5, tile_of_6};
    /* The last two tiles share their rows evenly, since a low one waits for its loads. */
    int64_t row = 0;
    for (int64_t tiles = piece_count(p->rows, TILE_ROWS); tiles > 0; tiles--) {
        const int64_t left = p->rows - row;
        const int64_t rows = tiles > 2 ? TILE_ROWS : (left + tiles - 1) >> (tiles - 1);
        fetch_result(p, row, rows, TILE_VECTORS);
        by_height[rows - 1](p, row);
        row += rows;
    }
}

#endif
