/* The algebra of sizes: what it simplifies, and that it never changes a value. */
#include "support.h"

#include <stdio.h>
#include <string.h>

/* `a`, `b` and `c` are at least 1, `z` may be 0, and `u` is found at run time. */
static graph *graph_with(const char *guards, const char *size) {
    char source[1024];
    (void)snprintf(
        source, sizeof source,
        "symbol u runtime\nsymbol a min 1\nsymbol b min 1\nsymbol c min 1\nsymbol z\n%s\n"
        "%%seed = input i64[]\nbind(%%seed; u)\niota(1, %s, 1)",
        guards, size);
    return parse_graph(source);
}

static const struct {
    const char *guards, *size, *simplified;
} simplifications[] = {
    {"", "(a + b)*(a - b) + b*b", "a*a"},
    {"", "b*3*a - 2 + 5", "3*a*b + 3"},
    {"", "a*b*384 // (a*384)", "b"},
    {"", "z*b // z", "b*z // z"},
    {"", "768*a*(b + 1) // (768*b + 768)", "a"},
    {"", "2*a*b // (4*a)", "b // 2"},
    {"", "(2*a + 4) // 2", "a + 2"},
    {"", "(((a - 1) // 2 + 1 - 1) // 2 + 1 - 1) // 2 + 1", "(a + 7) // 8"},
    {"", "(6*a + b + 13) % 3", "(b + 1) % 3"},
    {"", "(a + (7 - a % 7) % 7) % 7", "0"},
    {"", "a*b % a", "0"},
    {"", "a*b - a >= 0", "1"},
    {"", "a*z >= z", "1"},
    {"", "a*z >= a", "z >= 1"},
    {"", "(a + 1) // 2 <= a", "1"},
    {"", "2*((a + 1) // 2 - 1) < a", "1"},
    {"", "a - a % 4 >= 0", "1"},
    {"", "z % a < a", "1"},
    {"", "min(a, 512) <= a", "1"},
    {"", "min(a, 9223372036854775807)", "a"},
    {"", "a + 5 < 9223372036854775807 && 0", "0"},
    {"", "max(a - 1, 0)", "a - 1"},
    {"", "min(a, 512) == a", "a <= 512"},
    {"", "2*a == 7", "0"},
    {"", "4611686018427387904*(3*a)", "4611686018427387904*(3*a)"},
    {"", "a*b == a*c", "b == c"},
    {"", "7*(a // 7) == a", "a % 7 == 0"},
    {"", "a < b || a >= b", "1"},
    {"require a <= 512", "min(a, 512)", "a"},
    {"require a + b <= 512", "min(a + b, 512) - b", "a"},
    {"require a != 1", "a >= 2", "1"},
    {"require a != b", "b == a", "0"},
    {"require a*z != 0", "max(z, 1)", "z"},
    {"require (a + 1) // 2 >= 3", "a > 4", "1"},
    {"require a % 7 == 0 && b % 7 == 0", "49*(a // 7)*(b // 7)", "a*b"},
    {"require a == 4", "a*b", "4*b"},
    {"require a == b", "b + 1", "a + 1"},
    {"require a + b == c", "c - b", "a"},
    {"require b <= 8\nrequire a == b", "min(a, 8)", "a"},
    {"require c % 2 == 0\nrequire c == a", "a % 2", "0"},
    {"require a == u", "a + u", "2*a"},
    /* That guard is checked only once `u` is bound, too late for nodes that use `a` alone. */
    {"require u <= 8\nrequire a == u", "a <= 8", "a <= 8"},
};

static void sizes_take_their_simplest_form(void **state) {
    (void)state;
    for (int i = 0; i < COUNT_OF(simplifications); i++) {
        graph *g = graph_with(simplifications[i].guards, simplifications[i].size);
        text out = {0};
        size_print(g->sizes, g->nodes[2]->is.attrs[1], &out);
        if (strcmp(out.chars, simplifications[i].simplified) != 0)
            fail_msg("%s is %s, not %s", simplifications[i].size, out.chars,
                     simplifications[i].simplified);
        text_free(&out);
        graph_destroy(g);
    }
}

static dim new_symbol(sizes *s, int64_t min, int64_t max, int64_t hint) {
    return size_symbol(s, (symbol){.min = min, .max = max, .hint = hint});
}

static void a_decision_follows_the_hints_and_is_guarded_once(void **state) {
    (void)state;
    sizes *s = sizes_create();
    dim a = new_symbol(s, 0, INT64_MAX, 8);
    dim b = new_symbol(s, 0, INT64_MAX, 8);
    dim is_one = size_apply(s, SIZE_EQ, a, 1);
    dim equal = size_apply(s, SIZE_EQ, a, b);
    for (int round = 0; round < 2; round++) {
        assert_false(size_decide(s, is_one, NULL));
        assert_true(size_decide(s, equal, NULL));
        assert_int_equal(sizes_guard_count(s), 2);
    }
    assert_true(size_equal(s, a, b));

    int64_t holds = 0;
    assert_true(size_evaluate(s, sizes_guard(s, 0), (int64_t[]){1, 1}, &holds) && !holds);
    assert_true(size_evaluate(s, sizes_guard(s, 1), (int64_t[]){3, 4}, &holds) && !holds);
    assert_false(size_evaluate(s, sizes_guard(s, 1), (int64_t[]){3, UNBOUND}, &holds));
    assert_int_equal(size_symbol_index(s, b), 1);
    sizes_release(s);
}

static void a_clone_learns_by_itself(void **state) {
    (void)state;
    sizes *s = sizes_create();
    dim a = size_symbol(s, (symbol){"batch size", 0, 9, 3, false});
    sizes *copy = sizes_clone(s);
    assert_true(size_decide(copy, size_apply(copy, SIZE_EQ, a, 3), NULL));
    assert_int_equal(size_simplify(copy, a), 3);
    assert_int_equal(size_simplify(s, a), a);
    sizes_release(s);
    assert_string_equal(sizes_symbol(copy, 0)->name, "batch size");
    assert_string_equal(sizes_symbol_label(copy, 0), "batch_size");
    sizes_release(copy);
}

static void a_failure_is_remembered_until_it_is_taken(void **state) {
    (void)state;
    sizes *s = sizes_create();
    dim a = new_symbol(s, 1, INT64_MAX, NO_HINT);
    size_apply(s, SIZE_DIV, a, 0);
    assert_int_equal(size_apply(s, SIZE_ADD, 1, 2), 0);
    assert_fails(sizes_take_error(s), RUSH_ARITHMETIC_ERROR, "zero");
    size_apply(s, SIZE_MUL, INT64_MAX, 2);
    assert_fails(sizes_take_error(s), RUSH_INVALID, "overflows");
    size_apply(s, SIZE_ADD, DIM_LOWEST - 1, 2);
    assert_fails(sizes_take_error(s), RUSH_INVALID, "another graph");
    new_symbol(s, 2, 4, 5);
    assert_fails(sizes_take_error(s), RUSH_INVALID, "hint");

    dim grown = a;
    for (int i = 0; i < 100; i++)
        grown = size_apply(s, SIZE_DIV, size_apply(s, SIZE_MUL, grown, grown), 3);
    assert_fails(sizes_take_error(s), RUSH_UNSUPPORTED, "too complex");
    assert_int_equal(size_apply(s, SIZE_SUB, a, a), 0);
    assert_ok(sizes_take_error(s));
    sizes_release(s);
}

static void sums_and_products_past_the_canonical_limits_stay_exact(void **state) {
    (void)state;
    enum { COUNT = 150 };
    sizes *s = sizes_create();
    int64_t values[COUNT];
    dim sum = 0;
    dim product = 1;
    for (int i = 0; i < COUNT; i++) {
        values[i] = i;
        dim next = new_symbol(s, 0, INT64_MAX, NO_HINT);
        sum = size_apply(s, SIZE_ADD, sum, next);
        product = size_apply(s, SIZE_MUL, product, i < 20 ? size_apply(s, SIZE_ADD, next, 1) : 1);
    }
    assert_ok(sizes_take_error(s));
    int64_t result = 0;
    assert_true(size_evaluate(s, sum, values, &result));
    assert_int_equal(result, COUNT * (COUNT - 1) / 2);
    assert_true(size_evaluate(s, product, values, &result));
    assert_int_equal(result, 2432902008176640000); /* 20! */
    assert_int_equal(size_apply(s, SIZE_LT, 0, product), 1);
    sizes_release(s);
}

enum { SYMBOLS = 3, POINTS = 48, POOL = 40 };

/* A size, with its value at each point as plain integers give it. Point 0 is the hints. */
typedef struct tracked {
    dim size;
    int64_t at[POINTS];
    bool defined[POINTS];
} tracked;

typedef struct trial {
    sizes *sizes;
    int64_t points[POINTS][SYMBOLS];
    tracked pool[POOL];
    int count;
} trial;

static int64_t floored(int64_t a, int64_t b) {
    int64_t q = a / b;
    return q * b != a && (a < 0) != (b < 0) ? q - 1 : q;
}

static int64_t compute(size_op op, int64_t a, int64_t b) {
    int64_t q = b ? floored(a, b) : 0;
    const int64_t results[SIZE_OP_COUNT] = {a + b,         a - b,         a * b,  q,     a - q * b,
                                            a < b ? a : b, a < b ? b : a, a == b, a < b, a <= b,
                                            a && b,        a || b,        !a};
    return results[op];
}

static void start_trial(trial *t, rng *r) {
    *t = (trial){.sizes = sizes_create()};
    for (int i = 0; i < SYMBOLS; i++) {
        int64_t min = rng_int(r, 0, 2);
        bool bounded = rng_int(r, 0, 2) == 0;
        tracked *x = &t->pool[t->count++];
        for (int k = 0; k < POINTS; k++) {
            bool as_hinted = k > 0 && rng_int(r, 0, 2) == 0;
            x->at[k] = as_hinted ? x->at[0] : rng_int(r, min, bounded || k < POINTS / 2 ? 6 : 40);
            x->defined[k] = true;
            t->points[k][i] = x->at[k];
        }
        x->size = new_symbol(t->sizes, min, bounded ? 6 : INT64_MAX, x->at[0]);
    }
}

static tracked pick(const trial *t, rng *r, bool number) {
    if (!number)
        return t->pool[rng_int(r, 0, t->count - 1)];
    tracked x = {.size = rng_int(r, -3, 8)};
    for (int k = 0; k < POINTS; k++) {
        x.at[k] = x.size;
        x.defined[k] = true;
    }
    return x;
}

static bool guards_hold(const trial *t, int point) {
    for (int i = 0; i < sizes_guard_count(t->sizes); i++) {
        int64_t holds = 0;
        if (!size_evaluate(t->sizes, sizes_guard(t->sizes, i), t->points[point], &holds) || !holds)
            return false;
    }
    return true;
}

/* Wherever the guards hold, the size has the value that it should. */
static void check_tracked(const trial *t, const tracked *x, dim d, uint64_t seed) {
    assert_true(guards_hold(t, 0));
    for (int k = 0; k < POINTS; k++) {
        int64_t got = 0;
        if (!x->defined[k] || !guards_hold(t, k) ||
            (size_evaluate(t->sizes, d, t->points[k], &got) && got == x->at[k]))
            continue;
        text out = {0};
        size_print(t->sizes, d, &out);
        fail_msg("seed %d, point %d: %s is %lld, not %lld", (int)seed, k, out.chars, (long long)got,
                 (long long)x->at[k]);
    }
}

static void grow_trial(trial *t, rng *r, uint64_t seed) {
    size_op op = (size_op)rng_int(r, 0, rng_int(r, 0, 2) ? SIZE_LARGER : SIZE_NOT);
    tracked a = pick(t, r, rng_int(r, 0, 9) == 0);
    tracked b = pick(t, r, rng_int(r, 0, 1) == 0);
    tracked x = {0};
    for (int k = 0; k < POINTS; k++) {
        x.at[k] = compute(op, a.at[k], b.at[k]);
        x.defined[k] = a.defined[k] && b.defined[k] && (b.at[k] || op < SIZE_DIV || op > SIZE_MOD);
        if (x.at[k] > 1000000 || x.at[k] < -1000000 || !x.defined[0])
            return;
    }
    x.size = size_apply(t->sizes, op, a.size, b.size);
    check_tracked(t, &x, x.size, seed);
    if (op >= SIZE_EQ && rng_int(r, 0, 2) == 0) {
        assert_int_equal(size_decide(t->sizes, x.size, NULL), x.at[0]);
        check_tracked(t, &x, x.at[0], seed);
    }
    assert_ok(sizes_take_error(t->sizes));
    if (!dim_is_number(x.size))
        t->pool[t->count++] = x;
}

static void random_sizes_keep_their_values_under_random_guards(void **state) {
    (void)state;
    static trial t;
    for (uint64_t seed = 0; seed < 1000; seed++) {
        rng r = {seed};
        start_trial(&t, &r);
        for (int i = SYMBOLS; i < POOL; i++)
            grow_trial(&t, &r, seed);
        for (int i = 0; i < t.count; i++)
            check_tracked(&t, &t.pool[i], size_simplify(t.sizes, t.pool[i].size), seed);
        sizes_release(t.sizes);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(sizes_take_their_simplest_form),
        cmocka_unit_test(a_decision_follows_the_hints_and_is_guarded_once),
        cmocka_unit_test(a_clone_learns_by_itself),
        cmocka_unit_test(a_failure_is_remembered_until_it_is_taken),
        cmocka_unit_test(sums_and_products_past_the_canonical_limits_stay_exact),
        cmocka_unit_test(random_sizes_keep_their_values_under_random_guards),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
