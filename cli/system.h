/* What the commands need of the operating system beyond what the library does for them. */
#ifndef RUSH_CLI_SYSTEM_H
#define RUSH_CLI_SYSTEM_H

#include "failure.h"

#include <stdbool.h>

/* From some fixed moment. */
double seconds_now(void);

/* The most memory that this program has had resident, or 0 if the system does not say. */
int64_t peak_resident_bytes(void);

bool is_standard_stream(const char *path); /* "-" */

typedef struct contents {
    char *bytes; /* for memory_free */
    size_t size, capacity;
} contents;

/* Reads all of a regular file or a pipe, or for "-" of standard input, into zeroed contents. Free
 * them even after a failure. */
outcome read_whole(const char *path, contents *result);

/* `name` is for the message. After a failure, errno has the cause. */
outcome write_whole(int descriptor, const char *name, const void *bytes, size_t size);

#endif
