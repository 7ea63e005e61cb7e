/* Asks the system about the processor, once. */
#include "cpu/processor.h"

#include <pthread.h>
#include <unistd.h>

static processor found = {.first_cache_floats = (32 << 10) / sizeof(float),
                          .second_cache_floats = (512 << 10) / sizeof(float)};

/* Hypervisors report some odd sizes, so one is believed only up to four times the default. */
static inline void raise_to(int64_t *floats, long bytes) {
    const int64_t told = bytes / (long)sizeof(float);
    if (told > *floats && told <= 4 * *floats)
        *floats = told;
}

static void ask(void) {
#if defined(_SC_LEVEL1_DCACHE_SIZE)
    raise_to(&found.first_cache_floats, sysconf(_SC_LEVEL1_DCACHE_SIZE));
    raise_to(&found.second_cache_floats, sysconf(_SC_LEVEL2_CACHE_SIZE));
#endif
}

const processor *this_processor(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    (void)pthread_once(&once, ask);
    return &found;
}
