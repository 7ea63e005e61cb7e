/* Copies, transposes and casts of tiles. */
#include "cpu/element.h"
#include "cpu/kernels/install.h"
#include "cpu/kernels/vec_narrow.h"

/* A transpose with a shorter side than this is faster element by element. */
enum { TRANSPOSE_SIDE_MIN = 4 };

/* to[i][j] = from[j][i], for at most a vector's worth of rows and of columns. */
ALWAYS_INLINE void transpose_block(float *to, int64_t to_stride, const float *from,
                                   int64_t from_stride, int64_t rows, int64_t columns) {
    vec block[VEC_LANES];
    UNROLL
    for (int j = 0; j < VEC_LANES; j++)
        block[j] = j < columns ? vec_load_up_to(from + j * from_stride, rows) : vec_zero();
    vec_transpose(block);
    UNROLL
    for (int i = 0; i < VEC_LANES; i++)
        if (i < rows)
            vec_store_up_to(to + i * to_stride, block[i], columns);
}

/* Only moves bits, so it serves every dtype of four bytes. */
static void transpose(float *to, int64_t to_stride, const float *from, int64_t from_stride,
                      int64_t rows, int64_t columns) {
    for (int64_t i = 0; i < rows; i += VEC_LANES) {
        for (int64_t j = 0; j < columns; j += VEC_LANES) {
            float *corner = to + i * to_stride + j;
            const float *source = from + j * from_stride + i;
            if (i + VEC_LANES <= rows && j + VEC_LANES <= columns)
                transpose_block(corner, to_stride, source, from_stride, VEC_LANES, VEC_LANES);
            else
                transpose_block(corner, to_stride, source, from_stride, rows - i, columns - j);
        }
    }
}

/* Rows of four-byte elements, each copied or filled with one value. */
static void move_words(tile to, tile from, int64_t rows, int64_t columns) {
    for (int64_t row = 0; row < rows; row++) {
        float *out = (float *)to.data + row * to.stride;
        const float *in = (const float *)from.data + row * from.stride;
        float first;
        memcpy(&first, in, sizeof first);
        vec fill = vec_broadcast(first);
        int64_t at = 0;
        UNROLL_TWICE
        for (; at + VEC_LANES <= columns; at += VEC_LANES)
            vec_store(out + at, from.step ? vec_load(in + at) : fill);
        if (at < columns)
            vec_store_partial(out + at, from.step ? vec_load_partial(in + at, columns - at) : fill,
                              columns - at);
    }
}

static void move_elements(tile to, tile from, int64_t rows, int64_t columns, int64_t size) {
    for (int64_t row = 0; row < rows; row++) {
        char *out = (char *)to.data + row * to.stride * size;
        const char *in = (const char *)from.data + row * from.stride * size;
        if (to.step == 1 && from.step == 1)
            memmove(out, in, (size_t)(columns * size));
        else
            copy_elements(out, to.step, in, from.step, columns, size);
    }
}

static tile flipped(tile t) {
    return (tile){t.data, t.step, t.stride, t.dtype};
}

static bool move(const tile_job *job) {
    tile to = job->out;
    tile from = job->in[0];
    int64_t rows = job->rows;
    int64_t columns = job->columns;
    int64_t size = (int64_t)dtype_size(to.dtype);
    bool words = size == sizeof(float) && to.step == 1;
    if (columns < TRANSPOSE_SIDE_MIN && rows > columns)
        move_elements(flipped(to), flipped(from), columns, rows, size);
    else if (words && (from.step == 0 || from.step == 1))
        move_words(to, from, rows, columns);
    else if (words && from.stride == 1 && rows >= TRANSPOSE_SIDE_MIN)
        transpose(to.data, to.stride, from.data, from.step, rows, columns);
    else
        move_elements(to, from, rows, columns, size);
    return true;
}

ALWAYS_INLINE void convert_row(void *restrict out, dtype to, const void *restrict in, dtype from,
                               int64_t count) {
    int64_t i = 0;
    for (; from == RUSH_F16 && i + VEC_LANES <= count; i += VEC_LANES)
        vec_store((float *)out + i, vec_load_f16((const uint16_t *)in + i));
    for (; to == RUSH_F16 && i + VEC_LANES <= count; i += VEC_LANES)
        vec_store_f16((uint16_t *)out + i, vec_load((const float *)in + i));
    for (; from == RUSH_BF16 && i + VEC_LANES <= count; i += VEC_LANES)
        vec_store((float *)out + i, vec_load_bf16((const uint16_t *)in + i));
    for (; to == RUSH_BF16 && i + VEC_LANES <= count; i += VEC_LANES)
        vec_store_bf16((uint16_t *)out + i, vec_load((const float *)in + i));
    for (; from == RUSH_I8 && to == RUSH_F32 && i + VEC_LANES <= count; i += VEC_LANES) {
        const vec_int whole = vec_signed_byte(vec_load_octets((const int8_t *)in + i), 0);
        vec_store((float *)out + i, __builtin_convertvector(whole, vec));
    }
    for (; i < count; i++) {
        if (from == RUSH_F16)
            ((float *)out)[i] = float_from_f16(((const uint16_t *)in)[i]);
        else if (from == RUSH_BF16)
            ((float *)out)[i] = float_from_bf16(((const uint16_t *)in)[i]);
        else if (to == RUSH_F16)
            ((uint16_t *)out)[i] = f16_from_float(((const float *)in)[i]);
        else if (to == RUSH_BF16)
            ((uint16_t *)out)[i] = bf16_from_float(((const float *)in)[i]);
        else if (dtype_is_float(from))
            store_real(out, to, i, load_real(in, from, i));
        else
            store_integer(out, to, i, load_integer(in, from, i));
    }
}

ALWAYS_INLINE bool convert_as(const tile_job *job, dtype to, dtype from) {
    int64_t out_stride = job->out.stride * (int64_t)dtype_size(to);
    int64_t in_stride = job->in[0].stride * (int64_t)dtype_size(from);
    for (int64_t row = 0; row < job->rows; row++)
        convert_row((char *)job->out.data + row * out_stride, to,
                    (const char *)job->in[0].data + row * in_stride, from, job->columns);
    return true;
}

static bool convert_f32(const tile_job *job) {
    switch (job->out.dtype) {
    case RUSH_BOOL: return convert_as(job, RUSH_BOOL, RUSH_F32);
    case RUSH_F16: return convert_as(job, RUSH_F16, RUSH_F32);
    case RUSH_BF16: return convert_as(job, RUSH_BF16, RUSH_F32);
    case RUSH_F64: return convert_as(job, RUSH_F64, RUSH_F32);
    default: return convert_as(job, RUSH_I64, RUSH_F32);
    }
}

static bool convert_i64(const tile_job *job) {
    switch (job->out.dtype) {
    case RUSH_U8:
    case RUSH_I8: return convert_as(job, RUSH_U8, RUSH_I64);
    case RUSH_I16: return convert_as(job, RUSH_I16, RUSH_I64);
    case RUSH_I32: return convert_as(job, RUSH_I32, RUSH_I64);
    case RUSH_F32: return convert_as(job, RUSH_F32, RUSH_I64);
    default: return convert_as(job, RUSH_F64, RUSH_I64);
    }
}

static bool convert(const tile_job *job) {
    switch (job->in[0].dtype) {
    case RUSH_BOOL: return convert_as(job, RUSH_F32, RUSH_BOOL);
    case RUSH_U8: return convert_as(job, RUSH_I64, RUSH_U8);
    case RUSH_I8:
        return job->out.dtype == RUSH_F32 ? convert_as(job, RUSH_F32, RUSH_I8)
                                          : convert_as(job, RUSH_I64, RUSH_I8);
    case RUSH_I16: return convert_as(job, RUSH_I64, RUSH_I16);
    case RUSH_I32: return convert_as(job, RUSH_I64, RUSH_I32);
    case RUSH_I64: return convert_i64(job);
    case RUSH_F16: return convert_as(job, RUSH_F32, RUSH_F16);
    case RUSH_BF16: return convert_as(job, RUSH_F32, RUSH_BF16);
    case RUSH_F32: return convert_f32(job);
    default:
        return job->out.dtype == RUSH_F32 ? convert_as(job, RUSH_F32, RUSH_F64)
                                          : convert_as(job, RUSH_I64, RUSH_F64);
    }
}

void KERNEL(install_move)(kernel_table *table) {
    table->move = move;
    table->convert = convert;
}
