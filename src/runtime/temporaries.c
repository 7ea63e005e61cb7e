/* Chooses which free part of the workspace a new value takes. */
#include "runtime/temporaries.h"

enum {
    /* A small value does not take a part this many times its size, which a large one may want. */
    WASTE_MAX = 8,
    ALWAYS_WORTH_TAKING = 16 << 10,
    /* Bounds the search, so that planning stays linear. */
    CANDIDATES_MAX = 32
};

typedef struct temporary {
    size_t bytes;
    int next_free; /* as latest_free is */
} temporary;

/* The link to the part to take: the latest freed that fits, which is the likeliest to be in cache,
 * or else the one that needs to grow least. NULL if a new part is better. */
static int *choose(temporaries *t, size_t bytes) {
    int *to_grow = NULL;
    int *link = &t->latest_free;
    for (int seen = 0; *link && seen < CANDIDATES_MAX; seen++) {
        temporary *part = &t->parts[*link - 1];
        if (part->bytes < bytes) {
            if (!to_grow || part->bytes > t->parts[*to_grow - 1].bytes)
                to_grow = link;
        } else if (part->bytes / WASTE_MAX <= bytes || part->bytes <= ALWAYS_WORTH_TAKING) {
            return link;
        }
        link = &part->next_free;
    }
    return to_grow;
}

status temporaries_take(temporaries *t, size_t bytes, int *index) {
    int *link = choose(t, bytes);
    if (link) {
        *index = *link - 1;
        *link = t->parts[*index].next_free;
    } else {
        if (!memory_reserve(&t->parts, &t->capacity, t->count + 1, sizeof(temporary)))
            return RUSH_NO_MEMORY;
        *index = (int)t->count++;
        t->parts[*index].bytes = 0;
    }
    if (t->parts[*index].bytes < bytes)
        t->parts[*index].bytes = bytes;
    return RUSH_OK;
}

void temporaries_give(temporaries *t, int index) {
    t->parts[index].next_free = t->latest_free;
    t->latest_free = index + 1;
}

status temporaries_lay_out(const temporaries *t, size_t start, size_t *offsets, size_t *end) {
    *end = start;
    for (size_t i = 0; i < t->count; i++) {
        size_t padding = (0 - *end) % MEMORY_ALIGNMENT;
        if (__builtin_add_overflow(*end, padding, &offsets[i]) ||
            __builtin_add_overflow(offsets[i], t->parts[i].bytes, end))
            return fail(RUSH_NO_MEMORY, "the workspace is too large to address");
    }
    return RUSH_OK;
}

void temporaries_free(temporaries *t) {
    memory_free(t->parts);
    *t = (temporaries){0};
}
