/* Reporting failure: a status to return, and a message kept for the calling thread. */
#ifndef RUSH_BASE_STATUS_H
#define RUSH_BASE_STATUS_H

#include "rushlight.h"

typedef rush_status status;

enum { MESSAGE_MAX = 768 };

#define PRINTF_LIKE(format_at, first_at) __attribute__((format(printf, format_at, first_at)))

/* Sets the thread's message and returns `code`. The arguments may include the current message. */
status fail(status code, const char *format, ...) PRINTF_LIKE(2, 3);

const char *status_message(void);

/* Fails with RUSH_IO_ERROR and "<action>: <the system's words for `number`>". */
status fail_system(int number, const char *action);

/* The errno of the calling thread's latest RUSH_IO_ERROR. */
int status_errno(void);

#define TRY(call)                    \
    do {                             \
        status try_status_ = (call); \
        if (try_status_ != RUSH_OK)  \
            return try_status_;      \
    } while (0)

#endif
