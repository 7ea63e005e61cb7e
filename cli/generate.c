/* Chooses the dynamic sizes, and fills the inputs that no file gave. */
#include "generate.h"

#include "base/memory.h"
#include "ragged.h"

#include <inttypes.h>
#include <math.h>
#include <string.h>

enum { UNCHOSEN = -1, PROBE = 1009 };

typedef struct choices {
    const rush_graph *graph;
    size_t count;
    rush_symbol *symbols;
    int64_t *values;   /* by symbol, as the next two are */
    int64_t *probe;    /* zeros, between the calls of find_symbol */
    bool *is_on_input; /* stands alone in an input's shape */
} choices;

static bool can_be_chosen(const rush_symbol *symbol) {
    return !(symbol->flags & RUSH_SYMBOL_RUN_TIME);
}

static outcome refuse_unknown(const choices *c, const char *word, size_t length) {
    text names = {0};
    for (size_t i = 0; i < c->count; i++) {
        if (can_be_chosen(&c->symbols[i]))
            text_append(&names, "%s%s", names.length ? ", " : "", c->symbols[i].name);
    }
    fail(RUSH_INVALID, "--size %s: the engine has no dynamic size '%.*s'; it has %s", word,
         (int)length, word, names.length ? text_chars(&names) : "none");
    text_free(&names);
    return BAD_USAGE;
}

static outcome choose_as_asked(choices *c, const char *word) {
    const char *cut = strrchr(word, '=');
    uint64_t size = 0;
    if (!cut || !parse_natural(cut + 1, &size))
        return REFUSE(BAD_USAGE, "--size takes NAME=N with a whole number, not '%s'", word);
    size_t length = (size_t)(cut - word);
    for (size_t i = 0; i < c->count; i++) {
        const rush_symbol *symbol = &c->symbols[i];
        if (!can_be_chosen(symbol) || strlen(symbol->name) != length ||
            memcmp(symbol->name, word, length) != 0)
            continue;
        if (c->values[i] != UNCHOSEN)
            return REFUSE(BAD_USAGE, "--size %s is given twice", symbol->name);
        if (size < (uint64_t)symbol->min || size > (uint64_t)symbol->max)
            return REFUSE(BAD_INPUT, "--size %s: the engine takes %s from %" PRId64 " to %" PRId64,
                          word, symbol->name, symbol->min, symbol->max);
        c->values[i] = (int64_t)size;
        return DONE;
    }
    return refuse_unknown(c, word, length);
}

static outcome choose_as_given(choices *c, const input *in) {
    for (int axis = 0; axis < in->spec.rank; axis++) {
        int64_t size = in->value.layout.shape[axis];
        for (size_t i = 0; i < c->count; i++) {
            if (c->symbols[i].size != in->spec.shape[axis])
                continue;
            if (c->values[i] != UNCHOSEN && c->values[i] != size)
                return REFUSE(BAD_INPUT,
                              "%s: the input '%s' makes %s %" PRId64 ", but it is already %" PRId64,
                              in->path, in->spec.name, c->symbols[i].name, size, c->values[i]);
            c->values[i] = size;
        }
    }
    return DONE;
}

static int64_t usual_value(const rush_symbol *symbol) {
    int64_t least = symbol->min == 0 && symbol->max > 0 ? 1 : symbol->min;
    return symbol->example >= 0 ? symbol->example : least;
}

/* The symbol that is this size less `extra`, or else the count of symbols. */
static size_t find_symbol(const choices *c, rush_size size, int64_t extra) {
    for (size_t i = 0; i < c->count; i++) {
        int64_t found = 0;
        c->probe[i] = PROBE;
        status code = rush_size_evaluate(c->graph, size, c->probe, c->count, &found);
        c->probe[i] = 0;
        if (size < 0 && code == RUSH_OK && found == PROBE + extra)
            return i;
    }
    return c->count;
}

/* The rows of a usual example. A graph that was batched after it was traced knows no example of
 * its rows, but still has the symbol of one example's length. */
static double usual_rows(const choices *c, size_t rows, size_t examples, size_t axis_count) {
    if (c->symbols[rows].example >= 0 && c->symbols[examples].example > 0)
        return (double)c->symbols[rows].example / (double)c->symbols[examples].example;
    for (size_t i = 0; i < c->count; i++) {
        if (i == rows || i == examples || !can_be_chosen(&c->symbols[i]) || c->is_on_input[i])
            continue;
        int64_t length = c->values[i] == UNCHOSEN ? usual_value(&c->symbols[i]) : c->values[i];
        return pow((double)length, (double)axis_count);
    }
    return 1;
}

/* The rows of a ragged batch follow from its offsets, or else from its count of examples. */
static void choose_for_batch(choices *c, const input *values, size_t axis_count) {
    const input *offsets = values + 1;
    size_t rows = find_symbol(c, values->spec.shape[0], 0);
    size_t examples = find_symbol(c, offsets->spec.shape[0], 1);
    if (rows == c->count || examples == c->count)
        return;
    if (c->values[examples] == UNCHOSEN && offsets->value.data)
        c->values[examples] = offsets->value.layout.shape[0] - 1;
    if (c->values[examples] == UNCHOSEN)
        c->values[examples] = usual_value(&c->symbols[examples]);
    if (c->values[rows] == UNCHOSEN)
        c->values[rows] = ragged_rows(offsets, axis_count);
    if (c->values[rows] != UNCHOSEN)
        return;
    double each = usual_rows(c, rows, examples, axis_count);
    if (axis_count > 1)
        each = pow(round(pow(each, 1 / (double)axis_count)), (double)axis_count);
    c->values[rows] = llround(fmin(each * (double)c->values[examples], 0x1p62));
}

static void mark_input_symbols(choices *c, const rush_spec *spec) {
    for (int axis = 0; axis < spec->rank; axis++) {
        for (size_t i = 0; i < c->count; i++)
            c->is_on_input[i] = c->is_on_input[i] || c->symbols[i].size == spec->shape[axis];
    }
}

static outcome choose_sizes(const request *asked, const inputs *all, choices *c) {
    for (size_t i = 0; i < c->count; i++) {
        ATTEMPT(blame(rush_graph_symbol_at(c->graph, i, &c->symbols[i]), BAD_ENGINE));
        c->values[i] = UNCHOSEN;
    }
    const option_values *sizes = &asked->options[OPTION_SIZE];
    for (size_t i = 0; i < sizes->count; i++)
        ATTEMPT(choose_as_asked(c, sizes->words[i]));
    for (size_t i = 0; i < all->count; i++) {
        if (all->items[i].value.data)
            ATTEMPT(choose_as_given(c, &all->items[i]));
        mark_input_symbols(c, &all->items[i].spec);
    }
    for (size_t i = 0; i < all->count; i++) {
        size_t axis_count = ragged_axis_count(all, i);
        if (axis_count > 0)
            choose_for_batch(c, &all->items[i], axis_count);
    }
    for (size_t i = 0; i < c->count; i++) {
        if (c->values[i] == UNCHOSEN)
            c->values[i] = usual_value(&c->symbols[i]);
    }
    return DONE;
}

/* Floats are spread over [0, 1). The others are 1, which is a token, a mask that hides nothing, a
 * divisor, and an index into nearly anything. */
static void fill(const tensor *t, uint64_t seed) {
    dtype type = t->layout.dtype;
    char *element = t->data;
    for (int64_t left = layout_count(&t->layout); left > 0; left--, element += dtype_size(type)) {
        seed = seed * 6364136223846793005U + 1442695040888963407U; /* Knuth's MMIX generator */
        element_from_double(element, type,
                            dtype_is_float(type) ? (double)(seed >> 40) * 0x1p-24 : 1);
    }
}

static outcome generate(const choices *c, inputs *all, size_t index) {
    const rush_spec *spec = &all->items[index].spec;
    int64_t shape[RANK_MAX] = {0};
    for (int axis = 0; axis < spec->rank; axis++) {
        status code =
            rush_size_evaluate(c->graph, spec->shape[axis], c->values, c->count, &shape[axis]);
        if (code != RUSH_OK || shape[axis] < 0)
            return REFUSE(BAD_INPUT, "these sizes give the input '%s' no valid shape", spec->name);
    }
    tensor made = {.layout = layout_dense(spec->dtype, spec->rank, shape, NULL)};
    size_t bytes = 0;
    ATTEMPT(blame(layout_bytes(&made.layout, &bytes), OUT_OF_MEMORY));
    made.data = data_new(bytes);
    if (!made.data)
        return OUT_OF_MEMORY;
    fill(&made, index);
    inputs_set(all, index, &made);
    return DONE;
}

outcome generate_inputs(const request *asked, const rush_engine *e, inputs *all) {
    choices c = {.graph = rush_engine_graph(e)};
    c.count = rush_graph_symbol_count(c.graph);
    c.symbols = memory_new(c.count, sizeof *c.symbols);
    c.values = memory_new(c.count, sizeof *c.values);
    c.probe = memory_new(c.count, sizeof *c.probe);
    c.is_on_input = memory_new(c.count, sizeof *c.is_on_input);
    bool has_memory = c.symbols && c.values && c.probe && c.is_on_input;
    outcome code = has_memory ? choose_sizes(asked, all, &c) : OUT_OF_MEMORY;
    for (size_t i = 0; code == DONE && i < all->count; i++) {
        if (!all->items[i].value.data)
            code = generate(&c, all, i);
    }
    for (size_t i = 0; code == DONE && i < all->count; i++) {
        size_t axis_count = ragged_axis_count(all, i);
        if (axis_count > 0)
            ragged_share_rows(&all->items[i], axis_count);
    }
    memory_free(c.is_on_input);
    memory_free(c.probe);
    memory_free(c.symbols);
    memory_free(c.values);
    return code;
}
