/* The core operators and their properties, read from the table in ops.def. */
#ifndef RUSH_IR_OPS_H
#define RUSH_IR_OPS_H

#include "base/tensor.h"

typedef enum opcode {
#define OP(id, ...) OP_##id,
#include "ir/ops.def"
#undef OP
    OP_COUNT
} opcode;

typedef enum op_family {
    FAMILY_LEAF,
    FAMILY_ELEMENTWISE,
    FAMILY_REDUCE,
    FAMILY_SCAN,
    FAMILY_VIEW,
    FAMILY_INDEX,
    FAMILY_MATMUL,
    FAMILY_CONVOLUTION,
    FAMILY_POOL,
    FAMILY_NORM,
    FAMILY_ATTENTION,
    FAMILY_SORT,
    FAMILY_SEGMENT,
    FAMILY_RANDOM,
    FAMILY_CONTROL,
    FAMILY_COUNT
} op_family;

enum op_flag {
    OP_COMMUTES = 1 << 0, /* its two operands may swap */
    OP_COMPARES = 1 << 1, /* its result is bool */
    OP_COSTLY = 1 << 2,   /* too slow to compute twice in order to save a trip to memory */
    OP_MAY_FAIL = 1 << 3, /* some values fail the run, so it may not move above a guard */
    OP_EFFECT = 1 << 4,   /* never removed, merged or reordered with another effect */
    OP_SPLITS = 1 << 5,   /* run by the executor, between native segments */
    OP_TUPLE = 1 << 6     /* read only through result nodes */
};

typedef struct op_info {
    const char *name;
    op_family family;
    int fewest_operands, most_operands;
    unsigned dtypes; /* bit t is set if dtype t is allowed */
    unsigned flags;
} op_info;

extern const op_info op_table[OP_COUNT];

static inline bool op_has(opcode op, unsigned flags) {
    return (op_table[op].flags & flags) != 0;
}

/* Whether matmul and conv take operands of these dtypes as an f32 one and a narrow one. */
static inline bool is_narrow_pair(dtype left, dtype right) {
    return left == RUSH_F32 && (right == RUSH_F16 || right == RUSH_BF16 || right == RUSH_I8);
}

/* OP_COUNT if there is none of that name. */
opcode op_find(const char *name, size_t length);

typedef enum scatter_mode {
    SCATTER_SET,
    SCATTER_ADD,
    SCATTER_MUL,
    SCATTER_MIN,
    SCATTER_MAX
} scatter_mode;

typedef enum resize_mode {
    RESIZE_NEAREST,
    RESIZE_NEAREST_EXACT,
    RESIZE_LINEAR,
    RESIZE_CUBIC
} resize_mode;

typedef enum linear_pool { LINEAR_AVG_POOL, LINEAR_ADAPTIVE_POOL, LINEAR_RESIZE } linear_pool;

static inline opcode linear_pool_opcode(linear_pool kind) {
    static const opcode pools[] = {OP_AVG_POOL, OP_ADAPTIVE_POOL, OP_RESIZE};
    return pools[kind];
}

/* Where the longer attribute lists keep each entry. A pair takes two places. */
enum { SLICE_AXIS, SLICE_START, SLICE_LENGTH, SLICE_STEP };
enum { CONV_GROUPS, CONV_STRIDE, CONV_DILATION = 3, CONV_BEFORE = 5, CONV_AFTER = 7 };
enum { CONV_WINDOW = CONV_AFTER, CONV_ATTRS = CONV_AFTER + 2 };
enum { POOL_OUTPUT, POOL_WINDOW = 2, POOL_STRIDE = 4, POOL_PADDING = 6, POOL_DILATION = 8 };
enum { POOL_COUNT_PADDING = 8, POOL_DIVISOR, RESIZE_MODE = 2, RESIZE_ALIGN_CORNERS };
enum { NORM_GRAD_CENTERED, NORM_GRAD_PARAMETERS };
enum { NORM_GRAD_CENTERS = 3, NORM_GRAD_SCALES }; /* operands */
enum { ATTENTION_CAUSAL, ATTENTION_GRAD_SCORES };
enum { TRANSPOSE_KIND = 10, TRANSPOSE_IMAGE, TRANSPOSE_ATTRS = TRANSPOSE_IMAGE + 2 };
enum { SEGMENT_MODE, SEGMENT_REVERSE };
enum { PRODUCT_ROWS, PRODUCT_TRANSPOSE_A, PRODUCT_TRANSPOSE_B };
enum { SEGMENT_PAIRS = ATTENTION_CAUSAL + 1, SEGMENT_GRAD_SCORES };
enum { IF_RESULT, IF_AXIS, IF_SIZE, IF_ATTRS };
enum { WHILE_CARRIED, WHILE_LIMIT, WHILE_TRIPS, WHILE_VARYING };
enum { VARYING_RESULT, VARYING_INSIDE, VARYING_OUTSIDE, VARYING_ATTRS };

/* Attention's operands, and the axes of the first three. */
enum { ATTENTION_QUERY, ATTENTION_KEY, ATTENTION_VALUE, ATTENTION_MASK, ATTENTION_KEPT };
enum { AXIS_BATCH, AXIS_HEADS, AXIS_POSITIONS, AXIS_FEATURES, ATTENTION_RANK };

/* The operands of segment_attention that follow those three. */
enum {
    SEGMENT_QUERY_OFFSETS = ATTENTION_VALUE + 1,
    SEGMENT_KEY_OFFSETS,
    SEGMENT_MASK,
    SEGMENT_KEPT
};

#endif
