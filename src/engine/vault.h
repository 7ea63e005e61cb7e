/* The tensors of an open engine file, as blobs that read and check their bytes when they need them.
 */
#ifndef RUSH_ENGINE_VAULT_H
#define RUSH_ENGINE_VAULT_H

#include "engine/safetensors.h"
#include "ir/graph.h"

/* A weight that can be packed in pieces is read this many bytes at a time. */
enum { VAULT_WINDOW = 8 << 20 };

/* A zeroed one is closed. It must not move while it is open. */
typedef struct vault {
    source from;
    const safetensors *file;
    struct deposit *deposits; /* by tensor */
    /* Each weight that is only packed passes through this one buffer, which stays in the cache. */
    void *loan;
    size_t loan_capacity;
    const struct deposit *lent; /* the one that it holds whole, or NULL */
} vault;

/* `v->from` is set. `checksums` is the JSON of the tensors' checksums, and lives, as all of the
 * vault's bookkeeping does, in the file's own arena. */
status vault_open(vault *v, safetensors *file, const char *checksums);

/* A constant_finder, whose context is the vault. */
status vault_find(void *context, const char *name, constant *result);

/* Reads and checks a tensor into new memory, for data_free. */
status vault_read(vault *v, const stored_tensor *t, tensor *result);

/* Has each blob hold on to its elements, reading them if nothing else could restore them. */
status vault_keep_all(vault *v);

/* Checks the tensors that nothing has read yet. */
status vault_check_rest(vault *v);

/* Closes the source too. Blobs that live on no longer need it. */
void vault_close(vault *v);

#endif
