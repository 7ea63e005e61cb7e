/* The table of fragments, in which equal ones are one object. */
#include "lazy/private.h"

#include <string.h>

enum { BUCKETS_MIN = 64 };

uint64_t hash_bytes(const void *bytes, size_t size) {
    uint64_t hash = size;
    for (size_t at = 0; at < size; at += sizeof hash) {
        uint64_t word = 0;
        if (size - at >= sizeof word)
            memcpy(&word, (const char *)bytes + at, sizeof word);
        else
            memcpy(&word, (const char *)bytes + at, size - at);
        hash = (hash ^ word) * 0x9e3779b97f4a7c15U;
        hash ^= hash >> 32;
    }
    return hash;
}

static fragment **bucket_of(const lazy_queue *q, uint64_t hash) {
    return &q->buckets[hash & (q->bucket_count - 1)];
}

static void insert(lazy_queue *q, fragment *f) {
    fragment **bucket = bucket_of(q, f->hash);
    f->next = *bucket;
    *bucket = f;
}

static status make_room(lazy_queue *q) {
    if (q->fragment_count < q->bucket_count)
        return RUSH_OK;
    fragment **old = q->buckets;
    size_t old_count = q->bucket_count;
    size_t count = old_count ? 2 * old_count : BUCKETS_MIN;
    fragment **buckets = (fragment **)memory_new(count, sizeof(fragment *));
    if (!buckets)
        return RUSH_NO_MEMORY;
    q->buckets = buckets;
    q->bucket_count = count;
    for (size_t i = 0; i < old_count; i++) {
        for (fragment *f = old[i], *next = NULL; f; f = next) {
            next = f->next;
            insert(q, f);
        }
    }
    memory_free((void *)old);
    return RUSH_OK;
}

fragment *fragment_find(lazy_queue *q, const void *identity, size_t bytes) {
    uint64_t hash = hash_bytes(identity, bytes);
    for (fragment *f = q->bucket_count ? *bucket_of(q, hash) : NULL; f; f = f->next) {
        if (f->hash == hash && f->identity_bytes == bytes &&
            memcmp(f->identity, identity, bytes) == 0) {
            f->references++;
            return f;
        }
    }
    return NULL;
}

static void destroy(fragment *f) {
    graph_destroy(f->graph);
    arena_free(&f->memory);
    memory_free(f);
}

static bool is_static(type t) {
    for (int axis = 0; axis < t.rank; axis++)
        if (!dim_is_number(t.shape[axis]))
            return false;
    return true;
}

static status check_types(fragment *f) {
    const graph *g = f->graph;
    for (int i = 0; i < g->input_count; i++) {
        type t = g->inputs[i]->type;
        bool shows_size =
            type_shows_size(t) && t.shape[1] == 0 && size_symbol_index(g->sizes, t.shape[0]) >= 0;
        if (!shows_size && !is_static(t))
            return fail(RUSH_UNSUPPORTED, "%s: an operand's sizes are not known", f->name);
        f->size_count += shows_size;
    }
    for (int i = 0; i < g->output_count; i++)
        if (!is_static(g->outputs[i]->type))
            return fail(RUSH_UNSUPPORTED, "%s: the sizes of its result depend on values", f->name);
    return RUSH_OK;
}

static status find_reads(fragment *f, const int *replaces) {
    const graph *g = f->graph;
    int *input_of = arena_new(&f->memory, (size_t)g->node_count, sizeof(int));
    f->reads = arena_new(&f->memory, (size_t)g->input_count, sizeof(bool));
    f->outputs = arena_new(&f->memory, (size_t)g->output_count, sizeof(fragment_port));
    if (!input_of || !f->reads || !f->outputs)
        return RUSH_NO_MEMORY;
    for (int i = 0; i < g->input_count; i++) {
        input_of[g->inputs[i]->id] = i;
        f->reads[i] = type_shows_size(g->inputs[i]->type);
    }
    for (int id = 0; id < g->node_count; id++) {
        value n = g->nodes[id];
        f->may_fail |= node_may_end_run(n);
        for (int k = 0; k < n->is.operand_count; k++)
            if (n->is.operands[k]->is.op == OP_INPUT)
                f->reads[input_of[n->is.operands[k]->id]] = true;
    }
    for (int i = 0; i < g->output_count; i++) {
        value v = g->outputs[i];
        f->outputs[i].passes = v->is.op == OP_INPUT ? input_of[v->id] : -1;
        f->outputs[i].replaces = replaces ? replaces[i] : -1;
        if (v->is.op == OP_INPUT)
            f->reads[input_of[v->id]] = true;
    }
    return RUSH_OK;
}

static status describe(fragment *f, const void *identity, const char *name, const int *replaces) {
    f->identity = arena_copy(&f->memory, identity, f->identity_bytes);
    f->name = arena_copy(&f->memory, name, strlen(name) + 1);
    if (!f->identity || !f->name)
        return RUSH_NO_MEMORY;
    TRY(check_types(f));
    TRY(find_reads(f, replaces));
    return make_room(f->queue);
}

status fragment_add(lazy_queue *q, const void *identity, size_t bytes, graph *g, const char *name,
                    const int *replaces, fragment **result) {
    fragment *f = memory_new(1, sizeof *f);
    if (!f) {
        graph_destroy(g);
        return RUSH_NO_MEMORY;
    }
    *f = (fragment){.queue = q, .references = 1, .graph = g, .identity_bytes = bytes};
    f->hash = hash_bytes(identity, bytes);
    status code = describe(f, identity, name, replaces);
    if (code != RUSH_OK) {
        destroy(f);
        return code;
    }
    insert(q, f);
    q->fragment_count++;
    *result = f;
    return RUSH_OK;
}

static status spell(const graph *g, const char *name, const int *replaces, text *out) {
    text_append(out, "%s\n", name);
    for (int i = 0; replaces && i < g->output_count; i++)
        text_append(out, "%d ", replaces[i]);
    TRY(graph_print(g, false, out));
    return text_status(out);
}

status fragment_intern(lazy_queue *q, const graph *g, const char *name, const int *replaces,
                       fragment **result) {
    graph *live = NULL;
    TRY(graph_extract(g, g->inputs, g->input_count, g->outputs, g->output_count, true, &live));
    text identity = {0};
    status code = spell(live, name, replaces, &identity);
    fragment *known = code == RUSH_OK ? fragment_find(q, identity.chars, identity.length) : NULL;
    if (code == RUSH_OK && !known)
        code = fragment_add(q, identity.chars, identity.length, live, name, replaces, result);
    else
        graph_destroy(live);
    if (known)
        *result = known;
    text_free(&identity);
    return code;
}

fragment *fragment_retain(fragment *f) {
    f->references++;
    return f;
}

void fragment_release(fragment *f) {
    if (!f || --f->references > 0)
        return;
    fragment **link = bucket_of(f->queue, f->hash);
    while (*link != f)
        link = &(*link)->next;
    *link = f->next;
    f->queue->fragment_count--;
    destroy(f);
}

const graph *fragment_graph(const fragment *f) {
    return f->graph;
}

bool fragment_reads(const fragment *f, int input) {
    return f->reads[input];
}

bool fragment_may_fail(const fragment *f) {
    return f->may_fail;
}
