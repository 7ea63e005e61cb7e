/* Appending to a growing string. */
#include "base/text.h"

#include "base/memory.h"

#include <stdarg.h>
#include <stdio.h>

void text_append(text *t, const char *format, ...) {
    size_t needed = t->length + 1;
    while (!t->failed) {
        if (!memory_reserve((void *)&t->chars, &t->capacity, needed, 1)) {
            t->failed = true;
            return;
        }
        size_t room = t->capacity - t->length;
        va_list arguments;
        va_start(arguments, format);
        int length = vsnprintf(t->chars + t->length, room, format, arguments);
        va_end(arguments);
        if (length >= 0 && (size_t)length < room) {
            t->length += (size_t)length;
            return;
        }
        t->chars[t->length] = '\0';
        t->failed = length < 0;
        needed += (size_t)length;
    }
}

const char *text_chars(const text *t) {
    return t->chars ? t->chars : "";
}

status text_status(const text *t) {
    return t->failed ? fail(RUSH_NO_MEMORY, "out of memory while writing text") : RUSH_OK;
}

void text_free(text *t) {
    memory_free(t->chars);
    *t = (text){0};
}

int utf8_length(const char *string) {
    static const unsigned least[] = {[2] = 0x80, [3] = 0x800, [4] = 0x10000};
    const unsigned char *bytes = (const unsigned char *)string;
    if (bytes[0] < 0x80)
        return 1;
    if (bytes[0] < 0xc0 || bytes[0] >= 0xf8)
        return 0;
    int length = 2 + (bytes[0] >= 0xe0) + (bytes[0] >= 0xf0);
    unsigned code = bytes[0] & (0x7fU >> length);
    for (int i = 1; i < length; i++) {
        if ((bytes[i] & 0xc0) != 0x80)
            return 0;
        code = code << 6 | (bytes[i] & 0x3fU);
    }
    bool is_surrogate = code >= 0xd800 && code <= 0xdfff;
    return code < least[length] || code > 0x10ffff || is_surrogate ? 0 : length;
}
