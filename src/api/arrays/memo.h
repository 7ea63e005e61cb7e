/* The fragments of recent operators, found with no need to print their graphs. */
#ifndef RUSH_API_ARRAYS_MEMO_H
#define RUSH_API_ARRAYS_MEMO_H

#include "lazy/lazy.h"

enum { MEMO_SLOTS = 1024 };

/* A zeroed memo is empty and ready. Each key has one slot, which it takes from any other. */
typedef struct memo {
    struct memo_entry *slots[MEMO_SLOTS];
} memo;

/* fragment_intern, for a graph whose nodes have no names, orders or origins. */
status memo_intern(memo *m, lazy_queue *q, const graph *g, fragment **result);

void memo_free(memo *m);

#endif
