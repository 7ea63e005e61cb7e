/* The memory of lazy values. Large blocks are kept for the next value of their size, since a step
 * that replaces every weight would otherwise spend its time in page faults. */
#ifndef RUSH_LAZY_BUFFERS_H
#define RUSH_LAZY_BUFFERS_H

#include <stddef.h>

typedef struct buffer {
    void *data;
    size_t bytes;
    struct buffer *older, *newer; /* while it is idle */
} buffer;

/* A zeroed one is empty and ready. */
typedef struct buffers {
    buffer *newest, *oldest;
    size_t live_bytes, idle_bytes;
} buffers;

/* Uninitialised and aligned. NULL if memory ran out. */
buffer *buffer_take(buffers *all, size_t bytes);
void buffer_give(buffers *all, buffer *b);

/* Frees the idle ones. */
void buffers_trim(buffers *all);

#endif
