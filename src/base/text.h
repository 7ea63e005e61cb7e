/* A growing string that remembers running out of memory, so that its writer checks once. */
#ifndef RUSH_BASE_TEXT_H
#define RUSH_BASE_TEXT_H

#include "base/status.h"

#include <stdbool.h>

/* A zeroed text is empty and ready. `chars` is NULL or terminated; free it with memory_free. */
typedef struct text {
    char *chars;
    size_t length, capacity;
    bool failed;
} text;

void text_append(text *t, const char *format, ...) PRINTF_LIKE(2, 3);

/* What has been written so far, never NULL. */
const char *text_chars(const text *t);

/* RUSH_NO_MEMORY if anything was lost. */
status text_status(const text *t);

/* Leaves it empty and ready. */
void text_free(text *t);

/* The bytes of the character that starts a terminated string, or 0 if they are not UTF-8. */
int utf8_length(const char *string);

/* Unlike <ctype.h>, these do not depend on the locale. */
static inline bool is_digit(char c) {
    return c >= '0' && c <= '9';
}

/* -1 if it is none. */
static inline int hex_digit(char c) {
    if (is_digit(c))
        return c - '0';
    c = (char)(c | 0x20);
    return c >= 'a' && c <= 'f' ? c - 'a' + 10 : -1;
}

static inline bool is_name_character(char c) {
    return is_digit(c) || (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z') || c == '_';
}

#endif
