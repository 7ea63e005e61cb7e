/* Keeping the latest programs. */
#include "api/arrays/shelf.h"

#include <string.h>

static void put_first(shelf *s, int place, shelved item) {
    memmove(s->items + 1, s->items, (size_t)place * sizeof item);
    s->items[0] = item;
}

static void drop_last(shelf *s) {
    s->count--;
    memory_free(s->items[s->count].key);
    program_destroy(s->items[s->count].program);
}

program *shelf_find(shelf *s, const void *key, size_t key_bytes) {
    for (int i = 0; i < s->count; i++) {
        if (s->items[i].key_bytes == key_bytes && memcmp(s->items[i].key, key, key_bytes) == 0) {
            put_first(s, i, s->items[i]);
            return s->items[0].program;
        }
    }
    return NULL;
}

status shelf_add(shelf *s, const void *key, size_t key_bytes, const graph *g, const backend *be,
                 program **result) {
    shelved item = {memory_new(key_bytes, 1), key_bytes, NULL};
    status code = item.key ? program_create(g, be, &item.program) : RUSH_NO_MEMORY;
    if (code != RUSH_OK) {
        memory_free(item.key);
        return code;
    }
    memcpy(item.key, key, key_bytes);
    if (s->count == SHELF_MAX)
        drop_last(s);
    put_first(s, s->count++, item);
    *result = item.program;
    return RUSH_OK;
}

void shelf_free(shelf *s) {
    while (s->count > 0)
        drop_last(s);
}
