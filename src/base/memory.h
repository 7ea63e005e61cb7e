/* Every allocation of the library: single blocks, and arenas that are freed at once. */
#ifndef RUSH_BASE_MEMORY_H
#define RUSH_BASE_MEMORY_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum { MEMORY_ALIGNMENT = 64, HUGE_PAGE = 2 << 20 };

/* Each allocator returns NULL when memory runs out, after setting the thread's message, so the
 * caller only returns RUSH_NO_MEMORY. A request for zero bytes gives a valid block. */

/* Zeroed, for bookkeeping. */
void *memory_new(size_t count, size_t size);
void memory_free(void *block);

/* Makes room for `needed` items in a growable array, doubling it. `items` is the address of the
 * array's pointer. On failure the array is unchanged. */
bool memory_reserve(void *items, size_t *capacity, size_t needed, size_t size);

/* Uninitialised and aligned, for tensor data. Large blocks ask for huge pages, and go back to the
 * system when freed. */
void *data_new(size_t bytes);
void data_free(void *block);

/* Asks for huge pages under another allocator's block, all of which is about to be written. The
 * faults of small pages can cost several times as much as the writing. */
void data_advise(void *block, size_t bytes);

/* Huge pages for many blocks that are about to be made and filled. The blocks lie end to end, so
 * that none has a tail of small pages, and threads can share the faults evenly. */
typedef struct data_stock {
    /* Writes to each page of the range, whose start and size are multiples of HUGE_PAGE. */
    void (*touch)(char *start, size_t bytes);
    char *next, *touched, *end;
} data_stock;

/* Between these, the calling thread's data_new takes large blocks from the stock while that lasts.
 * They are freed one by one as ever. `s` is zeroed but for `touch`. Neither can fail. */
void data_stock_open(data_stock *s, size_t bytes);
void data_stock_close(data_stock *s);

/* The bytes that data_new has handed out and not got back, over the whole process. */
size_t data_bytes_in_use(void);

/* For tests: the allocation that is `countdown` from now fails, once. Negative disarms. */
void memory_fail_after(int64_t countdown);

/* For tests: whether that failure is still to come. */
bool memory_failure_pending(void);

/* A zeroed arena is empty and ready. */
typedef struct arena {
    struct arena_chunk *chunks;
    char *next, *end;
} arena;

/* Zeroed, and aligned for any scalar type. */
void *arena_new(arena *a, size_t count, size_t size);
void *arena_copy(arena *a, const void *source, size_t bytes);
void arena_free(arena *a);

#endif
