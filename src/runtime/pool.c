/* The pool of workspaces. It takes no lock, so a fork at any moment leaves it usable. */
#include "runtime/pool.h"

#include <stdatomic.h>

enum {
    IDLE_WORKSPACES_MAX = 64,
    SIZE_CLASSES = 65,
    MODEST_BYTES = 4 << 20,
    /* One unusually large call should not hold its memory for ever. A workspace is dropped when
     * this many runs in a row have all used less than 1 / SLACK_MAX of its largest buffer. */
    REVIEW_RUNS = 1024,
    SLACK_MAX = 8,
    WORTH_DROPPING = 16 << 20
};

struct workspace {
    void *areas[AREA_COUNT];
    size_t capacities[AREA_COUNT];
    block *idle[SIZE_CLASSES]; /* by size class, the latest released first */
    size_t largest, largest_lately;
    int runs;
};

static _Atomic(workspace *) idle_workspaces[IDLE_WORKSPACES_MAX];
static atomic_int programs;

static void workspace_destroy(workspace *w) {
    if (!w)
        return;
    for (int i = 0; i < AREA_COUNT; i++)
        data_free(w->areas[i]);
    for (int i = 0; i < SIZE_CLASSES; i++) {
        while (w->idle[i]) {
            block *b = w->idle[i];
            w->idle[i] = b->next_idle;
            data_free(b->data);
            memory_free(b);
        }
    }
    memory_free(w);
}

void pool_join(void) {
    atomic_fetch_add(&programs, 1);
}

void pool_leave(void) {
    if (atomic_fetch_sub(&programs, 1) != 1)
        return;
    for (int i = 0; i < IDLE_WORKSPACES_MAX; i++)
        workspace_destroy(atomic_exchange(&idle_workspaces[i], NULL));
}

status pool_take(workspace **result) {
    for (int i = 0; i < IDLE_WORKSPACES_MAX; i++) {
        if (!atomic_load_explicit(&idle_workspaces[i], memory_order_relaxed))
            continue;
        *result = atomic_exchange(&idle_workspaces[i], NULL);
        if (*result)
            return RUSH_OK;
    }
    *result = memory_new(1, sizeof(workspace));
    return *result ? RUSH_OK : RUSH_NO_MEMORY;
}

static bool review_finds_oversized(workspace *w) {
    if (++w->runs < REVIEW_RUNS)
        return false;
    bool oversized = w->largest >= WORTH_DROPPING && w->largest / SLACK_MAX > w->largest_lately;
    w->runs = 0;
    w->largest_lately = 0;
    return oversized;
}

void pool_give(workspace *w) {
    bool keep = !review_finds_oversized(w);
    for (int i = 0; keep && i < IDLE_WORKSPACES_MAX; i++) {
        workspace *vacant = NULL;
        if (atomic_compare_exchange_strong(&idle_workspaces[i], &vacant, w))
            return;
    }
    workspace_destroy(w);
}

/* The exponent of the least power of two that holds `bytes`. */
static int size_class(size_t bytes) {
    return 64 - __builtin_clzll((bytes > MEMORY_ALIGNMENT ? bytes : MEMORY_ALIGNMENT) - 1);
}

/* Makes `*data` hold `bytes`. Modest sizes round up to their class, so that any idle block of a
 * class serves. Large ones round up by an eighth at most, so that creeping sizes seldom allocate.
 */
static bool make_room(workspace *w, void **data, size_t *capacity, size_t bytes) {
    if (bytes > w->largest_lately)
        w->largest_lately = bytes;
    if (*data && *capacity >= bytes)
        return true;
    data_free(*data);
    size_t grain = (size_t)1 << (size_class(bytes) - (bytes > MODEST_BYTES ? 4 : 0));
    *capacity = (bytes > 0 ? bytes - 1 : 0) / grain * grain + grain;
    *data = data_new(*capacity > bytes ? *capacity : bytes); /* rounding up may wrap */
    if (*data && bytes > w->largest)
        w->largest = bytes;
    return *data != NULL;
}

void *workspace_area(workspace *w, area which, size_t bytes) {
    return make_room(w, &w->areas[which], &w->capacities[which], bytes) ? w->areas[which] : NULL;
}

block *block_take(workspace *w, size_t bytes) {
    block **idle = &w->idle[size_class(bytes)];
    block *b = *idle ? *idle : memory_new(1, sizeof(block));
    if (!b)
        return NULL;
    *idle = b->next_idle;
    if (!make_room(w, &b->data, &b->capacity, bytes)) {
        memory_free(b);
        return NULL;
    }
    b->references = 1;
    return b;
}

void block_release(workspace *w, block *b) {
    if (!b || --b->references > 0)
        return;
    block **idle = &w->idle[size_class(b->capacity)];
    b->next_idle = *idle;
    *idle = b;
}
