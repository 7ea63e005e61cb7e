/* Sets of examples: the whole batch, those in a region, and a subset of either. */
#include "passes/batch/private.h"

#include <string.h>

static void *allocate(batch_pass *pass, graph *to, size_t count, size_t size) {
    void *block = arena_new(&pass->memory, count, size);
    if (!block)
        graph_fail(to, RUSH_NO_MEMORY, "%s", status_message());
    return block;
}

void *batch_alloc(batcher *b, size_t count, size_t size) {
    return allocate(b->pass, b->to, count, size);
}

batcher *batcher_create(batch_pass *pass, graph *to, dim count) {
    batcher *b = allocate(pass, to, 1, sizeof *b);
    batch_scope *scope = allocate(pass, to, 1, sizeof *scope);
    value *symbols = (value *)allocate(pass, to, (size_t)pass->symbol_count, sizeof(value));
    bool *known = allocate(pass, to, (size_t)pass->symbol_count, sizeof *known);
    if (!b || !scope || !symbols || !known)
        return NULL;
    *scope = (batch_scope){.symbols = symbols, .known = known};
    *b = (batcher){.to = to, .count = count, .pass = pass, .scope = scope};
    return b;
}

batcher *batch_enter(batcher *outer, graph *to, dim count) {
    batcher *b = graph_failed(to) ? NULL : batcher_create(outer->pass, to, count);
    if (!b)
        return outer;
    memcpy(b->scope->known, outer->scope->known, (size_t)b->pass->symbol_count * sizeof(bool));
    return b;
}

batcher *batch_subset(batcher *outer, value indices) {
    batcher *b = batch_enter(outer, outer->to, size_along(outer->to, indices, 0));
    if (b != outer) {
        b->scope->whole = outer;
        b->scope->indices = indices;
    }
    return b;
}

batched batch_select(batcher *subset, batched x) {
    const batch_scope *scope = subset->scope;
    if (!x.is_batched || !scope->whole)
        return x;
    dim size = batch_row_size(subset, x.type);
    if (!x.starts && size == 1) {
        x.starts = scope->indices;
        return x;
    }
    value starts = x.starts ? x.starts : batch_starts(scope->whole, size);
    x.starts = emit_take(subset->to, starts, scope->indices, 0);
    return x;
}

value batch_symbol(batcher *b, int index) {
    batch_scope *scope = b->scope;
    if (index >= b->pass->symbol_count)
        return NULL;
    value outer = scope->symbols[index] || !scope->whole ? NULL : batch_symbol(scope->whole, index);
    if (outer)
        scope->symbols[index] = emit_take(b->to, outer, scope->indices, 0);
    return scope->symbols[index];
}

static void forget_spaces_of(batcher *b, int index) {
    for (row_space **link = &b->scope->spaces; *link;) {
        if (size_reads_symbol(b->to->sizes, (*link)->size, index))
            *link = (*link)->next;
        else
            link = &(*link)->next;
    }
}

void batch_set_symbol(batcher *b, int index, value each) {
    if (graph_failed(b->to))
        return;
    /* A region that is batched twice binds its symbols twice. */
    if (b->scope->symbols[index])
        forget_spaces_of(b, index);
    b->pass->shared[index] = false;
    b->scope->symbols[index] = each;
}

row_space *batch_space(batcher *b, dim size) {
    size = size_simplify(b->to->sizes, size);
    for (row_space *space = b->scope->spaces; space; space = space->next)
        if (space->size == size)
            return space;
    row_space *space = batch_alloc(b, 1, sizeof *space);
    if (!space)
        return &b->scope->spare;
    *space = (row_space){.next = b->scope->spaces, .size = size};
    b->scope->spaces = space;
    return space;
}
