/* What attention does to a row of scores between its matmuls. */
#include "cpu/kernels/tiles.h"
#include "cpu/kernels/vec_math.h"

void KERNEL(dense_scale)(float *to, const float *from, int64_t count, float factor) {
    for (int64_t i = 0; i < count; i += VEC_LANES)
        vec_store_up_to(to + i, vec_load_up_to(from + i, count - i) * factor, count - i);
}

void KERNEL(dense_add_mask)(float *scores, int64_t count, float scale, const float *mask) {
    for (int64_t i = 0; i < count; i += VEC_LANES)
        vec_store(scores + i, vec_fma(vec_load(scores + i), vec_broadcast(scale),
                                      vec_load_up_to(mask + i, count - i)));
}

void KERNEL(dense_keep_mask)(float *scores, int64_t count, float scale, const uint8_t *mask) {
    int64_t i = 0;
    for (; i + VEC_LANES <= count; i += VEC_LANES) {
        vec_mask dropped = vec_equal(vec_load_bytes(mask + i), vec_zero());
        vec term = vec_select(dropped, vec_broadcast(-INFINITY), vec_zero());
        vec_store(scores + i, vec_fma(vec_load(scores + i), vec_broadcast(scale), term));
    }
    for (; i < count; i++)
        scores[i] = scores[i] * scale + (mask[i] ? 0.0F : -INFINITY);
}

void KERNEL(dense_drop)(float *weights, int64_t count, const uint8_t *kept) {
    int64_t i = 0;
    for (; i + VEC_LANES <= count; i += VEC_LANES) {
        vec factor = vec_min_fast(vec_load_bytes(kept + i), vec_broadcast(1.0F));
        vec_store(weights + i, vec_load(weights + i) * factor);
    }
    for (; i < count; i++)
        weights[i] *= (float)(kept[i] != 0);
}

void KERNEL(dense_score_gradient)(float *weights, float *gradient, int64_t count, float share,
                                  float scale) {
    vec even = vec_zero();
    vec odd = even;
    int64_t i = 0;
    for (; i + 2 * VEC_LANES <= count; i += 2 * VEC_LANES) {
        even = vec_fma(vec_load(weights + i), vec_load(gradient + i), even);
        odd = vec_fma(vec_load(weights + i + VEC_LANES), vec_load(gradient + i + VEC_LANES), odd);
    }
    for (; i < count; i += VEC_LANES)
        even = vec_fma(vec_load_up_to(weights + i, count - i),
                       vec_load_up_to(gradient + i, count - i), even);
    const float mean = vec_sum(even + odd) * share;
    for (i = 0; i < count; i += VEC_LANES) {
        vec weight = vec_load(weights + i) * share;
        vec_store(weights + i, weight);
        vec_store(gradient + i, (vec_load(gradient + i) - mean) * (weight * scale));
    }
}

static void hide_scores(float *scores, int64_t seen, int64_t count) {
    const vec hidden = vec_broadcast(-INFINITY);
    for (int64_t i = seen / VEC_LANES * VEC_LANES; i < count; i += VEC_LANES)
        vec_store(scores + i, vec_select(mask_first(seen - i), vec_load(scores + i), hidden));
}

static void shrink_earlier(const score_rows *s, int64_t row, float exponent) {
    const float shrink = vec_exp2_nonpositive(vec_broadcast(exponent))[0];
    float *sums = s->sums + row * s->width;
    KERNEL(dense_scale)(sums, sums, s->width, shrink);
    s->states[row].sum *= shrink;
}

/* One row's operations would mostly wait for each other, so some rows go side by side. */
enum { SOFTMAX_ROWS = 4 };

/* The largest passes over NaN, which reaches the result through its own weight. */
ALWAYS_INLINE void weigh_rows(const score_rows *s, int64_t first, int rows) {
    const int64_t count = round_up(s->count, VEC_LANES);
    const int64_t stride = s->stride;
    float *scores = s->scores + first * stride;
    softmax_state *states = s->states + first;
    vec peaks[SOFTMAX_ROWS];
    UNROLL
    for (int r = 0; r < rows; r++)
        peaks[r] = vec_broadcast(states[r].largest);
    for (int64_t i = 0; i < count; i += VEC_LANES) {
        UNROLL
        for (int r = 0; r < rows; r++)
            peaks[r] = vec_max_fast(vec_load(scores + r * stride + i), peaks[r]);
    }

    float largest[SOFTMAX_ROWS];
    vec bases[SOFTMAX_ROWS];
    vec totals[SOFTMAX_ROWS];
    UNROLL
    for (int r = 0; r < rows; r++) {
        largest[r] = vec_largest(peaks[r]);
        bases[r] = vec_broadcast(largest[r] == -INFINITY ? 0.0F : largest[r]);
        totals[r] = vec_zero();
    }
    /* The difference comes first, as it is exact even under a mask near the largest float. */
    const float to_exponent = s->scale * LOG2_E;
    for (int64_t i = 0; i < count; i += VEC_LANES) {
        UNROLL
        for (int r = 0; r < rows; r++) {
            float *at = scores + r * stride + i;
            const vec weight = vec_exp2_nonpositive((vec_load(at) - bases[r]) * to_exponent);
            vec_store(at, weight);
            totals[r] += weight;
        }
    }

    UNROLL
    for (int r = 0; r < rows; r++) {
        const float total = vec_sum(totals[r]);
        if (states[r].largest != -INFINITY && largest[r] > states[r].largest)
            shrink_earlier(s, first + r, (states[r].largest - largest[r]) * to_exponent);
        states[r] = (softmax_state){largest[r], states[r].sum + total};
    }
}

void KERNEL(dense_softmax_step)(const score_rows *s) {
    for (int64_t row = 0; row < s->rows; row++)
        hide_scores(s->scores + row * s->stride, scores_seen(s, row), s->count);
    int64_t row = 0;
    for (; row + SOFTMAX_ROWS <= s->rows; row += SOFTMAX_ROWS)
        weigh_rows(s, row, SOFTMAX_ROWS);
    for (; row < s->rows; row++)
        weigh_rows(s, row, 1);
}
