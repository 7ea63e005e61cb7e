/* What kernels may know of the processor beyond its instruction set. */
#ifndef RUSH_CPU_PROCESSOR_H
#define RUSH_CPU_PROCESSOR_H

#include <stdint.h>

typedef struct processor {
    /* Of one core's data caches. Where the system does not tell, they are the smallest in use. */
    int64_t first_cache_floats, second_cache_floats;
} processor;

const processor *this_processor(void);

#endif
