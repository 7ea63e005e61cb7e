/* Symbolic sizes: integer expressions over symbols, and the guards that tests of them leave. */
#ifndef RUSH_IR_SIZE_H
#define RUSH_IR_SIZE_H

#include "base/text.h"

#include <stdbool.h>

/* A number stands for itself. Values below DIM_LOWEST name an expression in a `sizes` table.
 * Expressions are interned as polynomials over symbols and irreducible terms, so two that are equal
 * by algebra are the same dim. A condition is a dim whose value is 0 or 1. */
typedef int64_t dim;

#define DIM_LOWEST (-((int64_t)1 << 62))

static inline bool dim_is_number(dim d) {
    return d >= DIM_LOWEST;
}

/* One table serves a graph, its regions, and every graph that a pass makes from it. It remembers
 * its first failure (no memory, overflow, a division by zero), after which results are 0. */
typedef struct sizes sizes;

sizes *sizes_create(void);
sizes *sizes_retain(sizes *s);
void sizes_release(sizes *s);

/* An independent copy in which every dim of `s` means the same. */
sizes *sizes_clone(const sizes *s);

bool sizes_failed(const sizes *s);

/* Returns the remembered failure, sets the thread's message to it, and forgets it. */
status sizes_take_error(sizes *s);

/* Whether `d` is a number or an expression of this table. */
bool size_is_valid(const sizes *s, dim d);

enum { NO_HINT = -1, SYMBOLS_MAX = 1 << 14 };

typedef struct symbol {
    const char *name; /* NULL for s0, s1, ... */
    int64_t min, max; /* inclusive, and never negative */
    int64_t hint;     /* the value while recording, or NO_HINT */
    bool at_run_time; /* bound by a node of the graph, and not before the run starts */
} symbol;

/* Symbols are numbered from 0 in the order of their making. */
dim size_symbol(sizes *s, symbol description);
int sizes_symbol_count(const sizes *s);
const symbol *sizes_symbol(const sizes *s, int index);

/* The size that is this symbol alone, even if a guard has tied it to another. */
dim sizes_symbol_size(const sizes *s, int index);

/* How the symbol is printed: its name, adjusted if that is no identifier or is not unique. */
const char *sizes_symbol_label(const sizes *s, int index);

/* For a symbol whose value is found only after it is made. False if it has a hint already, or if
 * this one lies outside its range. */
bool sizes_give_hint(sizes *s, int index, int64_t hint);

/* Makes a run-time symbol one that is given before the run, for a graph without its binder. */
void sizes_bind_at_start(sizes *s, int index);

/* The symbol's number if `d` is a lone symbol, or -1. */
int size_symbol_index(const sizes *s, dim d);

/* Division and remainder round towards minus infinity, as in Python. NOT ignores `b`. */
typedef enum size_op {
    SIZE_ADD,
    SIZE_SUB,
    SIZE_MUL,
    SIZE_DIV,
    SIZE_MOD,
    SIZE_MIN,
    SIZE_LARGER, /* the maximum; <stdint.h> owns the name SIZE_MAX */
    SIZE_EQ,
    SIZE_LT,
    SIZE_LE,
    SIZE_AND,
    SIZE_OR,
    SIZE_NOT,
    SIZE_OP_COUNT
} size_op;

/* An expression is one operator over two sizes. */
typedef struct size_parts {
    size_op op;
    dim a, b;
} size_parts;

/* False for a number or a lone symbol. */
bool size_split(const sizes *s, dim d, size_parts *parts);

/* Simplifies by algebra, by the symbols' ranges and by the guards so far: a condition that these
 * settle comes back as the number 0 or 1. */
dim size_apply(sizes *s, size_op op, dim a, dim b);

/* `d` rewritten under the guards so far, which may have tied a symbol to a number or another. */
dim size_simplify(sizes *s, dim d);

/* Whether algebra and the guards so far prove the two equal. Leaves no guard. */
bool size_equal(sizes *s, dim a, dim b);

/* Inclusive bounds on `d` under the guards so far. They may be wider than its true range. */
void size_bounds(sizes *s, dim d, int64_t *least, int64_t *most);

/* The value of `d` at the hints. False if one of its symbols has none. */
bool size_hint(const sizes *s, dim d, int64_t *hint);

/* The value of `d` if each atom of its polynomial were far above its hint, and no two alike. It
 * orders the strides that a size of 0 or 1 makes equal. */
double size_typical(const sizes *s, dim d);

/* Whether the condition holds at the hints, recording that answer as a guard unless it is already
 * settled. Without hints it is taken to hold, and so becomes a check for each run. `origin` is the
 * source line that asks, which is copied, or NULL. */
bool size_decide(sizes *s, dim condition, const char *origin);

/* The conditions, all true, under which the graphs over this table are valid. */
int sizes_guard_count(const sizes *s);
dim sizes_guard(const sizes *s, int index);
const char *sizes_guard_origin(const sizes *s, int index);

/* Drops the guards that read a symbol for which allowed[i] is false, for a graph that is run only
 * once they have been checked elsewhere. What they imply stays known. */
void sizes_keep_guards_within(sizes *s, const bool *allowed);

/* Drops the same guards, and forgets what only they implied. Nodes that were built before may rely
 * on that, so they must be built again. */
void sizes_forget_guards_outside(sizes *s, const bool *allowed);

/* If the guards have replaced this symbol by a size that reads one for which allowed[i] is false,
 * turns that round, and replaces the other. False if the size cannot be solved for it. */
bool sizes_untie_symbol(sizes *s, int index, const bool *allowed);

enum { UNBOUND = -1 };

/* Evaluates with one value for each symbol, without changing the table. False if a symbol that
 * `d` needs is UNBOUND, or the arithmetic overflows or divides by zero. */
bool size_evaluate(const sizes *s, dim d, const int64_t *symbols, int64_t *result);

/* Whether no symbol that `d` reads is UNBOUND. */
bool size_is_bound(const sizes *s, dim d, const int64_t *symbols);

/* The UNBOUND symbol that the value of `d` would settle, or -1. It must be the only one, and be
 * reached once, through sums and multiples alone: n in 2*n + 1, or in n + m once m is bound. */
int size_unknown(const sizes *s, dim d, const int64_t *symbols);

/* The value of that symbol at which `d` comes to `size`. False if no integer does. */
bool size_solve(const sizes *s, dim d, const int64_t *symbols, int64_t size, int64_t *solution);

bool size_reads_symbol(const sizes *s, dim d, int index);

/* Sets used[i] for each symbol that `d` reads. */
void size_mark_symbols(const sizes *s, dim d, bool *used);

/* The number of a symbol that `d` reads and for which allowed[i] is false, or -1. */
int size_find_symbol_outside(const sizes *s, dim d, const bool *allowed);

/* As the text form writes it. */
void size_print(const sizes *s, dim d, text *out);

#endif
