/* Most of the wait for a snapshot of weights is for the system to supply its pages. */
#include "cpu/stock.h"

#include "cpu/cpu.h"

#include <stdatomic.h>

enum { SMALLEST_PAGE = 4096 };

typedef struct touching {
    char *start;
    size_t bytes;
    atomic_size_t claimed;
} touching;

/* What a fault costs varies widely in a virtual machine, so pages are claimed one at a time. */
static void touch_share(const void *params, int64_t share, int64_t shares) {
    touching *t = (touching *)params;
    (void)share;
    (void)shares;
    for (size_t at = 0; (at = atomic_fetch_add(&t->claimed, HUGE_PAGE)) < t->bytes;) {
        for (size_t within = 0; within < HUGE_PAGE; within += SMALLEST_PAGE)
            t->start[at + within] = 0;
    }
}

static void touch_pages(char *start, size_t bytes) {
    cpu_share_out(touch_share, &(touching){.start = start, .bytes = bytes});
}

/* With two pages for each, for its header and its rounding. */
static size_t constant_bytes(const graph *g) {
    size_t bytes = 0;
    for (int i = 0; i < g->node_count; i++) {
        value n = g->nodes[i];
        if (n->constant)
            bytes += blob_size(n->constant->blob) + (size_t)2 * SMALLEST_PAGE;
        for (int r = 0; r < REGIONS_MAX && n->is.regions[r]; r++)
            bytes += constant_bytes(n->is.regions[r]);
    }
    return bytes;
}

void cpu_stock_open(data_stock *s, const graph *g) {
    *s = (data_stock){.touch = touch_pages};
    data_stock_open(s, constant_bytes(g));
}
