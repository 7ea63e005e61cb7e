/* Where a file's bytes come from and go to: a path, or memory.
 *
 * Messages here leave out the path, which whoever reports the failure adds with fail_in. */
#ifndef RUSH_ENGINE_STORAGE_H
#define RUSH_ENGINE_STORAGE_H

#include "base/status.h"

#include <stdbool.h>

/* Unless `code` is RUSH_OK or `path` is NULL, puts the path before the thread's message. Returns
 * `code`. */
status fail_in(const char *path, status code);

/* A file is read and never mapped, so that one which shrinks gives an error and not SIGBUS. */
typedef struct source {
    bool is_file;
    int descriptor;
    const char *bytes;
    uint64_t size;
} source;

/* Only a regular file will do. */
status source_open(const char *path, source *result);

/* Borrows the bytes. */
source source_of_memory(const void *bytes, size_t size);

/* Leaves an empty source, as a zeroed one is. */
void source_close(source *s);

/* Safe from any thread. Reading past the end is RUSH_BAD_FILE. */
status source_read(const source *s, uint64_t offset, size_t size, void *to);

/* Where to save: to `path`, or if that is NULL into what `allocate` gives when it is called, once,
 * on the calling thread. That memory stays the caller's, even after a failure. */
typedef struct destination {
    const char *path;
    status (*allocate)(void *context, size_t size, void **bytes);
    void *context;
} destination;

/* A file is written beside its target, which nothing touches until sink_finish. */
typedef struct sink {
    int descriptor;
    char *bytes;
    char *temporary, *target; /* NULL for memory */
} sink;

/* `size` is that of the whole file. A symbolic link's target is what will be replaced. */
status sink_open(const destination *to, uint64_t size, sink *result);
status sink_write(const sink *s, uint64_t offset, const void *bytes, size_t size);

/* If `code` is RUSH_OK, makes the file durable and puts it in place. Otherwise, or if that fails,
 * removes it. Returns the first failure. */
status sink_finish(sink *s, status code);

#endif
