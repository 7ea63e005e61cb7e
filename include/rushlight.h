/* The public C interface of Rushlight: build or parse a graph, compile it, run it.
 *
 * No function aborts, exits or prints. One that can fail returns a status, leaves a message for
 * rush_last_error, and stores nothing through its result pointers. Objects are opaque, and each
 * destroy function accepts NULL. */
#ifndef RUSHLIGHT_H
#define RUSHLIGHT_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#if defined(__GNUC__)
#define RUSH_API __attribute__((visibility("default")))
#else
#define RUSH_API
#endif

#define RUSH_VERSION "0.1.0"

typedef enum rush_status {
    RUSH_OK = 0,
    RUSH_INVALID = 1,          /* a wrong argument, shape, dtype or text */
    RUSH_UNSUPPORTED = 2,      /* valid, but beyond this build or back end */
    RUSH_NO_MEMORY = 3,        /* an allocation failed */
    RUSH_INDEX_ERROR = 4,      /* an index held in a tensor is out of range */
    RUSH_ARITHMETIC_ERROR = 5, /* an integer division by zero */
    RUSH_GUARD_FAILED = 6,     /* the graph does not hold for these inputs */
    RUSH_HOST_FAILED = 7       /* a callback reported failure */
} rush_status;

/* The message of the calling thread's latest failure, valid until its next call. */
RUSH_API const char *rush_last_error(void);

typedef enum rush_dtype {
    RUSH_BOOL = 0, /* one byte, 0 or 1 */
    RUSH_U8 = 1,
    RUSH_I8 = 2,
    RUSH_I16 = 3,
    RUSH_I32 = 4,
    RUSH_I64 = 5,
    RUSH_F16 = 6,
    RUSH_BF16 = 7,
    RUSH_F32 = 8,
    RUSH_F64 = 9
} rush_dtype;

/* A borrowed tensor. `data` needs only the alignment of one element. */
typedef struct rush_tensor {
    void *data;
    rush_dtype dtype;
    int32_t rank;
    const int64_t *shape;
    const int64_t *strides; /* in elements; NULL means row-major */
} rush_tensor;

#ifdef __cplusplus
}
#endif

#endif
