/* Computes each value once: merges nodes that apply one operator to the same operands. */
#include "passes/passes.h"

#include <string.h>

/* Constants of up to this many bytes are compared by value, and others by where they lie. */
enum { BY_VALUE_BYTES = 64 };

/* All that decides a node's value, as a list of words. */
typedef struct signature {
    uint64_t *words;
    size_t length;
} signature;

typedef struct entry {
    signature signature;
    value merged;
} entry;

static void add_word(signature *s, uint64_t word) {
    s->words[s->length++] = word;
}

static void sign_constant(rewriter *r, const constant *c, signature *s) {
    const layout *l = &c->layout;
    add_word(s, (uint64_t)l->dtype << 8 | (uint64_t)l->rank);
    for (int axis = 0; axis < l->rank; axis++)
        add_word(s, (uint64_t)l->shape[axis]);
    size_t count = (size_t)layout_count(l);
    bool by_value =
        count <= BY_VALUE_BYTES / dtype_size(l->dtype) && blob_size(c->blob) <= BY_VALUE_BYTES;
    add_word(s, by_value);
    if (!by_value) {
        add_word(s, (uintptr_t)c->blob);
        add_word(s, c->offset);
        for (int axis = 0; axis < l->rank; axis++)
            add_word(s, (uint64_t)l->strides[axis]);
        return;
    }
    status pinned = blob_pin(c->blob);
    if (pinned != RUSH_OK) {
        rewriter_fail(r, pinned);
        return;
    }
    tensor from = {(char *)blob_data(c->blob) + c->offset, *l};
    tensor_copy(&(tensor){s->words + s->length, layout_dense(l->dtype, l->rank, l->shape, NULL)},
                &from);
    s->length += (count * dtype_size(l->dtype) + sizeof(uint64_t) - 1) / sizeof(uint64_t);
    blob_unpin(c->blob);
}

static void sign_operation(rewriter *r, value n, signature *s) {
    const value *operands = rewriter_operands(r, n);
    bool swap = op_has(n->is.op, OP_COMMUTES) && operands[0]->id > operands[1]->id;
    add_word(s, (uint64_t)n->is.operand_count);
    for (int i = 0; i < n->is.operand_count; i++)
        add_word(s, (uint64_t)operands[swap ? 1 - i : i]->id);
    for (int i = 0; i < n->is.attr_count; i++)
        add_word(s, (uint64_t)n->is.attrs[i]);
    memcpy(s->words + s->length, n->is.reals, sizeof n->is.reals);
    s->length += REALS_MAX;
}

static signature sign(rewriter *r, value n) {
    size_t room = n->constant ? 5 + 2 * (size_t)n->type.rank + BY_VALUE_BYTES / sizeof(uint64_t)
                              : 2 + REALS_MAX + (size_t)n->is.operand_count + n->is.attr_count;
    signature s = {.words = rewriter_alloc(r, room, sizeof(uint64_t))};
    if (!s.words)
        return s;
    add_word(&s, n->is.op);
    if (n->constant)
        sign_constant(r, n->constant, &s);
    else
        sign_operation(r, n, &s);
    return s;
}

/* The entry with this signature, or the vacant one where it belongs. */
static entry *find_entry(entry *table, size_t size, const signature *s) {
    uint64_t hash = 0;
    for (size_t i = 0; i < s->length; i++) {
        hash = (hash ^ s->words[i]) * 0x9e3779b97f4a7c15U;
        hash ^= hash >> 32;
    }
    for (;; hash++) {
        entry *e = &table[hash & (size - 1)];
        if (!e->merged || (e->signature.length == s->length &&
                           memcmp(e->signature.words, s->words, s->length * sizeof(uint64_t)) == 0))
            return e;
    }
}

static bool may_merge(value n) {
    return n->is.op != OP_INPUT && !op_has(n->is.op, OP_EFFECT) && !n->is.regions[0] && !n->order;
}

void merge_common(rewriter *r) {
    size_t size = 2;
    while (size < 2 * (size_t)r->from->node_count)
        size *= 2;
    entry *table = rewriter_alloc(r, size, sizeof(entry));
    for (value n; (n = rewriter_next(r));) {
        if (!may_merge(n)) {
            r->map[n->id] = rewriter_copy(r, n);
            continue;
        }
        signature s = sign(r, n);
        if (graph_failed(r->to))
            return;
        entry *e = find_entry(table, size, &s);
        if (!e->merged)
            *e = (entry){s, rewriter_copy(r, n)};
        r->map[n->id] = e->merged;
    }
}
