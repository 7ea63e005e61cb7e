/* Copies weights into the panels that a narrow tile reads, narrowing them if they are f32. */
#include "cpu/kernels/narrow.h"

#include <float.h>

enum { TOP_QUANTUM = 127, SETS = 4 };

/* So many words of a column are narrowed at once, and rows are fetched so many ahead. */
enum { RUN_STEPS = VEC_LANES * FETCH_STEPS, ROWS_AHEAD = 8 };

/* A copy from one dtype to the same, or from f32. */
typedef struct conversion {
    dtype from, to;
} conversion;

/* A vector of columns, or the fewer that are left. */
typedef struct strip {
    const char *data;
    int64_t columns;
    uint32_t *words; /* its place in the first step of its panel */
    int64_t within;  /* its first column in that panel */
    float *scales;
} strip;

ALWAYS_INLINE int64_t element_bytes(dtype t) {
    return t == RUSH_F32 ? 4 : t == RUSH_I8 ? 1 : 2;
}

ALWAYS_INLINE strip strip_at(const packing *p, conversion c, int64_t column) {
    const int64_t width = p->tile->columns;
    return (strip){.data = p->from.data + column * p->from.column_stride * element_bytes(c.from),
                   .columns = smaller_of(VEC_LANES, p->from.columns - column),
                   .words = p->panels + column / width * panel_words(p->tile, p->steps),
                   .within = column % width,
                   .scales = p->scales ? p->scales + column : NULL};
}

/* ---- Scales. */

/* The bits of magnitudes order as their values do, and a NaN's come last. */
ALWAYS_INLINE vec_int reach_with(vec_int reach, vec x) {
    return vec_int_max(reach, (vec_int)vec_abs(x));
}

/* Keeps NaN. */
static float scale_for(float reach) {
    const float scale = reach / TOP_QUANTUM;
    return scale < FLT_MIN ? FLT_MIN : scale;
}

static float scale_of_column(const float *x, int64_t count, int64_t stride) {
    vec_int reach[SETS] = {0};
    int64_t i = 0;
    for (; stride == 1 && i + SETS * VEC_LANES <= count; i += SETS * VEC_LANES) {
        UNROLL
        for (int s = 0; s < SETS; s++)
            reach[s] = reach_with(reach[s], vec_load(x + i + s * VEC_LANES));
    }
    for (; i < count; i++)
        reach[0] = reach_with(reach[0], vec_broadcast(x[i * stride]));
    UNROLL
    for (int s = 1; s < SETS; s++)
        reach[0] = vec_int_max(reach[0], reach[s]);
    int32_t most = 0;
    for (int lane = 0; lane < VEC_LANES; lane++)
        most = reach[0][lane] > most ? reach[0][lane] : most;
    float magnitude;
    memcpy(&magnitude, &most, sizeof magnitude);
    return scale_for(magnitude);
}

static void find_scales_by_columns(const packing *p, int64_t first, int64_t end) {
    const narrow_matrix *m = &p->from;
    for (int64_t j = first; j < end; j++)
        p->scales[j] = scale_of_column((const float *)m->data + j * m->column_stride, m->depth,
                                       m->depth_stride);
}

/* Until the end, the scales hold the reaches. */
static void find_scales_by_rows(const packing *p, int64_t columns) {
    const narrow_matrix m = p->from;
    float *scales = p->scales;
    memset(scales, 0, (size_t)columns * sizeof *scales);
    for (int64_t k = 0; k < m.depth; k++) {
        const float *row = (const float *)m.data + k * m.depth_stride;
        for (int64_t j = 0; j < columns; j += VEC_LANES) {
            __builtin_prefetch(row + ROWS_AHEAD * m.depth_stride + j);
            vec_store(scales + j,
                      (vec)reach_with((vec_int)vec_load(scales + j), vec_load(row + j)));
        }
    }
    for (int64_t j = 0; j < columns; j++)
        scales[j] = scale_for(scales[j]);
}

/* ---- Elements. */

/* In the lowest byte of each lane. */
ALWAYS_INLINE vec_bits quantised(vec x, vec scale) {
    return (vec_bits)(x / scale + INTEGER_ROUNDER);
}

/* Whole vectors. It fetches the same stretch of the column that is `gap` bytes on. */
ALWAYS_INLINE void narrow_run(dtype to, void *words, const float *from, int64_t count, float scale,
                              int64_t gap) {
    UNROLL_TWICE
    for (int64_t i = 0; i < count; i += VEC_LANES) {
        __builtin_prefetch((const char *)(from + i) + gap);
        const vec x = vec_load(from + i);
        if (to == RUSH_I8)
            vec_store_octets((uint8_t *)words + i, quantised(x, vec_broadcast(scale)));
        else if (to == RUSH_BF16)
            vec_store_bf16((uint16_t *)words + i, x);
        else
            vec_store_f16((uint16_t *)words + i, x);
    }
}

/* A vector of the elements of one row, each in the lowest bits of its lane. */
ALWAYS_INLINE vec_bits load_row(conversion c, const char *source, const float *scales) {
    if (c.from == c.to)
        return c.to == RUSH_I8 ? vec_load_octets(source) : vec_load_halves(source);
    const vec x = vec_load((const float *)source);
    if (c.to == RUSH_I8)
        return quantised(x, vec_load(scales)) & 0xffU;
    if (c.to == RUSH_BF16)
        return vec_round_bf16(x) >> 16;
    uint16_t halves[VEC_LANES];
    vec_store_f16(halves, x);
    return vec_load_halves(halves);
}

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

/* ---- Strips. */

/* A column's words already lie in order, so packing them is a transpose. */
ALWAYS_INLINE void turn_words_as(const packing *p, bool splits, strip s, int64_t stride,
                                 int64_t steps) {
    const int64_t width = p->tile->columns;
    for (int64_t at = 0; at < steps; at += VEC_LANES, s.data += sizeof(vec)) {
        if (at % FETCH_STEPS == 0)
            fetch_some(p->ahead);
        vec square[VEC_LANES];
        UNROLL
        for (int j = 0; j < VEC_LANES; j++)
            square[j] = (vec)vec_load_words(s.data + j * stride);
        vec_transpose(square);
        UNROLL
        for (int i = 0; i < VEC_LANES; i++, s.words += width)
            put_words(s.words, width, splits, s.within, (vec_bits)square[i]);
    }
}

static void turn_words(const packing *p, strip s, int64_t stride, int64_t steps) {
    if (p->tile->splits)
        turn_words_as(p, true, s, stride, steps);
    else
        turn_words_as(p, false, s, stride, steps);
}

/* Floats are narrowed a column at a time, since the caches deliver one long run fastest. */
ALWAYS_INLINE void pack_columns(const packing *p, conversion c, strip s, int64_t steps) {
    const int64_t stride = p->from.column_stride * element_bytes(c.from);
    if (c.from == c.to) {
        turn_words(p, s, stride, steps);
        return;
    }
    const int64_t unit = WORD_BYTES / element_bytes(c.to);
    _Alignas(LINE_BYTES) uint32_t runs[VEC_LANES][RUN_STEPS + LINE_FLOATS];
    for (int64_t first = 0; first < steps; first += RUN_STEPS) {
        const int64_t count = smaller_of(RUN_STEPS, steps - first);
        for (int j = 0; j < VEC_LANES; j++) {
            const float *column = (const float *)(s.data + j * stride);
            if (c.to == RUSH_I8 && first == 0)
                s.scales[j] = scale_of_column(column, p->from.depth, 1);
            fetch_some(p->ahead);
            narrow_run(c.to, runs[j], column + first * unit, count * unit,
                       c.to == RUSH_I8 ? s.scales[j] : 1, stride);
        }
        turn_words(p,
                   (strip){.data = (const char *)runs,
                           .words = s.words + first * p->tile->columns,
                           .within = s.within},
                   sizeof runs[0], count);
    }
}

/* Interleaves the rows of each step, for so many columns. */
ALWAYS_INLINE void pack_rows(const packing *p, conversion c, int64_t steps, int64_t columns) {
    const int64_t width = p->tile->columns;
    const bool splits = p->tile->splits;
    const int64_t panel_stride = panel_words(p->tile, p->steps);
    const int64_t size = element_bytes(c.to);
    const int64_t stride = p->from.depth_stride * element_bytes(c.from);
    const float *scales = p->scales;
    for (int64_t at = 0; at < steps; at++) {
        const char *source = p->from.data + at * (WORD_BYTES / size) * stride;
        uint32_t *at_step = p->panels + at * width;
        for (int64_t j = 0, within = 0; j < columns; j += VEC_LANES, within += VEC_LANES) {
            if (within == width) {
                within = 0;
                at_step += panel_stride;
            }
            if (at % FETCH_STEPS == j / VEC_LANES % FETCH_STEPS)
                fetch_some(p->ahead);
            vec_bits words = {0};
            UNROLL
            for (int i = 0; i < WORD_BYTES / size; i++) {
                const char *row = source + i * stride + j * element_bytes(c.from);
                __builtin_prefetch(row + ROWS_AHEAD * stride);
                words |= load_row(c, row, scales ? scales + j : NULL) << (8 * size * i);
            }
            put_words(at_step, width, splits, within, words);
        }
    }
}

/* Whatever the two above leave, from that step on, with any strides. */
static void pack_edge(const packing *p, conversion c, strip s, int64_t first) {
    const narrow_matrix *m = &p->from;
    const int64_t size = element_bytes(c.from);
    const int64_t unit = step_depth(p->tile);
    float scales[VEC_LANES];
    for (int j = 0; j < VEC_LANES; j++)
        scales[j] = s.scales && j < s.columns ? s.scales[j] : 1;
    for (int64_t at = first; at * unit < m->depth; at++) {
        vec_bits words = {0};
        for (int64_t i = 0; i < unit && at * unit + i < m->depth; i++) {
            float row[VEC_LANES] = {0};
            copy_elements(row, 1, s.data + (at * unit + i) * m->depth_stride * size,
                          m->column_stride, s.columns, size);
            words |= load_row(c, (const char *)row, scales) << (uint32_t)(32 / unit * i);
        }
        put_words(s.words + at * p->tile->columns, p->tile->columns, p->tile->splits, s.within,
                  words);
    }
}

ALWAYS_INLINE void pack_as(const packing *p, conversion c) {
    const narrow_matrix *m = &p->from;
    const bool has_scales = c.from == RUSH_F32 && c.to == RUSH_I8;
    const bool by_rows = m->depth_stride != 1 && m->column_stride == 1;
    const int64_t whole_steps = m->depth / step_depth(p->tile);
    if (by_rows) {
        if (has_scales)
            find_scales_by_rows(p, m->columns & -VEC_LANES);
        pack_rows(p, c, whole_steps, m->columns & -VEC_LANES);
    }
    for (int64_t column = 0; column < m->columns; column += VEC_LANES) {
        const strip s = strip_at(p, c, column);
        int64_t done = 0;
        if (s.columns == VEC_LANES && by_rows) {
            done = whole_steps;
        } else if (s.columns == VEC_LANES && m->depth_stride == 1 && whole_steps >= VEC_LANES) {
            done = whole_steps & -VEC_LANES;
            pack_columns(p, c, s, done);
        } else if (has_scales) {
            find_scales_by_columns(p, column, column + s.columns);
        }
        if (done * step_depth(p->tile) < m->depth)
            pack_edge(p, c, s, done);
    }
}

static void clear_padding(const packing *p) {
    const narrow_tile *t = p->tile;
    const int64_t last_filled = p->from.depth / step_depth(t);
    uint32_t *panel = p->panels;
    for (int64_t left = p->from.columns; left > 0; left -= t->columns) {
        const int64_t first = left < t->columns ? 0 : last_filled;
        memset(panel + first * t->columns, 0,
               (size_t)((p->steps - first) * t->columns * WORD_BYTES));
        panel += panel_words(t, p->steps);
    }
}

void KERNEL(narrow_pack)(const packing *p) {
    const dtype to = p->tile->dtype;
    clear_padding(p);
    if (p->from.dtype == RUSH_I8)
        pack_as(p, (conversion){RUSH_I8, RUSH_I8});
    else if (p->from.dtype != RUSH_F32) /* only bits move, so f16 goes this way too */
        pack_as(p, (conversion){RUSH_BF16, RUSH_BF16});
    else if (to == RUSH_I8)
        pack_as(p, (conversion){RUSH_F32, RUSH_I8});
    else if (to == RUSH_BF16)
        pack_as(p, (conversion){RUSH_F32, RUSH_BF16});
    else
        pack_as(p, (conversion){RUSH_F32, RUSH_F16});
}

void KERNEL(narrow_sum_columns)(const narrow_tile *t, uint32_t *panel, int64_t steps) {
    /* With 128 added, bytes are unsigned, and so many pairs of them sum within 16 bits. */
    enum { PAIRS_MAX = 128 };
    const int64_t width = t->columns;
    for (int64_t column = 0; row_is_bytes(t->left) && column < width; column += VEC_LANES) {
        vec_bits sums = {0};
        for (int64_t first = 0; first < steps; first += PAIRS_MAX) {
            vec_bits pairs = {0};
            for (int64_t s = first; s < smaller_of(first + PAIRS_MAX, steps); s++) {
                const vec_bits words = vec_load_words(panel + s * width + column) ^ 0x80808080U;
                pairs += (words & 0x00ff00ffU) + (words >> 8 & 0x00ff00ffU);
            }
            sums += (pairs & 0xffffU) + (pairs >> 16);
        }
        vec_store_words(panel + steps * width + column,
                        sums - (uint32_t)(steps * WORD_BYTES * 128));
    }
}
