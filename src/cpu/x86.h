/* Which extensions for narrow arithmetic an x86-64 processor and its system offer. */
#ifndef RUSH_CPU_X86_H
#define RUSH_CPU_X86_H

#include <stdbool.h>

/* Each is meaningful only where the instruction set that it extends is usable. */
typedef struct x86_extensions {
    bool avx_vnni, avx512_vnni, avx512_bf16;
    bool bf16_is_fast; /* whether avx512_bf16 beats widening to f32 */
    bool amx;          /* its tiles, with bf16 and int8; a process must still ask for it */
} x86_extensions;

x86_extensions x86_find_extensions(void);

/* Asks the system, for the whole process and its forks. Signal stacks must then be larger. */
bool x86_request_amx(void);

#endif
