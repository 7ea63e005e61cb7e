/* `rushlight info`: what an engine takes, gives and holds. */
#include "base/tensor.h"
#include "options.h"
#include "report.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

/* The functions that describe an engine fail only for an index out of range, so loops over its
 * lists end when they do. */
typedef status (*spec_getter)(const rush_engine *e, size_t index, rush_spec *result);

typedef struct totals {
    int64_t tensors, elements, bytes;
} totals;

static totals weigh(const rush_engine *e, dtype t) {
    totals sum = {0};
    rush_spec weight;
    for (size_t i = 0; rush_engine_weight_spec(e, i, &weight) == RUSH_OK; i++) {
        if (weight.dtype != t)
            continue;
        layout l = layout_dense(t, weight.rank, weight.shape, NULL);
        sum.tensors++;
        sum.elements += layout_count(&l);
    }
    sum.bytes = sum.elements * (int64_t)dtype_size(t);
    return sum;
}

static int64_t format_version(const rush_engine *e) {
    return strtoll(rush_engine_metadata_find(e, "rushlight.format"), NULL, 10);
}

static size_t wider(size_t width, const char *name) {
    return strlen(name) > width ? strlen(name) : width;
}

static void show_specs(const rush_engine *e, const char *title, spec_getter get, text *out) {
    rush_spec spec;
    size_t width = 0;
    for (size_t i = 0; get(e, i, &spec) == RUSH_OK; i++)
        width = wider(width, spec.name);
    for (size_t i = 0; get(e, i, &spec) == RUSH_OK; i++) {
        text_append(out, "%s", i == 0 ? title : "");
        show_label(out, spec.name, width);
        show_type(out, rush_engine_graph(e), &spec);
        text_append(out, "\n");
    }
}

static void show_sizes(const rush_graph *g, text *out) {
    rush_symbol symbol;
    size_t width = 0;
    for (size_t i = 0; rush_graph_symbol_at(g, i, &symbol) == RUSH_OK; i++)
        width = wider(width, symbol.name);
    for (size_t i = 0; rush_graph_symbol_at(g, i, &symbol) == RUSH_OK; i++) {
        text_append(out, "%s", i == 0 ? "\nSizes\n" : "");
        show_label(out, symbol.name, width);
        if (symbol.max == INT64_MAX)
            text_append(out, "%" PRId64 " or more", symbol.min);
        else
            text_append(out, "%" PRId64 " to %" PRId64, symbol.min, symbol.max);
        if (symbol.flags & RUSH_SYMBOL_RUN_TIME)
            text_append(out, ", found during the run");
        else if (symbol.example >= 0)
            text_append(out, ", traced at %" PRId64, symbol.example);
        text_append(out, "\n");
    }
}

static void show_weights(const rush_engine *e, text *out) {
    text_append(out, "%s", rush_engine_weight_count(e) > 0 ? "\nWeights\n" : "");
    for (dtype t = 0; t < (dtype)DTYPE_COUNT; t++) {
        totals sum = weigh(e, t);
        if (sum.tensors == 0)
            continue;
        show_label(out, dtype_name(t), 0);
        text_append(out, "%" PRId64 " element%s in %" PRId64 " tensor%s, ", sum.elements,
                    sum.elements == 1 ? "" : "s", sum.tensors, sum.tensors == 1 ? "" : "s");
        show_bytes(out, sum.bytes);
        text_append(out, "\n");
    }
}

static void show_hosts(const rush_engine *e, text *out) {
    const char *name = NULL;
    for (size_t id = 0; rush_engine_host_at(e, id, &name, NULL) == RUSH_OK; id++) {
        text_append(out, "%s  ", id == 0 ? "\nLeft to PyTorch\n" : "");
        show_string(out, name);
        text_append(out, "\n");
    }
}

/* A value may be a whole vocabulary. --json gives all of it. */
static void show_abridged(const char *value, text *out) {
    enum { SHOWN_MAX = 120 };
    char start[SHOWN_MAX + 1] = {0};
    size_t length = strnlen(value, SHOWN_MAX);
    while (length > 0 && (value[length] & 0xc0) == 0x80) /* within a character of UTF-8 */
        length--;
    memcpy(start, value, length);
    show_string(out, start);
    if (value[length])
        text_append(out, "... (%zu bytes)", strlen(value));
}

static void show_metadata(const rush_engine *e, text *out) {
    enum { ENTRIES_SHOWN = 20 };
    rush_metadata entry;
    size_t width = 0;
    for (size_t i = 0; i < ENTRIES_SHOWN && rush_engine_metadata_at(e, i, &entry) == RUSH_OK; i++)
        width = wider(width, entry.key);
    for (size_t i = 0; i < ENTRIES_SHOWN && rush_engine_metadata_at(e, i, &entry) == RUSH_OK; i++) {
        text_append(out, "%s", i == 0 ? "\nMetadata\n" : "");
        show_label(out, entry.key, width);
        show_abridged(entry.value, out);
        text_append(out, "\n");
    }
    size_t count = rush_engine_metadata_count(e);
    if (count > ENTRIES_SHOWN)
        text_append(out, "  ... and %zu more, which --json gives\n", count - ENTRIES_SHOWN);
}

static void show_engine(const char *path, const rush_engine *e, text *out) {
    show_string(out, path);
    text_append(out, ": an engine of format %" PRId64 "\n", format_version(e));
    show_specs(e, "\nInputs\n", rush_engine_input_spec, out);
    show_specs(e, "\nOutputs\n", rush_engine_output_spec, out);
    show_sizes(rush_engine_graph(e), out);
    show_weights(e, out);
    show_hosts(e, out);
    show_metadata(e, out);
}

static void put_specs(const rush_engine *e, const char *key, spec_getter get, text *out) {
    rush_spec spec;
    put_open(out, key, '[');
    for (size_t i = 0; get(e, i, &spec) == RUSH_OK; i++) {
        put_open(out, NULL, '{');
        put_spec(out, rush_engine_graph(e), &spec);
        put_close(out, '}');
    }
    put_close(out, ']');
}

static void put_unless(text *out, const char *key, int64_t x, int64_t unknown) {
    if (x == unknown)
        put_word(out, key, "null");
    else
        put_integer(out, key, x);
}

static void put_sizes(const rush_graph *g, text *out) {
    rush_symbol symbol;
    put_open(out, "sizes", '[');
    for (size_t i = 0; rush_graph_symbol_at(g, i, &symbol) == RUSH_OK; i++) {
        put_open(out, NULL, '{');
        put_string(out, "name", symbol.name);
        put_integer(out, "min", symbol.min);
        put_unless(out, "max", symbol.max, INT64_MAX);
        put_unless(out, "example", symbol.example, -1);
        put_word(out, "run_time", symbol.flags & RUSH_SYMBOL_RUN_TIME ? "true" : "false");
        put_close(out, '}');
    }
    put_close(out, ']');
}

static void put_engine(const rush_engine *e, text *out) {
    put_integer(out, "format", format_version(e));
    put_specs(e, "inputs", rush_engine_input_spec, out);
    put_specs(e, "outputs", rush_engine_output_spec, out);
    put_sizes(rush_engine_graph(e), out);
    put_specs(e, "weights", rush_engine_weight_spec, out);
    int64_t bytes = 0;
    for (dtype t = 0; t < (dtype)DTYPE_COUNT; t++)
        bytes += weigh(e, t).bytes;
    put_integer(out, "weight_bytes", bytes);
    put_hosts(out, e);

    rush_metadata entry;
    put_open(out, "metadata", '{');
    for (size_t i = 0; rush_engine_metadata_at(e, i, &entry) == RUSH_OK; i++)
        put_string(out, entry.key, entry.value);
    put_close(out, '}');
}

static outcome describe(const request *asked, const rush_engine *e, text *out) {
    if (is_given(asked, OPTION_JSON))
        put_engine(e, out);
    else
        show_engine(asked->engine, e, out);
    return DONE;
}

const command info_command = {
    .name = "info",
    .summary = "list the inputs, outputs, sizes, weights and metadata",
    .details =
        "Lists an engine's inputs and outputs, the ranges of its dynamic sizes, its weights,\n"
        "the operators that it leaves to PyTorch, and its metadata. Reads only the header.",
    .example = "rushlight info model.rush",
    .load_flags = RUSH_LOAD_DESCRIBE_ONLY,
    .act = describe,
};
