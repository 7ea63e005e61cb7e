/* Keys for small graphs of plain nodes and static sizes, and the table that they index. */
#include "api/arrays/memo.h"

#include "engine/checksum.h"

#include <string.h>

enum { KEY_WORDS_MAX = 128 };

typedef struct memo_entry {
    fragment *fragment;
    size_t bytes;
    int64_t words[];
} memo_entry;

typedef struct memo_key {
    int count; /* past the limit if the words did not fit */
    int64_t words[KEY_WORDS_MAX];
} memo_key;

static void put(memo_key *k, int64_t word) {
    if (k->count < KEY_WORDS_MAX)
        k->words[k->count] = word;
    k->count++;
}

static void put_list(memo_key *k, const dim *list, int count) {
    put(k, count);
    for (int i = 0; i < count; i++)
        put(k, list[i]);
}

static void put_node(memo_key *k, value n) {
    put(k, n->is.op);
    if (n->is.op == OP_INPUT) {
        put(k, n->type.dtype);
        put_list(k, n->type.shape, n->type.rank);
        return;
    }
    int64_t bits[REALS_MAX];
    memcpy(bits, n->is.reals, sizeof bits);
    put_list(k, bits, REALS_MAX);
    put_list(k, n->is.attrs, n->is.attr_count);
    put(k, n->is.operand_count);
    for (int i = 0; i < n->is.operand_count; i++)
        put(k, n->is.operands[i]->id);
}

/* False for a graph that the words cannot tell from every other. */
static bool write_key(const graph *g, memo_key *k) {
    if (sizes_symbol_count(g->sizes) > 0)
        return false;
    k->count = 0;
    put(k, g->node_count);
    for (int id = 0; id < g->node_count && k->count <= KEY_WORDS_MAX; id++) {
        value n = g->nodes[id];
        if (n->constant || op_table[n->is.op].family == FAMILY_CONTROL)
            return false;
        put_node(k, n);
    }
    for (int i = 0; i < g->output_count; i++)
        put(k, g->outputs[i]->id);
    return k->count <= KEY_WORDS_MAX;
}

static void entry_destroy(memo_entry *e) {
    if (e)
        fragment_release(e->fragment);
    memory_free(e);
}

static status fill_slot(memo_entry **slot, lazy_queue *q, const graph *g, const memo_key *k) {
    size_t bytes = (size_t)k->count * sizeof *k->words;
    memo_entry *e = memory_new(1, sizeof *e + bytes);
    status code = e ? fragment_intern(q, g, "call", NULL, &e->fragment) : RUSH_NO_MEMORY;
    if (code != RUSH_OK) {
        memory_free(e);
        return code;
    }
    e->bytes = bytes;
    memcpy(e->words, k->words, bytes);
    entry_destroy(*slot);
    *slot = e;
    return RUSH_OK;
}

status memo_intern(memo *m, lazy_queue *q, const graph *g, fragment **result) {
    memo_key k;
    if (!write_key(g, &k))
        return fragment_intern(q, g, "call", NULL, result);
    size_t bytes = (size_t)k.count * sizeof *k.words;
    memo_entry **slot = &m->slots[xxh64(k.words, bytes, 0) % MEMO_SLOTS];
    if (!*slot || (*slot)->bytes != bytes || memcmp((*slot)->words, k.words, bytes) != 0)
        TRY(fill_slot(slot, q, g, &k));
    *result = fragment_retain((*slot)->fragment);
    return RUSH_OK;
}

void memo_free(memo *m) {
    for (int i = 0; i < MEMO_SLOTS; i++)
        entry_destroy(m->slots[i]);
}
