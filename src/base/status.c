/* The calling thread's message. */
#include "base/status.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

static _Thread_local char message[MESSAGE_MAX];
static _Thread_local int system_error;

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

status fail_system(int number, const char *action) {
    char words[128] = "unknown error";
    (void)strerror_r(number, words, sizeof words);
    system_error = number;
    return fail(RUSH_IO_ERROR, "%s: %s", action, words);
}

int status_errno(void) {
    return system_error;
}
