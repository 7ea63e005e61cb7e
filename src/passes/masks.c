/* Recognising an attention mask that has no effect. */
#include "passes/masks.h"

static bool adds_zero(value x) {
    double addend = 1;
    return x->is.op == OP_ADD && value_as_real(x->is.operands[1], &addend) && addend == 0;
}

/* A value that has every element of `x`. */
static value source_of(value x) {
    while (op_table[x->is.op].family == FAMILY_VIEW || adds_zero(x))
        x = x->is.operands[0];
    return x;
}

static bool is_never_negative(sizes *table, dim size) {
    return size_apply(table, SIZE_LE, 0, size) == 1;
}

bool mask_is_idle(sizes *table, value mask) {
    mask = source_of(mask);
    double number = 0;
    if (value_as_real(mask, &number))
        return number == (mask->type.dtype == RUSH_BOOL);
    if (mask->is.op != OP_LE || !value_as_real(source_of(mask->is.operands[0]), &number))
        return false;
    value positions = source_of(mask->is.operands[1]);
    return number <= 0 && positions->is.op == OP_IOTA &&
           is_never_negative(table, positions->is.attrs[1]) &&
           is_never_negative(table, positions->is.attrs[2]);
}
