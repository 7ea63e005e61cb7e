/* The products of Winograd's method. They are small and many, so unlike the matmul tile this one
 * has operands whose strides are constants, and nothing to decide as it starts or ends. */
#include "cpu/kernels/winograd_points.h"

ALWAYS_INLINE void fetch_weights(lookahead *ahead) {
    int64_t done = ahead->done;
    ROLLED
    for (int64_t i = ahead->runs > 0 ? ahead->lines : 0; i > 0; i--) {
        fetch_far(ahead->run + done);
        done += LINE_BYTES;
        if (done < ahead->run_bytes)
            continue;
        if (--ahead->runs == 0)
            break;
        ahead->run += ahead->stride;
        done = 0;
    }
    ahead->done = done;
}

ALWAYS_INLINE void add_channel(vec *sums, const float *inputs, const float *weights, int rows) {
    vec row[POINT_VECTORS];
    UNROLL
    for (int v = 0; v < POINT_VECTORS; v++)
        row[v] = in_register(vec_load(weights + v * VEC_LANES));
    UNROLL
    for (int r = 0; r < rows; r++) {
        const vec element = vec_broadcast(inputs[r * LINE_FLOATS]);
        UNROLL
        for (int v = 0; v < POINT_VECTORS; v++)
            accumulate(&sums[r * POINT_VECTORS + v], element, row[v]);
    }
}

ALWAYS_INLINE void multiply_strip(const winograd_products *p, const float *weights, int64_t first,
                                  int rows) {
    /* A low strip keeps several sets of sums, to hide the latency of a multiply-add. */
    const int count = rows * POINT_VECTORS;
    const int sets = count <= 2 ? 4 : count <= 6 ? 2 : 1;
    vec sums[TILE_ROWS * POINT_VECTORS];
    UNROLL
    for (int i = 0; i < sets * count; i++)
        sums[i] = vec_zero();

    const float *panel = p->inputs + first * LINE_FLOATS;
    ROLLED
    for (int64_t left = p->channels; left > 0; left -= LINE_FLOATS, panel += p->panel_stride) {
        fetch_weights(p->ahead);
        UNROLL
        for (int r = 0; r < rows; r++)
            __builtin_prefetch(panel + (TILE_ROWS + r) * LINE_FLOATS);
        const float *end = panel + smaller_of(left, LINE_FLOATS);
        ROLLED
        for (const float *inputs = panel; inputs < end; inputs += WINOGRAD_DEPTH_UNIT) {
            UNROLL
            for (int i = 0; i < WINOGRAD_DEPTH_UNIT; i++, weights += POINT_ROW)
                add_channel(sums + i % sets * count, inputs + i, weights, rows);
        }
    }
    UNROLL
    for (int i = count; i < sets * count; i++)
        sums[i % count] += sums[i];

    float *to = p->sums + first * POINT_COLUMNS;
    if (p->accumulates) {
        UNROLL
        for (int i = 0; i < count; i++)
            sums[i] += vec_load(to + i * VEC_LANES);
    }
    UNROLL
    for (int i = 0; i < count; i++)
        vec_store(to + i * VEC_LANES, sums[i]);
}

void KERNEL(winograd_multiply)(const winograd_products *p) {
    const float *weights = p->weights;
    for (int64_t point = 0; point < p->points; point++, weights += p->point_stride) {
        int64_t row = p->starts[point];
        int64_t left = p->counts[point];
        /* A low strip waits for its loads, so the last two share their rows evenly. */
        for (; left >= 2 * TILE_ROWS - 1; left -= TILE_ROWS, row += TILE_ROWS)
            multiply_strip(p, weights, row, TILE_ROWS);
        while (left > 0) {
            const int64_t rows = left <= TILE_ROWS ? left : (left + 1) / 2;
            switch (rows) {
            case 1: multiply_strip(p, weights, row, 1); break;
            case 2: multiply_strip(p, weights, row, 2); break;
            case 3: multiply_strip(p, weights, row, 3); break;
            case 4: multiply_strip(p, weights, row, 4); break;
            case 5: multiply_strip(p, weights, row, 5); break;
            default: multiply_strip(p, weights, row, TILE_ROWS);
            }
            row += rows;
            left -= rows;
        }
    }
}
