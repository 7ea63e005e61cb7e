/* Reads cpuid and XCR0, and asks Linux for AMX. The compilers' own tests know too few of these. */
#include "cpu/x86.h"

#if defined(RUSH_EMULATE_AVX512)

x86_extensions x86_find_extensions(void) {
    return (x86_extensions){true, true, true, true, true};
}

bool x86_request_amx(void) {
    return true;
}

#elif defined(__x86_64__)

#include <cpuid.h>
#include <stdint.h>

#if defined(__linux__)
#include <sys/syscall.h>
#include <unistd.h>
#endif

/* Bits of leaf 1's ecx; of leaf 7's ecx and edx; of its subleaf 1's eax; and of XCR0. */
enum { OSXSAVE = 27 };
enum { AVX512_VNNI = 11, AMX_BF16 = 22, AMX_TILE = 24, AMX_INT8 = 25 };
enum { AVX_VNNI = 4, AVX512_BF16 = 5 };
enum { XTILECFG = 17, XTILEDATA = 18 };

enum { PALETTE_LEAF = 0x1d };

typedef struct registers {
    unsigned eax, ebx, ecx, edx;
} registers;

/* Zeros if the processor has no such leaf. */
static registers ask(unsigned leaf, unsigned subleaf) {
    registers r = {0};
    (void)__get_cpuid_count(leaf, subleaf, &r.eax, &r.ebx, &r.ecx, &r.edx);
    return r;
}

static bool has_bit(unsigned bits, int index) {
    return (bits >> index & 1U) != 0;
}

static bool system_saves_tiles(void) {
    unsigned low = 0;
    unsigned high = 0;
    if (has_bit(ask(1, 0).ecx, OSXSAVE))
        __asm__ volatile("xgetbv" : "=a"(low), "=d"(high) : "c"(0));
    return has_bit(low, XTILECFG) && has_bit(low, XTILEDATA);
}

/* Palette 1 should be 8 registers of 16 rows of 64 bytes. Some hypervisors hide it. */
static bool has_palette(void) {
    const registers r = ask(PALETTE_LEAF, 1);
    return (r.ebx >> 16) >= 8 && (r.ecx & 0xffffU) >= 16 && (r.ebx & 0xffffU) >= 64;
}

x86_extensions x86_find_extensions(void) {
    const registers first = ask(7, 0);
    const registers second = first.eax >= 1 ? ask(7, 1) : (registers){0};
    /* AMD's processors start as many vdpbf16ps in a cycle as FMAs, and Intel's at most half. */
    return (x86_extensions){.avx_vnni = has_bit(second.eax, AVX_VNNI),
                            .avx512_vnni = has_bit(first.ecx, AVX512_VNNI),
                            .avx512_bf16 = has_bit(second.eax, AVX512_BF16),
                            .bf16_is_fast = __builtin_cpu_is("amd") != 0,
                            .amx = has_bit(first.edx, AMX_TILE) && has_bit(first.edx, AMX_BF16) &&
                                   has_bit(first.edx, AMX_INT8) && system_saves_tiles() &&
                                   has_palette()};
}

bool x86_request_amx(void) {
#if defined(__linux__)
    enum { REQUEST_PERMISSION = 0x1023 }; /* ARCH_REQ_XCOMP_PERM, since Linux 5.16 */
    return syscall(SYS_arch_prctl, (long)REQUEST_PERMISSION, (long)XTILEDATA) == 0;
#else
    return false;
#endif
}

#else

x86_extensions x86_find_extensions(void) {
    return (x86_extensions){0};
}

bool x86_request_amx(void) {
    return false;
}

#endif
