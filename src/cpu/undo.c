/* A log opens with its length. Each entry is the old bytes and then where they were, so that it
 * reads from its end. */
#include "cpu/undo.h"

#include "cpu/schedule.h"

#include <string.h>

typedef struct origin {
    void *data;
    size_t bytes;
} origin;

void plan_undo(planning *p, int64_t count, int64_t bytes) {
    if (p->schedule->undo_bytes == 0)
        p->schedule->undo_bytes = sizeof(size_t);
    p->schedule->undo_bytes += (size_t)count * ((size_t)bytes + sizeof(origin));
}

void undo_begin(void *log) {
    *(size_t *)log = sizeof(size_t);
}

void undo_keep(const worker *w, void *data, int64_t bytes) {
    size_t *length = w->undo_log;
    char *entry = (char *)w->undo_log + *length;
    memcpy(entry, data, (size_t)bytes);
    memcpy(entry + bytes, &(origin){data, (size_t)bytes}, sizeof(origin));
    *length += (size_t)bytes + sizeof(origin);
}

void undo_all(void *log) {
    for (size_t length = *(size_t *)log; length > sizeof(size_t);) {
        origin last;
        memcpy(&last, (char *)log + length - sizeof last, sizeof last);
        length -= sizeof last + last.bytes;
        memcpy(last.data, (char *)log + length, last.bytes);
    }
}
