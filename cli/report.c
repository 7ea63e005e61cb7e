/* Writes JSON values, and names and types as people read them. */
#include "report.h"

#include "base/tensor.h"
#include "engine/json.h"

#include <inttypes.h>
#include <math.h>
#include <string.h>

static void put_key(text *out, const char *key) {
    if (out->length > 0 && !strchr("{[", out->chars[out->length - 1]))
        text_append(out, ", ");
    if (key) {
        json_append_string(out, key);
        text_append(out, ": ");
    }
}

void put_open(text *out, const char *key, char bracket) {
    put_key(out, key);
    text_append(out, "%c", bracket);
}

void put_close(text *out, char bracket) {
    text_append(out, "%c", bracket);
}

void put_string(text *out, const char *key, const char *string) {
    put_key(out, key);
    json_append_string(out, string);
}

void put_integer(text *out, const char *key, int64_t x) {
    put_key(out, key);
    text_append(out, "%" PRId64, x);
}

void put_real(text *out, const char *key, double x) {
    put_key(out, key);
    if (isfinite(x))
        text_append(out, "%.6g", x);
    else
        text_append(out, "null");
}

void put_word(text *out, const char *key, const char *word) {
    put_key(out, key);
    text_append(out, "%s", word);
}

static void append_size(text *out, const rush_graph *g, rush_size size, bool is_json) {
    char *expression = NULL;
    if (size >= 0)
        text_append(out, "%" PRId64, size);
    else if (rush_size_print(g, size, &expression) != RUSH_OK)
        out->failed = true;
    else if (is_json)
        json_append_string(out, expression);
    else
        show_string(out, expression);
    rush_text_destroy(expression);
}

static void append_shape(text *out, const rush_graph *g, const rush_spec *spec, bool is_json) {
    text_append(out, "[");
    for (int axis = 0; axis < spec->rank; axis++) {
        text_append(out, "%s", axis > 0 ? ", " : "");
        append_size(out, g, spec->shape[axis], is_json);
    }
    text_append(out, "]");
}

void put_spec(text *out, const rush_graph *g, const rush_spec *spec) {
    put_string(out, "name", spec->name);
    put_string(out, "dtype", dtype_name(spec->dtype));
    put_key(out, "shape");
    append_shape(out, g, spec, true);
}

void put_hosts(text *out, const rush_engine *e) {
    const char *name = NULL;
    put_open(out, "hosts", '[');
    for (size_t id = 0; rush_engine_host_at(e, id, &name, NULL) == RUSH_OK; id++)
        put_string(out, NULL, name);
    put_close(out, ']');
}

void show_string(text *out, const char *string) {
    for (const unsigned char *at = (const unsigned char *)string; *at; at++) {
        bool is_upper_control = at[0] == 0xc2 && at[1] >= 0x80 && at[1] < 0xa0; /* in UTF-8 */
        at += is_upper_control;
        if (*at == '\n')
            text_append(out, "\\n");
        else if (is_upper_control || *at < ' ' || *at == 0x7f)
            text_append(out, "\\x%02x", *at);
        else
            text_append(out, "%c", *at);
    }
}

void show_label(text *out, const char *name, size_t width) {
    enum { WIDTH_MAX = 40 };
    size_t column = width < WIDTH_MAX ? width : WIDTH_MAX, length = strlen(name);
    text_append(out, "  ");
    show_string(out, name);
    text_append(out, "%*s  ", length < column ? (int)(column - length) : 0, "");
}

void show_type(text *out, const rush_graph *g, const rush_spec *spec) {
    text_append(out, "%s", dtype_name(spec->dtype));
    append_shape(out, g, spec, false);
}

void show_bytes(text *out, int64_t bytes) {
    static const char prefixes[] = "kMGTPE";
    if (bytes < 1000) {
        text_append(out, "%" PRId64 " bytes", bytes);
        return;
    }
    double amount = (double)bytes / 1000;
    int prefix = 0;
    for (; amount >= 1000; prefix++)
        amount /= 1000;
    text_append(out, "%.1f %cB", amount, prefixes[prefix]);
}
