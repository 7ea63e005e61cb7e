/* JSON as RFC 8259 defines it: a strict reader, and what a writer needs beyond text_append. */
#ifndef RUSH_ENGINE_JSON_H
#define RUSH_ENGINE_JSON_H

#include "base/memory.h"
#include "base/text.h"

enum { JSON_DEPTH_MAX = 256, JSON_VALUES_MAX = 1 << 22 };

typedef enum json_kind {
    JSON_NULL,
    JSON_BOOL,
    JSON_NUMBER,
    JSON_STRING,
    JSON_ARRAY,
    JSON_OBJECT
} json_kind;

typedef struct json json;

struct json {
    json_kind kind;
    bool key_has_zero;        /* `key` is cut short by an escaped zero */
    const char *key;          /* of a member of an object; decoded and terminated */
    const char *string;       /* decoded and terminated */
    size_t count;             /* a string's bytes, or the items of an array or an object */
    const json *first, *next; /* its first item, and the one after itself */
    const char *source;       /* its own spelling, within the text that was read */
    size_t source_length;
};

/* The text must be UTF-8 and hold one value. The result lives in `memory`, and points into the
 * text. A fault is RUSH_BAD_FILE, with its byte's place. Repeated keys are left to the caller. */
status json_parse(const char *source, size_t length, arena *memory, const json **result);

/* The first member of that name. NULL if there is none, or `object` is NULL or no object. */
const json *json_member(const json *object, const char *key);

/* NULL unless `j` is a string with no zero byte. Takes NULL. */
const char *json_string(const json *j);

/* False unless `j` is a whole number from 0 to INT64_MAX, in digits alone. Takes NULL. */
bool json_natural(const json *j, int64_t *result);

/* Appends the string in quotes. A byte that is not UTF-8 becomes U+FFFD. */
void json_append_string(text *out, const char *string);

bool is_utf8(const char *string);

#endif
