/* Exit codes, and the message that goes with one. docs/command.md promises their numbers. */
#ifndef RUSH_CLI_FAILURE_H
#define RUSH_CLI_FAILURE_H

#include "base/status.h"

typedef enum outcome {
    DONE = 0,
    RUN_FAILED = 1,
    BAD_USAGE = 2,
    BAD_ENGINE = 3,
    BAD_INPUT = 4,
    IO_FAILED = 5,
    UNSUPPORTED = 6,
    OUT_OF_MEMORY = 7,
    OUTCOME_COUNT
} outcome;

typedef struct outcome_info {
    const char *kind; /* its name in JSON */
    const char *meaning;
} outcome_info;

extern const outcome_info outcome_table[OUTCOME_COUNT];

/* Sets the message, which rush_last_error then gives, and yields `code`. */
#define REFUSE(code, ...) (fail(RUSH_INVALID, __VA_ARGS__), (code))

/* The outcome of a call to the library, whose message stands. A fault that is not the system's is
 * put down to `otherwise`. */
static inline outcome blame(status code, outcome otherwise) {
    switch (code) {
    case RUSH_OK: return DONE;
    case RUSH_IO_ERROR: return IO_FAILED;
    case RUSH_NO_MEMORY: return OUT_OF_MEMORY;
    default: return otherwise;
    }
}

#define ATTEMPT(call)                \
    do {                             \
        outcome attempted_ = (call); \
        if (attempted_ != DONE)      \
            return attempted_;       \
    } while (0)

#endif
