/* The cache of programs, and why a selection was not in it.
 *
 * A key has for each call its fragment's address and its operands' slots, and then the slots of the
 * outputs. An entry retains its fragments, so an address means one fragment for as long as it
 * counts.
 */
#include "lazy/private.h"

#include <stdio.h>
#include <string.h>

enum { PROGRAMS_MAX = 256, CACHED_CALLS_MAX = 1 << 16, NAMED_OPERANDS_MAX = 4 };

struct cached {
    cached *next;
    program *program;
    uint64_t hash;
    int64_t *key;
    size_t key_length;
    fragment **fragments;
    size_t call_count;
};

static void cached_destroy(cached *c) {
    for (size_t i = 0; i < c->call_count; i++)
        fragment_release(c->fragments[i]);
    program_destroy(c->program);
    memory_free((void *)c->fragments);
    memory_free(c->key);
    memory_free(c);
}

static size_t key_length_of(const fragment *f) {
    return 1 + (size_t)f->graph->input_count;
}

static status write_key(const selection *s, cached *c) {
    c->key_length = s->output_count;
    for (size_t i = 0; i < s->call_count; i++)
        c->key_length += key_length_of(s->calls[i]->fragment);
    int64_t *next = c->key = memory_new(c->key_length, sizeof *c->key);
    if (!next)
        return RUSH_NO_MEMORY;
    for (size_t i = 0; i < s->call_count; i++) {
        const pending *p = s->calls[i];
        *next++ = (int64_t)(intptr_t)p->fragment;
        for (int k = 0; k < p->fragment->graph->input_count; k++)
            *next++ = p->operands[k] ? p->operands[k]->slot : 0;
    }
    for (size_t i = 0; i < s->output_count; i++)
        *next++ = s->outputs[i]->slot;
    c->hash = hash_bytes(c->key, c->key_length * sizeof *c->key);
    return RUSH_OK;
}

/* Moves what it finds to the front. */
static cached *find(lazy_queue *q, const cached *wanted) {
    for (cached **link = &q->programs; *link; link = &(*link)->next) {
        cached *c = *link;
        if (c->hash != wanted->hash || c->key_length != wanted->key_length ||
            memcmp(c->key, wanted->key, c->key_length * sizeof *c->key) != 0)
            continue;
        *link = c->next;
        c->next = q->programs;
        q->programs = c;
        return c;
    }
    return NULL;
}

static void drop_from(cached **link) {
    while (*link) {
        cached *c = *link;
        *link = c->next;
        cached_destroy(c);
    }
}

static void insert(lazy_queue *q, cached *made) {
    made->next = q->programs;
    q->programs = made;
    cached **link = &made->next;
    size_t calls = made->call_count;
    for (int kept = 1; *link && kept < PROGRAMS_MAX; kept++, link = &(*link)->next) {
        calls += (*link)->call_count;
        if (calls > CACHED_CALLS_MAX)
            break;
    }
    drop_from(link);
}

/* The cause of a miss. */

static size_t common_calls(const cached *a, const cached *b) {
    size_t count = 0;
    for (size_t at = 0; count < a->call_count && count < b->call_count; count++) {
        size_t length = key_length_of(a->fragments[count]);
        if (a->fragments[count] != b->fragments[count] ||
            memcmp(a->key + at, b->key + at, length * sizeof *a->key) != 0)
            break;
        at += length;
    }
    return count;
}

/* The first operator from that call on. A window only tells of the operator that follows it. */
static size_t operator_from(const cached *c, size_t at) {
    while (at + 1 < c->call_count && c->fragments[at]->is_window)
        at++;
    return at;
}

static void describe_fragment(const fragment *f, text *out) {
    const graph *g = f->graph;
    int count = 0;
    text_append(out, "%s", f->name);
    for (int i = 0; i < g->input_count; i++) {
        if (type_shows_size(g->inputs[i]->type) || (i > 0 && g->inputs[i]->type.rank == 0))
            continue;
        if (++count <= NAMED_OPERANDS_MAX) {
            text_append(out, count == 1 ? " of " : ", ");
            type_describe(g->sizes, g->inputs[i]->type, out);
        }
    }
    if (count > NAMED_OPERANDS_MAX)
        text_append(out, " and %d more", count - NAMED_OPERANDS_MAX);
}

static void describe_call(const pending *p, text *out) {
    describe_fragment(p->fragment, out);
    if (p->origin)
        text_append(out, ", in %s,", p->origin);
}

static void describe_difference(const pending *missed, const fragment *old, text *out) {
    text before = {0}, now = {0};
    describe_fragment(old, &before);
    describe_fragment(missed->fragment, &now);
    describe_call(missed, out);
    if (missed->fragment == old)
        text_append(out, " reads other tensors or views than in an earlier graph");
    else if (strcmp(text_chars(&before), text_chars(&now)) == 0)
        text_append(out, " has another size, layout or constant argument than in an earlier graph");
    else
        text_append(out, " stands where an earlier graph has %s", text_chars(&before));
    text_free(&before);
    text_free(&now);
}

static void describe_miss(const lazy_queue *q, const selection *s, const cached *missed,
                          text *out) {
    const cached *nearest = NULL;
    size_t common = 0;
    const char *first = missed->fragments[operator_from(missed, 0)]->name;
    for (const cached *c = q->programs; c; c = c->next) {
        size_t count = common_calls(missed, c);
        if (count > common ||
            (!nearest && strcmp(c->fragments[operator_from(c, 0)]->name, first) == 0)) {
            nearest = c;
            common = count;
        }
    }
    if (nearest && common == missed->call_count) {
        text_append(out,
                    common == nearest->call_count
                        ? "an earlier graph has the same operators, but other results are in use"
                        : "an earlier graph starts with these operators, but goes on");
        return;
    }
    const pending *at = s->calls[operator_from(missed, common)];
    if (nearest && common < nearest->call_count) {
        describe_difference(at, nearest->fragments[operator_from(nearest, common)], out);
        return;
    }
    describe_call(at, out);
    text_append(out, nearest ? " follows where an earlier graph ends" : " starts a new graph");
}

static status compile(lazy_queue *q, const selection *s, cached *c) {
    c->fragments = (fragment **)memory_new(s->call_count, sizeof(fragment *));
    if (!c->fragments)
        return RUSH_NO_MEMORY;
    for (; c->call_count < s->call_count; c->call_count++) {
        c->fragments[c->call_count] = s->calls[c->call_count]->fragment;
        c->fragments[c->call_count]->references++;
    }
    return selection_compile(s, q->backend, &c->program);
}

status cache_program(lazy_queue *q, const selection *s, lazy_outcome *outcome, program **result) {
    cached *wanted = memory_new(1, sizeof *wanted);
    if (!wanted)
        return RUSH_NO_MEMORY;
    status code = write_key(s, wanted);
    const cached *known = code == RUSH_OK ? find(q, wanted) : NULL;
    if (code == RUSH_OK && !known)
        code = compile(q, s, wanted);
    if (code != RUSH_OK || known) {
        cached_destroy(wanted);
        *result = known ? known->program : NULL;
        return code;
    }
    text cause = {0};
    describe_miss(q, s, wanted, &cause);
    (void)snprintf(outcome->cause, sizeof outcome->cause, "%s", text_chars(&cause));
    text_free(&cause);
    outcome->compiled = true;
    insert(q, wanted);
    *result = wanted->program;
    return RUSH_OK;
}

void cache_clear(lazy_queue *q) {
    drop_from(&q->programs);
}
