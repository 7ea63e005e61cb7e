/* After a pause, Linux may wake a thread on its waker's core while others stand idle, and leave the
 * two there for a tenth of a second or more. */
#define _GNU_SOURCE
#include "cpu/cores.h"

#include <sched.h>

#if defined(__linux__)
int current_core(void) {
    return sched_getcpu();
}

void leave_core(int core, int threads) {
    cpu_set_t allowed;
    if (core < 0 || current_core() != core || sched_getaffinity(0, sizeof allowed, &allowed) != 0 ||
        CPU_COUNT(&allowed) < threads)
        return;
    cpu_set_t others = allowed;
    CPU_CLR((size_t)core, &others);
    if (sched_setaffinity(0, sizeof others, &others) == 0)
        (void)sched_setaffinity(0, sizeof allowed, &allowed);
}
#else
int current_core(void) {
    return -1;
}

void leave_core(int core, int threads) {
    (void)core;
    (void)threads;
}
#endif
