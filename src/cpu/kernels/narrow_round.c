/* Rounds a row of the left operand to the form that a narrow tile reads. */
#include "cpu/kernels/narrow.h"

#include <float.h>

enum { TOP_LEVEL = 255, SETS = 2 };

static row_grid find_grid(const float *x, int64_t count) {
    /* `spoilt` stays zero unless it meets an infinity or a NaN. */
    vec low[SETS] = {0};
    vec high[SETS] = {0};
    vec spoilt[SETS] = {0};
    int64_t i = 0;
    for (; i + SETS * VEC_LANES <= count; i += SETS * VEC_LANES) {
        UNROLL
        for (int s = 0; s < SETS; s++) {
            const vec v = vec_load(x + i + s * VEC_LANES);
            low[s] = vec_min_fast(v, low[s]);
            high[s] = vec_max_fast(v, high[s]);
            spoilt[s] = (vec)((vec_bits)spoilt[s] | (vec_bits)(v * vec_zero()));
        }
    }
    for (; i < count; i += VEC_LANES) {
        const vec v = vec_load_up_to(x + i, count - i);
        low[0] = vec_min_fast(v, low[0]);
        high[0] = vec_max_fast(v, high[0]);
        spoilt[0] = (vec)((vec_bits)spoilt[0] | (vec_bits)(v * vec_zero()));
    }
    if (mask_any(mask_or(vec_is_nan(spoilt[0]), vec_is_nan(spoilt[1]))))
        return (row_grid){.scale = NAN};
    const float below = vec_largest(-vec_min_fast(low[0], low[1]));
    const float above = vec_largest(vec_max_fast(high[0], high[1]));
    /* Neither the span nor the scale's inverse may overflow. */
    const float gap = (float)(((double)below + above) * (1.0 / TOP_LEVEL));
    const float scale = gap > FLT_MIN ? gap : FLT_MIN;
    return (row_grid){scale, (int32_t)(below * (1 / scale) + INTEGER_ROUNDER - INTEGER_ROUNDER)};
}

ALWAYS_INLINE void round_vector(row_form form, char *to, vec x, row_grid grid) {
    /* Both ends of the row may round outwards, and then the upper one is a level too high. */
    const vec level = vec_min_fast(x * vec_broadcast(1 / grid.scale),
                                   vec_broadcast((float)(TOP_LEVEL - grid.zero))) +
                      INTEGER_ROUNDER;
    switch (form) {
    case ROW_F32: vec_store_words(to, (vec_bits)x); break;
    case ROW_BF16: vec_store_halves(to, vec_round_bf16(x) >> 16); break;
    case ROW_BF16_IN_F32: vec_store_words(to, vec_round_bf16(x) & 0xffff0000U); break;
    case ROW_LEVELS_U8:
    case ROW_LEVELS_I8:
        vec_store_octets(to, (vec_bits)level + (uint32_t)zero_byte(form, grid));
        break;
    case ROW_LEVELS_I16: vec_store_halves(to, (vec_bits)level); break;
    case ROW_LEVELS_F32: vec_store_words(to, (vec_bits)(level - INTEGER_ROUNDER)); break;
    }
}

ALWAYS_INLINE row_grid round_as(row_form form, char *to, const float *from, int64_t count) {
    const row_grid grid = form >= ROW_LEVELS_U8 ? find_grid(from, count) : (row_grid){1, 0};
    const int64_t size = row_element_bytes(form);
    int64_t i = 0;
    UNROLL_TWICE
    for (; i + VEC_LANES <= count; i += VEC_LANES)
        round_vector(form, to + i * size, vec_load(from + i), grid);
    if (i < count)
        round_vector(form, to + i * size, vec_load_partial(from + i, count - i), grid);
    return grid;
}

row_grid KERNEL(narrow_round_row)(row_form form, void *to, const float *from, int64_t count,
                                  int64_t padded) {
    row_grid grid;
    switch (form) {
    case ROW_F32: grid = round_as(ROW_F32, to, from, count); break;
    case ROW_BF16: grid = round_as(ROW_BF16, to, from, count); break;
    case ROW_BF16_IN_F32: grid = round_as(ROW_BF16_IN_F32, to, from, count); break;
    case ROW_LEVELS_U8: grid = round_as(ROW_LEVELS_U8, to, from, count); break;
    case ROW_LEVELS_I8: grid = round_as(ROW_LEVELS_I8, to, from, count); break;
    case ROW_LEVELS_I16: grid = round_as(ROW_LEVELS_I16, to, from, count); break;
    default: grid = round_as(ROW_LEVELS_F32, to, from, count); break;
    }
    const int64_t size = row_element_bytes(form);
    if (padded > count)
        memset((char *)to + count * size, 0, (size_t)((padded - count) * size));
    return grid;
}
