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

/* Passes over NaN, which reaches the result through its own weight. */
static float largest_score(const float *scores, int64_t count, float earlier) {
    vec even = vec_broadcast(earlier);
    vec odd = even;
    int64_t i = 0;
    for (; i + 2 * VEC_LANES <= count; i += 2 * VEC_LANES) {
        even = vec_max_fast(vec_load(scores + i), even);
        odd = vec_max_fast(vec_load(scores + i + VEC_LANES), odd);
    }
    if (i < count)
        even = vec_max_fast(vec_load(scores + i), even);
    return vec_largest(vec_max_fast(even, odd));
}

void KERNEL(dense_softmax_step)(softmax_state *state, float *scores, int64_t count, float scale,
                                float *sums, int64_t width) {
    int64_t whole = count / VEC_LANES * VEC_LANES;
    if (whole < count) {
        vec last = vec_load(scores + whole);
        vec_store(scores + whole,
                  vec_select(mask_first(count - whole), last, vec_broadcast(-INFINITY)));
        whole += VEC_LANES;
    }
    const float largest = largest_score(scores, whole, state->largest);
    const float base = largest == -INFINITY ? 0.0F : largest;

    /* The difference comes first, as it is exact even under a mask near the largest float. */
    const float to_exponent = scale * LOG2_E;
    vec total = vec_zero();
    for (int64_t i = 0; i < whole; i += VEC_LANES) {
        vec weight = vec_exp2_nonpositive((vec_load(scores + i) - base) * to_exponent);
        vec_store(scores + i, weight);
        total += weight;
    }
    if (largest > state->largest && state->largest != -INFINITY) {
        float shrink =
            vec_exp2_nonpositive(vec_broadcast((state->largest - base) * to_exponent))[0];
        KERNEL(dense_scale)(sums, sums, width, shrink);
        state->sum *= shrink;
    }
    state->largest = largest;
    state->sum += vec_sum(total);
}
