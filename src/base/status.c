/* The calling thread's message. */
#include "base/status.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

static _Thread_local char message[MESSAGE_MAX];

status fail(status code, const char *format, ...) {
    char next[MESSAGE_MAX] = "";
    va_list arguments;
    va_start(arguments, format);
    (void)vsnprintf(next, sizeof next, format, arguments);
    va_end(arguments);
    memcpy(message, next, sizeof message);
    return code;
}

const char *status_message(void) {
    return message;
}
