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

typedef struct stored_tensor {
    const char *name;
    const char *dtype_name; /* as the file spells it: "F32" */
    bool is_supported;      /* the library has its dtype and rank, so `layout` is set */
    layout layout;          /* row-major */
    uint64_t offset;        /* from the start of the data */
    size_t size;            /* in bytes */
} stored_tensor;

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

#endif
