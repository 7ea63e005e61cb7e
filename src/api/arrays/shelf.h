/* A few programs, each found by the bytes of a key. The one used longest ago makes room. */
#ifndef RUSH_API_ARRAYS_SHELF_H
#define RUSH_API_ARRAYS_SHELF_H

#include "runtime/program.h"

enum { SHELF_MAX = 32 };

typedef struct shelved {
    void *key;
    size_t key_bytes;
    program *program;
} shelved;

/* A zeroed shelf is empty and ready. */
typedef struct shelf {
    shelved items[SHELF_MAX]; /* the latest first */
    int count;
} shelf;

/* NULL if there is none. A program is good until the next is added. */
program *shelf_find(shelf *s, const void *key, size_t key_bytes);

/* Compiles `g`, and copies the key. */
status shelf_add(shelf *s, const void *key, size_t key_bytes, const graph *g, const backend *be,
                 program **result);

void shelf_free(shelf *s);

#endif
