/* Reading an expression as it stands: its value, its symbols and its text. */
#include "ir/size/table.h"

#include <inttypes.h>

bool size_fold(size_op op, int64_t a, int64_t b, int64_t *result) {
    if ((op == SIZE_DIV || op == SIZE_MOD) && (b == 0 || (b == -1 && a == INT64_MIN)))
        return false;
    switch (op) {
    case SIZE_ADD: return !__builtin_add_overflow(a, b, result);
    case SIZE_SUB: return !__builtin_sub_overflow(a, b, result);
    case SIZE_MUL: return !__builtin_mul_overflow(a, b, result);
    case SIZE_DIV: *result = floor_quotient(a, b); return true;
    case SIZE_MOD: *result = floor_remainder(a, b); return true;
    case SIZE_MIN: *result = a < b ? a : b; return true;
    case SIZE_LARGER: *result = a > b ? a : b; return true;
    case SIZE_EQ: *result = a == b; return true;
    case SIZE_LT: *result = a < b; return true;
    case SIZE_LE: *result = a <= b; return true;
    case SIZE_AND: *result = a && b; return true;
    case SIZE_OR: *result = a || b; return true;
    case SIZE_NOT: *result = !a; return true;
    default: return false;
    }
}

/* NULL stands for an operand that has no value. One side alone may decide `and` and `or`, so that
 * `n != 0 and m % n == 0` always has an answer. */
static bool fold_partly(size_op op, const int64_t *a, const int64_t *b, int64_t *result) {
    if (a && b)
        return size_fold(op, *a, *b, result);
    const int64_t *only = a ? a : b;
    if (!only || (op != SIZE_AND && op != SIZE_OR) || (*only != 0) != (op == SIZE_OR))
        return false;
    *result = op == SIZE_OR;
    return true;
}

bool size_hint(const sizes *s, dim d, int64_t *hint) {
    if (!size_is_valid(s, d) || (!dim_is_number(d) && !expression_at(s, d)->has_hint))
        return false;
    *hint = dim_is_number(d) ? d : expression_at(s, d)->hint;
    return true;
}

double size_typical(const sizes *s, dim d) {
    if (dim_is_number(d) || !size_is_valid(s, d))
        return (double)d;
    const expression *e = expression_at(s, d);
    switch (e->op) {
    case SIZE_ADD: return size_typical(s, e->a) + size_typical(s, e->b);
    case SIZE_SUB: return size_typical(s, e->a) - size_typical(s, e->b);
    case SIZE_MUL: return size_typical(s, e->a) * size_typical(s, e->b);
    default: return (e->has_hint ? (double)e->hint : 0) + 1000 * (double)(d - INT64_MIN + 1);
    }
}

bool expression_evaluate_hint(const sizes *s, const expression *e, int64_t *hint) {
    int64_t a = 0;
    int64_t b = 0;
    return fold_partly(e->op, size_hint(s, e->a, &a) ? &a : NULL,
                       size_hint(s, e->b, &b) ? &b : NULL, hint);
}

bool size_evaluate(const sizes *s, dim d, const int64_t *symbols, int64_t *result) {
    if (dim_is_number(d)) {
        *result = d;
        return true;
    }
    const expression *e = expression_at(s, d);
    if (e->op == SIZE_SYMBOL) {
        if (symbols[e->a] == UNBOUND)
            return false;
        *result = symbols[e->a];
        return true;
    }
    int64_t a = 0;
    int64_t b = 0;
    return fold_partly(e->op, size_evaluate(s, e->a, symbols, &a) ? &a : NULL,
                       size_evaluate(s, e->b, symbols, &b) ? &b : NULL, result);
}

bool size_is_bound(const sizes *s, dim d, const int64_t *symbols) {
    if (dim_is_number(d))
        return true;
    const expression *e = expression_at(s, d);
    if (e->op == SIZE_SYMBOL)
        return symbols[e->a] != UNBOUND;
    return size_is_bound(s, e->a, symbols) && size_is_bound(s, e->b, symbols);
}

int size_unknown(const sizes *s, dim d, const int64_t *symbols) {
    while (!size_is_bound(s, d, symbols)) {
        const expression *e = expression_at(s, d);
        if (e->op == SIZE_SYMBOL)
            return (int)e->a;
        bool in_first = size_is_bound(s, e->b, symbols);
        dim known = in_first ? e->b : e->a;
        bool is_multiple = e->op == SIZE_MUL && dim_is_number(known);
        if (!(is_multiple || e->op == SIZE_ADD || e->op == SIZE_SUB) ||
            !size_is_bound(s, known, symbols))
            break;
        d = in_first ? e->a : e->b;
    }
    return -1;
}

/* Turns `*value` from that of an operator into that of its unknown operand. */
static bool undo(size_op op, bool of_first, int64_t known, int64_t *value) {
    if (op == SIZE_ADD)
        return size_fold(SIZE_SUB, *value, known, value);
    if (op == SIZE_SUB)
        return size_fold(of_first ? SIZE_ADD : SIZE_SUB, known, *value, value);
    int64_t rest = 0;
    return size_fold(SIZE_MOD, *value, known, &rest) && rest == 0 &&
           size_fold(SIZE_DIV, *value, known, value);
}

bool size_solve(const sizes *s, dim d, const int64_t *symbols, int64_t size, int64_t *solution) {
    for (const expression *e = expression_at(s, d); e->op != SIZE_SYMBOL;) {
        bool in_first = size_is_bound(s, e->b, symbols);
        int64_t known = 0;
        if (!size_evaluate(s, in_first ? e->b : e->a, symbols, &known) ||
            !undo(e->op, in_first, known, &size))
            return false;
        e = expression_at(s, in_first ? e->a : e->b);
    }
    *solution = size;
    return true;
}

bool size_split(const sizes *s, dim d, size_parts *parts) {
    if (dim_is_number(d) || expression_at(s, d)->op == SIZE_SYMBOL)
        return false;
    const expression *e = expression_at(s, d);
    *parts = (size_parts){e->op, e->a, e->b};
    return true;
}

bool size_reads_symbol(const sizes *s, dim d, int index) {
    size_parts parts;
    if (!size_split(s, d, &parts))
        return size_symbol_index(s, d) == index;
    return size_reads_symbol(s, parts.a, index) || size_reads_symbol(s, parts.b, index);
}

void size_mark_symbols(const sizes *s, dim d, bool *used) {
    if (dim_is_number(d))
        return;
    const expression *e = expression_at(s, d);
    if (e->op == SIZE_SYMBOL) {
        used[e->a] = true;
    } else {
        size_mark_symbols(s, e->a, used);
        size_mark_symbols(s, e->b, used);
    }
}

int size_find_symbol_outside(const sizes *s, dim d, const bool *allowed) {
    if (dim_is_number(d))
        return -1;
    const expression *e = expression_at(s, d);
    if (e->op == SIZE_SYMBOL)
        return allowed[e->a] ? -1 : (int)e->a;
    int found = size_find_symbol_outside(s, e->a, allowed);
    return found >= 0 ? found : size_find_symbol_outside(s, e->b, allowed);
}

/* How tightly an operator holds its operands. A quotient inside a product is always bracketed. */
enum { LEVEL_OR, LEVEL_AND, LEVEL_COMPARE, LEVEL_SUM, LEVEL_QUOTIENT, LEVEL_PRODUCT, LEVEL_ATOM };

static const struct {
    const char *before, *between, *after;
    int level, left_level, right_level;
} spellings[SIZE_OP_COUNT] = {
    [SIZE_ADD] = {"", " + ", "", LEVEL_SUM, LEVEL_SUM, LEVEL_QUOTIENT},
    [SIZE_SUB] = {"", " - ", "", LEVEL_SUM, LEVEL_SUM, LEVEL_QUOTIENT},
    [SIZE_MUL] = {"", "*", "", LEVEL_PRODUCT, LEVEL_PRODUCT, LEVEL_PRODUCT},
    [SIZE_DIV] = {"", " // ", "", LEVEL_QUOTIENT, LEVEL_PRODUCT, LEVEL_ATOM},
    [SIZE_MOD] = {"", " % ", "", LEVEL_QUOTIENT, LEVEL_PRODUCT, LEVEL_ATOM},
    [SIZE_MIN] = {"min(", ", ", ")", LEVEL_ATOM, LEVEL_OR, LEVEL_OR},
    [SIZE_LARGER] = {"max(", ", ", ")", LEVEL_ATOM, LEVEL_OR, LEVEL_OR},
    [SIZE_EQ] = {"", " == ", "", LEVEL_COMPARE, LEVEL_SUM, LEVEL_SUM},
    [SIZE_LT] = {"", " < ", "", LEVEL_COMPARE, LEVEL_SUM, LEVEL_SUM},
    [SIZE_LE] = {"", " <= ", "", LEVEL_COMPARE, LEVEL_SUM, LEVEL_SUM},
    [SIZE_AND] = {"", " && ", "", LEVEL_AND, LEVEL_AND, LEVEL_COMPARE},
    [SIZE_OR] = {"", " || ", "", LEVEL_OR, LEVEL_OR, LEVEL_AND},
    /* Only an equality is ever negated, and it is printed with that one's operands. */
    [SIZE_NOT] = {"", " != ", "", LEVEL_COMPARE, LEVEL_SUM, LEVEL_SUM},
};

static void print_at_level(const sizes *s, dim d, int level, text *out) {
    if (dim_is_number(d)) {
        text_append(out, "%" PRId64, d);
        return;
    }
    const expression *e = expression_at(s, d);
    size_op op = e->op;
    if (op == SIZE_SYMBOL) {
        text_append(out, "%s", s->symbols[e->a].label);
        return;
    }
    if (op == SIZE_NOT)
        e = expression_at(s, e->a);
    bool mirrored = op == SIZE_LE && dim_is_number(e->a); /* n >= 5 reads better than 5 <= n */
    bool bracketed = spellings[op].level < level || (e->opaque && level > LEVEL_OR);
    text_append(out, "%s%s", bracketed ? "(" : "", spellings[op].before);
    print_at_level(s, mirrored ? e->b : e->a, spellings[op].left_level, out);
    text_append(out, "%s", mirrored ? " >= " : spellings[op].between);
    print_at_level(s, mirrored ? e->a : e->b, e->opaque ? LEVEL_ATOM : spellings[op].right_level,
                   out);
    text_append(out, "%s%s", spellings[op].after, bracketed ? ")" : "");
}

void size_print(const sizes *s, dim d, text *out) {
    if (size_is_valid(s, d))
        print_at_level(s, d, LEVEL_OR, out);
    else
        text_append(out, "?");
}
