/* Copies narrow weights into the panels that a tile reads. */
#include "cpu/kernels/narrow.h"

/* The words of a vector of columns, from `column` of the panel on. */
ALWAYS_INLINE void put_words(uint32_t *at_step, int64_t width, bool splits, int64_t column,
                             vec_bits words) {
    if (splits) {
        vec_store_halves((uint16_t *)at_step + column, words);
        vec_store_halves((uint16_t *)at_step + width + column, words >> 16);
    } else {
        vec_store_words(at_step + column, words);
    }
}

/* What the two functions below pack: whole vectors of columns, and steps that need no zeros. */
typedef struct extent {
    int64_t steps, columns;
} extent;

/* A column's words already lie in order, so this is a transpose of words. */
ALWAYS_INLINE void pack_columns(const narrow_tile *t, bool splits, const narrow_matrix *from,
                                extent whole, uint32_t *panels, int64_t panel_stride) {
    const int64_t width = t->columns;
    const int64_t stride = from->column_stride * (WORD_BYTES / step_depth(t));
    for (int64_t column = 0; column < whole.columns; column += VEC_LANES) {
        const char *source = from->data + column * stride;
        uint32_t *at_step = panels + column / width * panel_stride;
        const int64_t within = column % width;
        for (int64_t s = 0; s < whole.steps; s += VEC_LANES, source += sizeof(vec)) {
            vec square[VEC_LANES];
            UNROLL
            for (int j = 0; j < VEC_LANES; j++)
                square[j] = (vec)vec_load_words(source + j * stride);
            vec_transpose(square);
            UNROLL
            for (int i = 0; i < VEC_LANES; i++, at_step += width)
                put_words(at_step, width, splits, within, (vec_bits)square[i]);
        }
    }
}

/* Interleaves the rows of each step. */
ALWAYS_INLINE void pack_rows(const narrow_tile *t, int size, const narrow_matrix *from,
                             extent whole, uint32_t *panels, int64_t panel_stride) {
    const int64_t width = t->columns;
    const bool splits = t->splits;
    const int64_t stride = from->depth_stride * size;
    for (int64_t s = 0; s < whole.steps; s++) {
        const char *source = from->data + s * (WORD_BYTES / size) * stride;
        uint32_t *at_step = panels + s * width;
        for (int64_t left = whole.columns; left > 0; left -= width, at_step += panel_stride) {
            for (int64_t j = 0; j < smaller_of(left, width); j += VEC_LANES) {
                vec_bits words = {0};
                UNROLL
                for (int i = 0; i < WORD_BYTES / size; i++)
                    words |= (size == 1 ? vec_load_octets(source + i * stride)
                                        : vec_load_halves(source + i * stride))
                             << (8 * size * i);
                put_words(at_step, width, splits, j, words);
                source += VEC_LANES * size;
            }
        }
    }
}

static extent pack_vectors(const narrow_tile *t, const narrow_matrix *from, uint32_t *panels,
                           int64_t panel_stride) {
    extent whole = {from->depth / step_depth(t), from->columns & -VEC_LANES};
    if (from->depth_stride == 1) {
        whole.steps &= -VEC_LANES;
        if (t->splits)
            pack_columns(t, true, from, whole, panels, panel_stride);
        else
            pack_columns(t, false, from, whole, panels, panel_stride);
    } else if (from->column_stride != 1) {
        whole.steps = 0;
    } else if (t->dtype == RUSH_I8) {
        pack_rows(t, 1, from, whole, panels, panel_stride);
    } else {
        pack_rows(t, 2, from, whole, panels, panel_stride);
    }
    return whole;
}

void KERNEL(narrow_pack)(const narrow_tile *t, const narrow_matrix *from, uint32_t *panels,
                         int64_t steps) {
    const int64_t width = t->columns;
    const int64_t panel_stride = panel_words(t, steps);
    const int64_t size = WORD_BYTES / step_depth(t);
    const int64_t last_filled = from->depth / step_depth(t);
    for (int64_t column = 0; column < from->columns; column += width) {
        const int64_t first = from->columns - column < width ? 0 : last_filled;
        memset(panels + column / width * panel_stride + first * width, 0,
               (size_t)((steps - first) * width * WORD_BYTES));
    }

    const extent whole = pack_vectors(t, from, panels, panel_stride);
    const int64_t done = whole.steps * step_depth(t);
    for (int64_t column = done < from->depth ? 0 : whole.columns; column < from->columns;
         column++) {
        char *panel = (char *)(panels + column / width * panel_stride);
        const int64_t within = column % width;
        const char *source = from->data + column * from->column_stride * size;
        for (int64_t k = column < whole.columns ? done : 0; k < from->depth; k++)
            copy_elements(panel + panel_offset(t, k, within), 0,
                          source + k * from->depth_stride * size, 0, 1, size);
    }
}

void KERNEL(narrow_sum_columns)(const narrow_tile *t, uint32_t *panel, int64_t steps) {
    for (int64_t column = 0; row_is_bytes(t->left) && column < t->columns; column += VEC_LANES) {
        vec_int sums = {0};
        for (int64_t s = 0; s < steps; s++) {
            const vec_bits words = vec_load_words(panel + s * t->columns + column);
            UNROLL
            for (int i = 0; i < WORD_BYTES; i++)
                sums += vec_signed_byte(words, i);
        }
        vec_store_words(panel + steps * t->columns + column, (vec_bits)sums);
    }
}
