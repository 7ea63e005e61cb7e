/* The CPU back end's object: what it prefers, and the choice of an instruction set. */
#include "cpu/dense.h"
#include "cpu/kernels.h"
#include "cpu/schedule.h"

#include <pthread.h>
#include <stdlib.h>
#include <string.h>

/* More streams than this outrun the prefetchers; longer chains gain nothing more. */
enum { FUSED_OPERANDS_MAX = 16, FUSED_NODES_MAX = 48 };

typedef struct cpu {
    backend backend; /* first, so that the two addresses are one; unnamed if unavailable */
    kernel_table kernels;
} cpu;

static cpu cpus[ISA_COUNT];

static order_preference preferred_order(value n) {
    opcode op = node_main(n)->is.op;
    switch (op) {
    case OP_FUSED:
    case OP_BYPRODUCT:
    case OP_CONCAT:
    case OP_PAD:
    case OP_UPDATE:
    case OP_GROUP_NORM: return PREFER_OPERAND;
    case OP_CONV_WEIGHT_GRAD: return PREFER_ROW_MAJOR;
    default: break;
    }
    switch (op_table[op].family) {
    case FAMILY_ELEMENTWISE:
    case FAMILY_REDUCE:
    case FAMILY_SCAN:
    case FAMILY_POOL: return PREFER_OPERAND;
    case FAMILY_CONVOLUTION: return PREFER_CHANNELS_LAST;
    case FAMILY_ATTENTION: return PREFER_HEADS_INSIDE;
    default: return PREFER_ROW_MAJOR;
    }
}

static bool takes_epilogue(value anchor) {
    op_family family = op_table[anchor->is.op].family;
    return anchor->type.dtype == RUSH_F32 && anchor->is.op != OP_CONV_WEIGHT_GRAD &&
           (family == FAMILY_MATMUL || family == FAMILY_CONVOLUTION);
}

static const kernel_table *kernels_of(const backend *self) {
    return &((const cpu *)self)->kernels;
}

static status prepare(const backend *self, value n, arena *lasting, prepared *result) {
    *result = (prepared){0};
    switch (op_table[node_main(n)->is.op].family) {
    case FAMILY_MATMUL: return prepare_matmul(kernels_of(self), n, lasting, result);
    case FAMILY_CONVOLUTION: return prepare_conv(kernels_of(self), n, lasting, result);
    default: return RUSH_OK;
    }
}

static bool takes_packed_right(const backend *self, value n) {
    return matmul_takes_packed_right(kernels_of(self), n);
}

static size_t pack_right(const backend *self, const tensor *matrix, void *packed) {
    return matmul_pack_right(kernels_of(self), matrix, packed);
}

static status create_schedule(const backend *self, int threads, schedule **result) {
    return cpu_schedule_create(kernels_of(self), threads, result);
}

/* An instruction set starts from the kernels of the one before it. */
static void offer(cpu_isa isa, const char *name, void (*install)(kernel_table *)) {
    if (isa != ISA_PORTABLE)
        cpus[isa].kernels = cpus[isa - 1].kernels;
    install(&cpus[isa].kernels);
    cpus[isa].backend = (backend){
        .name = name,
        .target = {.preferred_order = preferred_order,
                   .takes_epilogue = takes_epilogue,
                   .fused_operands_max = FUSED_OPERANDS_MAX,
                   .fused_nodes_max = FUSED_NODES_MAX},
        .prepare = prepare,
        .takes_packed_right = takes_packed_right,
        .pack_right = pack_right,
        .schedule_create = create_schedule,
        .schedule_destroy = cpu_schedule_destroy,
        .schedule_step = cpu_schedule_step,
        .schedule_copy = cpu_schedule_copy,
        .schedule_workspace = cpu_schedule_workspace,
        .schedule_run = cpu_schedule_run,
    };
}

#if defined(__x86_64__)
/* Every processor with these two has F16C. The builtin also asks if the system saves the state. */
static bool has_avx2(void) {
    return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
}

static bool has_avx512(void) {
#if defined(RUSH_EMULATE_AVX512)
    return true;
#else
    return __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
           __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
#endif
}
#endif

static void detect(void) {
    offer(ISA_PORTABLE, "cpu/portable", install_kernels_portable);
#if defined(__x86_64__)
    if (has_avx2())
        offer(ISA_AVX2, "cpu/avx2", install_kernels_avx2);
    if (has_avx2() && has_avx512())
        offer(ISA_AVX512, "cpu/avx512", install_kernels_avx512);
#endif
}

const backend *cpu_backend_for(cpu_isa isa) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    (void)pthread_once(&once, detect);
    return (unsigned)isa < ISA_COUNT && cpus[isa].backend.name ? &cpus[isa].backend : NULL;
}

static status read_cap(cpu_isa *cap) {
    /* A set without kernels of its own stands for the best one that it includes. */
    static const struct {
        const char *name;
        cpu_isa isa;
    } caps[] = {{"portable", ISA_PORTABLE},
                {"avx2", ISA_AVX2},
                {"avx512", ISA_AVX512},
                {"amx", ISA_AVX512},
                {"neon", ISA_PORTABLE}};
    const char *name = getenv("RUSHLIGHT_ISA");
    if (!name || name[0] == '\0')
        return RUSH_OK;
    for (size_t i = 0; i < sizeof caps / sizeof caps[0]; i++) {
        if (strcmp(name, caps[i].name) == 0) {
            *cap = caps[i].isa;
            return RUSH_OK;
        }
    }
    return fail(RUSH_INVALID,
                "RUSHLIGHT_ISA is \"%s\"; it must be portable, avx2, avx512, amx or neon", name);
}

status cpu_backend(const backend **result) {
    cpu_isa isa = ISA_COUNT - 1;
    TRY(read_cap(&isa));
    while (!cpu_backend_for(isa))
        isa--;
    *result = cpu_backend_for(isa);
    return RUSH_OK;
}
