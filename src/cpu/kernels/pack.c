/* Copying the right operand of a matmul into the panels that a tile reads. */
#include "cpu/kernels/tiles.h"

static float *panel_column(float *panels, int64_t panel_stride, int64_t column) {
    return panels + column / TILE_COLUMNS * panel_stride + column % TILE_COLUMNS;
}

static void pack_rows(const strided_matrix *from, float *panels, int64_t stride,
                      int64_t panel_stride) {
    for (int64_t k = 0; k < from->depth; k++) {
        const float *row = from->data + k * from->depth_stride;
        float *to = panels + k * stride;
        int64_t left = from->columns;
        for (; left >= TILE_COLUMNS; left -= TILE_COLUMNS) {
            UNROLL
            for (int j = 0; j < TILE_COLUMNS; j += VEC_LANES)
                vec_store(to + j, vec_load(row + j));
            row += TILE_COLUMNS;
            to += panel_stride;
        }
        for (int64_t j = 0; j < left; j += VEC_LANES)
            vec_store(to + j, vec_load_up_to(row + j, left - j));
    }
}

/* A square of at most VEC_LANES each way. */
ALWAYS_INLINE void transpose_square(const float *from, int64_t from_stride, int64_t columns,
                                    int64_t depth, float *to, int64_t to_stride) {
    vec square[VEC_LANES];
    UNROLL
    for (int j = 0; j < VEC_LANES; j++)
        square[j] = j < columns ? vec_load_up_to(from + j * from_stride, depth) : vec_zero();
    vec_transpose(square);
    UNROLL
    for (int k = 0; k < VEC_LANES; k++)
        if (k < depth)
            vec_store(to + k * to_stride, square[k]);
}

static void pack_columns(const strided_matrix *from, float *panels, int64_t stride,
                         int64_t panel_stride) {
    const int64_t depth = from->depth;
    const int64_t from_stride = from->column_stride;
    for (int64_t column = 0; column < from->columns; column += VEC_LANES) {
        const float *source = from->data + column * from_stride;
        float *to = panel_column(panels, panel_stride, column);
        int64_t columns = from->columns - column;
        int64_t k = 0;
        for (; columns >= VEC_LANES && k + VEC_LANES <= depth; k += VEC_LANES)
            transpose_square(source + k, from_stride, VEC_LANES, VEC_LANES, to + k * stride,
                             stride);
        if (columns >= VEC_LANES && k + 1 == depth) { /* as the ninth tap of a window is */
            UNROLL
            for (int j = 0; j < VEC_LANES; j++)
                to[k * stride + j] = source[k + j * from_stride];
            continue;
        }
        for (; k < depth; k += VEC_LANES)
            transpose_square(source + k, from_stride, columns, depth - k, to + k * stride, stride);
    }
}

static void pack_elements(const strided_matrix *from, float *panels, int64_t stride,
                          int64_t panel_stride) {
    for (int64_t column = 0; column < round_up(from->columns, VEC_LANES); column++) {
        float *to = panel_column(panels, panel_stride, column);
        for (int64_t k = 0; k < from->depth; k++)
            to[k * stride] = column < from->columns
                                 ? from->data[k * from->depth_stride + column * from->column_stride]
                                 : 0.0F;
    }
}

void KERNEL(dense_pack)(const strided_matrix *from, float *panels, int64_t stride,
                        int64_t panel_stride) {
    if (from->column_stride == 1)
        pack_rows(from, panels, stride, panel_stride);
    else if (from->depth_stride == 1)
        pack_columns(from, panels, stride, panel_stride);
    else
        pack_elements(from, panels, stride, panel_stride);
}

/* A line's worth of rows at a time, while those of the next are fetched. */
void KERNEL(dense_turn)(const strided_matrix *from, float *rows, int64_t stride) {
    const int64_t from_stride = from->depth_stride;
    const int64_t whole_columns = from->columns / VEC_LANES * VEC_LANES;
    for (int64_t first = 0; first < from->depth; first += LINE_FLOATS) {
        const int64_t end = smaller_of(first + LINE_FLOATS, from->depth);
        for (int64_t j = 0; j < from->columns; j += VEC_LANES) {
            for (int64_t k = first; k < end; k += VEC_LANES) {
                const float *square = from->data + k * from_stride + j;
                if (j % LINE_FLOATS == 0) {
                    UNROLL
                    for (int i = 0; i < VEC_LANES; i++)
                        fetch_far(square + (LINE_FLOATS + i) * from_stride);
                }
                float *to = rows + j * stride + k;
                if (j < whole_columns && k + VEC_LANES <= end)
                    transpose_square(square, from_stride, VEC_LANES, VEC_LANES, to, stride);
                else
                    transpose_square(square, from_stride, end - k, from->columns - j, to, stride);
            }
        }
    }
}

ALWAYS_INLINE bool has_magnitude(vec_bits bits) {
    const vec size = vec_abs((vec)bits);
    return mask_any(vec_is_nan(size)) || mask_any(vec_less(vec_zero(), size));
}

/* Most rows are not zeros, and show it in their first vector. */
bool KERNEL(dense_vanishes)(const float *x, int64_t count, float factor) {
    vec_bits bits = (vec_bits)(vec_load_up_to(x, count) * factor);
    if (has_magnitude(bits))
        return false;
    int64_t i = VEC_LANES;
    UNROLL_TWICE
    for (; i + VEC_LANES <= count; i += VEC_LANES)
        bits |= (vec_bits)(vec_load(x + i) * factor);
    if (i < count)
        bits |= (vec_bits)(vec_load_partial(x + i, count - i) * factor);
    return !has_magnitude(bits);
}
