/* Elements and enumerations as words. */
#include "ir/text/spelling.h"

#include <errno.h>
#include <inttypes.h>
#include <locale.h>
#include <math.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#ifdef __APPLE__
#include <xlocale.h>
#endif

enum { WORD_MAX = 128 };

/* A NaN other than the usual one is written as this, then its bits in hexadecimal. */
static const char nan_prefix[] = "nan_0x";

static locale_t plain_locale;

static void make_plain_locale(void) {
    plain_locale = newlocale(LC_ALL_MASK, "C", (locale_t)0);
}

/* Makes the decimal mark a point on this thread, and gives the locale to put back. */
static locale_t use_plain_locale(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, make_plain_locale);
    return uselocale(plain_locale);
}

/* The integer dtype as wide as a float one. */
static dtype bits_dtype(dtype t) {
    if (t == RUSH_F64)
        return RUSH_I64;
    return t == RUSH_F32 ? RUSH_I32 : RUSH_I16;
}

static uint64_t width_mask(dtype t) {
    return UINT64_MAX >> (64 - 8 * dtype_size(t));
}

static bool parse_nan(const char *digits, dtype t, void *element) {
    char *end = NULL;
    uint64_t bits = strtoull(digits, &end, 16);
    element_from_int(element, bits_dtype(t), (int64_t)bits);
    return !*end && errno == 0 && bits <= width_mask(t) && isnan(element_as_double(element, t));
}

static bool parse_real(const char *word, dtype t, void *element) {
    if (strncmp(word, nan_prefix, strlen(nan_prefix)) == 0)
        return parse_nan(word + strlen(nan_prefix), t, element);
    char *end = NULL;
    locale_t outer = use_plain_locale();
    /* Going through a double would round twice. */
    double x = t == RUSH_F64 ? strtod(word, &end) : strtof(word, &end);
    bool says_infinity = isinf(x) && errno != ERANGE;
    uselocale(outer);
    element_from_double(element, t, x);
    return !*end && (says_infinity || !isinf(element_as_double(element, t)));
}

static bool parse_integer(const char *word, dtype t, void *element) {
    if (t == RUSH_BOOL && (strcmp(word, "true") == 0 || strcmp(word, "false") == 0)) {
        element_from_int(element, t, *word == 't');
        return true;
    }
    char *end = NULL;
    int64_t x = strtoll(word, &end, 10);
    element_from_int(element, t, x);
    return !*end && errno == 0 && element_as_int(element, t) == x;
}

bool element_parse(const char *word, size_t length, dtype t, void *element) {
    char terminated[WORD_MAX];
    if (length == 0 || length >= sizeof terminated)
        return false;
    memcpy(terminated, word, length);
    terminated[length] = '\0';
    errno = 0;
    return (dtype_is_float(t) ? parse_real : parse_integer)(terminated, t, element);
}

static bool reads_back(const char *word, const void *element, dtype t) {
    union {
        int64_t integer;
        double real;
    } again = {0};
    return element_parse(word, strlen(word), t, &again) &&
           memcmp(&again, element, dtype_size(t)) == 0;
}

static void print_real(const void *element, dtype t, text *out) {
    static const int fewest_digits[DTYPE_COUNT] = {
        [RUSH_F16] = 3, [RUSH_BF16] = 2, [RUSH_F32] = 6, [RUSH_F64] = 15};
    enum { MOST_DIGITS = 17 };
    double x = element_as_double(element, t);
    char word[WORD_MAX];
    for (int digits = fewest_digits[t]; digits <= MOST_DIGITS; digits++) {
        locale_t outer = use_plain_locale();
        (void)snprintf(word, sizeof word, "%.*g", digits, x);
        uselocale(outer);
        if (reads_back(word, element, t)) {
            text_append(out, "%s", word);
            return;
        }
    }
    uint64_t bits = (uint64_t)element_as_int(element, bits_dtype(t)) & width_mask(t);
    text_append(out, "%s%" PRIx64, nan_prefix, bits);
}

void element_print(const void *element, dtype t, text *out) {
    if (dtype_is_float(t))
        print_real(element, t, out);
    else if (t == RUSH_BOOL)
        text_append(out, "%s", element_as_int(element, t) ? "true" : "false");
    else
        text_append(out, "%" PRId64, element_as_int(element, t));
}

const char *attribute_word(opcode op, int attr, int64_t number) {
    static const char *const scatter_modes[] = {"set", "add", "mul", "min", "max"};
    static const char *const resize_modes[] = {"nearest", "nearest_exact", "linear", "cubic"};
    if (number < 0)
        return NULL;
    if (((op == OP_CAST || op == OP_MATMUL) && attr == 0) ||
        (op_table[op].family == FAMILY_RANDOM && attr == 1))
        return number < DTYPE_COUNT ? dtype_name((dtype)number) : NULL;
    if ((op == OP_SCATTER && attr == 1) ||
        ((op == OP_SEGMENT_REDUCE || op == OP_SEGMENT_SCAN) && attr == SEGMENT_MODE))
        return number <= SCATTER_MAX ? scatter_modes[number] : NULL;
    if (op == OP_RESIZE && attr == RESIZE_MODE)
        return number <= RESIZE_CUBIC ? resize_modes[number] : NULL;
    return NULL;
}
