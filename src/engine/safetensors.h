/* The safetensors container: an 8-byte length, a JSON header, and the tensors' bytes end to end. */
#ifndef RUSH_ENGINE_SAFETENSORS_H
#define RUSH_ENGINE_SAFETENSORS_H

#include "base/tensor.h"
#include "engine/json.h"
#include "engine/storage.h"

/* The second is the limit of the format's own library. */
enum { LENGTH_BYTES = 8, HEADER_BYTES_MAX = 100000000 };

#define METADATA_KEY "__metadata__"

typedef rush_metadata metadata_entry;

/* By dtype. */
extern const char *const safetensors_dtype_names[DTYPE_COUNT];

/* For qsort: entries by their keys, and pointers to strings. */
int metadata_compare(const void *a, const void *b);
int names_compare(const void *a, const void *b);

/* Sorts the names, and fails if they are not UTF-8 and distinct. `role` is a plural: "tensors". */
status check_names(const char **names, size_t count, const char *role);

typedef struct stored_tensor {
    const char *name;
    const char *dtype_name; /* as the file spells it: "F32" */
    bool is_supported;      /* the library has its dtype and rank, so `layout` is set */
    layout layout;          /* row-major */
    uint64_t offset;        /* from the start of the data */
    size_t size;            /* in bytes */
} stored_tensor;

/* RUSH_UNSUPPORTED, unless it is supported. */
status stored_tensor_check(const stored_tensor *t);

/* Makes each bool that was read 0 or 1, as kernels expect. */
void stored_tensor_normalize(const stored_tensor *t, void *elements, size_t size);

/* A file's header. A zeroed one is empty. */
typedef struct safetensors {
    arena memory;
    char *header; /* all the bytes before the data */
    size_t header_size;
    const json *root;
    stored_tensor *tensors; /* in the order of their bytes */
    const stored_tensor **by_name;
    size_t tensor_count;
    metadata_entry *metadata; /* in the order of their keys */
    size_t metadata_count;
} safetensors;

/* Reads and checks the header. A fault is RUSH_BAD_FILE, and its message says if the file is of
 * some other well-known kind. Close `result` even after a failure. */
status safetensors_open(const source *from, safetensors *result);
void safetensors_close(safetensors *file);

/* Both give NULL if there is none. */
const stored_tensor *safetensors_find(const safetensors *file, const char *name);
const char *safetensors_metadata(const safetensors *file, const char *key);

/* Reads a tensor into new memory, for data_free. One that is not supported is RUSH_UNSUPPORTED. */
status safetensors_read(const safetensors *file, const source *from, const stored_tensor *t,
                        tensor *result);

typedef struct named_tensor {
    const char *name;
    tensor tensor; /* with any strides */
} named_tensor;

/* Writes a whole file, atomically. Names and keys are UTF-8 and distinct. Messages hold the path.
 */
status safetensors_save(const destination *to, const named_tensor *tensors, size_t tensor_count,
                        const metadata_entry *metadata, size_t metadata_count);

/* The steps of that, for a writer that has its tensors one at a time. */
typedef struct safetensors_plan {
    stored_tensor *tensors; /* each with its name and layout */
    size_t tensor_count;
    const metadata_entry *metadata;
    size_t metadata_count;
    uint64_t data_size;
} safetensors_plan;

/* Checks the names, and sets sizes and offsets. Wider dtypes go first, so that all are aligned. */
status safetensors_arrange(safetensors_plan *plan);

/* Replaces `out` with all the bytes before the data. */
status safetensors_print_header(const safetensors_plan *plan, text *out);

/* Gives the tensor's own bytes if they will do, or else a copy, which is then `*copy` as well, for
 * data_free. */
status row_major_bytes(const tensor *t, const void **bytes, void **copy);

#endif
