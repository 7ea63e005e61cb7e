/* Plans a segment: lays out every value, gives it a buffer, and hands the steps to the back end. */
#include "runtime/plan.h"

#include "passes/views.h"
#include "runtime/temporaries.h"

enum { NO_BUFFER = -1 };

/* Less than this is not worth a call to the caller and a new parallel region. */
enum { SPENT_BYTES_MIN = 4 << 20 };

/* A patch of more than one part in so many costs as much to undo as the whole does to copy. */
enum { PATCH_SHARE = 4 };

/* A value of the segment, incoming or computed. */
typedef struct placed placed;

struct placed {
    layout layout;
    int64_t offset;  /* in bytes, within the storage */
    placed *storage; /* the value whose buffer it lies in; itself unless it is a view */

    int reads;    /* of the value itself; more than one if it leaves the segment */
    value feeder; /* or NULL: the node before it, whose step waits for its own */
    bool feeds;

    /* The rest is of a storage. */
    value node; /* or NULL if it is incoming */
    int buffer;
    int last_read;  /* a node's id */
    int deliveries; /* how many outputs lie in it */
    int input;      /* one more than its number, if it is an input that is yet to be spent */
};

typedef struct planner {
    const stage *stage;
    const segment *segment;
    const graph *graph;
    const int64_t *symbols;
    plan *plan;
    int threads;

    stretch open; /* the one being planned, whose schedule the planner owns */
    size_t spent_bytes;
    int safe_from; /* the id of the first node before which inputs may be released */
    bool *is_due;  /* by the segment's output */
    bool *is_in_place;

    arena scratch;
    placed *incoming, *computed;
    view *operands; /* room for any node's, and for its byproducts */
    int64_t *attrs; /* the same */
    temporaries temporaries;
    int *step_buffers; /* the scratch buffers of the step being planned */
    size_t step_buffer_count, step_buffer_capacity;
} planner;

status evaluate_size(const sizes *table, dim d, const int64_t *symbols, int64_t *result) {
    *result = d;
    if (dim_is_number(d) || size_evaluate(table, d, symbols, result))
        return RUSH_OK;
    text spelling = {0};
    size_print(table, d, &spelling);
    fail(RUSH_INVALID, "the size %s needs an unbound symbol, overflows or divides by zero",
         text_chars(&spelling));
    text_free(&spelling);
    return RUSH_INVALID;
}

status evaluate_type(const sizes *table, const type *t, const uint8_t *order,
                     const int64_t *symbols, layout *result) {
    layout sized = {.dtype = t->dtype, .rank = t->rank};
    for (int axis = 0; axis < t->rank; axis++) {
        TRY(evaluate_size(table, t->shape[axis], symbols, &sized.shape[axis]));
        if (sized.shape[axis] < 0)
            return fail(RUSH_INVALID, "a size comes to %lld", (long long)sized.shape[axis]);
    }
    size_t bytes = 0;
    TRY(layout_bytes(&sized, &bytes));
    *result = layout_dense(t->dtype, t->rank, sized.shape, order);
    return RUSH_OK;
}

static size_t dense_bytes(const layout *l) {
    return (size_t)layout_count(l) * dtype_size(l->dtype);
}

static placed *find(const planner *p, value v) {
    if (v->id >= p->segment->first && node_is_native(v))
        return &p->computed[v->id - p->segment->first];
    int low = 0;
    for (int high = p->segment->incoming_count - 1; low < high;) {
        int middle = low + (high - low) / 2;
        if (p->segment->incoming[middle]->id < v->id)
            low = middle + 1;
        else
            high = middle;
    }
    return &p->incoming[low];
}

static view view_of(const placed *v) {
    if (layout_count(&v->layout) == 0)
        return (view){.layout = v->layout, .buffer = BUFFER_EMPTY};
    return (view){.layout = v->layout, .buffer = v->storage->buffer, .offset = v->offset};
}

/* Layouts. */

static void place_incoming(planner *p, const held *slots) {
    const routine *r = p->stage->routine;
    for (int i = 0; i < p->segment->incoming_count; i++) {
        value v = p->segment->incoming[i];
        placed *here = &p->incoming[i];
        here->layout = v->constant ? v->constant->layout : slots[r->slots[v->id]].tensor.layout;
        here->storage = here;
        here->buffer = v->constant && !r->pinned[v->id] ? NO_BUFFER : BUFFER_INCOMING + i;
    }
}

static status evaluate_attrs(planner *p, value n) {
    const operation *main = &node_main(n)->is;
    for (int i = 0; i < main->attr_count; i++)
        TRY(evaluate_size(p->graph->sizes, main->attrs[i], p->symbols, &p->attrs[i]));
    return RUSH_OK;
}

static status place_node(planner *p, value n) {
    placed *here = find(p, n);
    bool is_view = op_table[n->is.op].family == FAMILY_VIEW;
    TRY(evaluate_type(p->graph->sizes, &n->type, is_view ? NULL : n->order, p->symbols,
                      &here->layout));
    here->storage = here;
    here->node = n;
    here->buffer = NO_BUFFER;
    if (is_view && layout_count(&here->layout) > 0) {
        TRY(evaluate_attrs(p, n));
        placed seen = *find(p, n->is.operands[0]);
        if (view_apply(&n->is, p->attrs, &seen.layout, &seen.offset))
            *here = (placed){seen.layout, seen.offset, seen.storage, .buffer = NO_BUFFER};
    }
    here->last_read = n->id;
    for (int i = 0; i < n->is.operand_count; i++) {
        placed *x = find(p, n->is.operands[i]);
        x->reads++;
        x->storage->last_read = n->id;
    }
    return RUSH_OK;
}

/* A feeder's step moves down to its reader's, so its operands are read until then. */
static void link_feeder(planner *p, value n) {
    placed *here = find(p, n);
    placed *x = find(p, n->is.operands[0]);
    if (!x->node || x->reads != 1 || layout_count(&x->layout) == 0 ||
        layout_count(&here->layout) == 0 || !p->plan->backend->takes_feeder(n, x->node, x->feeder))
        return;
    here->feeder = x->node;
    x->feeds = true;
    for (value f = here->feeder; f; f = find(p, f)->feeder) {
        for (int i = 0; i < f->is.operand_count; i++) {
            placed *storage = find(p, f->is.operands[i])->storage;
            storage->last_read = storage->last_read > n->id ? storage->last_read : n->id;
        }
    }
}

static void link_feeders(planner *p) {
    const segment *part = p->segment;
    for (int i = 0; i < part->output_count; i++)
        find(p, p->graph->outputs[part->outputs[i]])->reads += 2;
    for (int i = 0; i < part->outgoing_count; i++)
        find(p, part->outgoing[i])->reads += 2;
    for (int id = part->first; id < part->end; id++)
        if (node_is_native(p->graph->nodes[id]) && p->graph->nodes[id]->is.operand_count > 0)
            link_feeder(p, p->graph->nodes[id]);
}

/* Buffers that outlive the segment. */

/* The order in which an output that lies as `l` is delivered. `room` may hold it. */
static const uint8_t *delivered_order(const graph *g, int output, const layout *l, uint8_t *room) {
    if (!g->deliveries)
        return NULL;
    if (!g->deliveries[output].any_order)
        return g->deliveries[output].order;
    layout_order(l, room);
    return room;
}

/* Whether `v` is all of its storage, and both are row-major. */
static bool is_whole(const placed *v) {
    return layout_is_dense(&v->layout, NULL) && layout_is_dense(&v->storage->layout, NULL) &&
           layout_count(&v->layout) == layout_count(&v->storage->layout);
}

/* If a computed storage differs in a small part from one that nothing needs afterwards, that. */
static placed *find_patched(const planner *p, const placed *storage) {
    if (storage->buffer != NO_BUFFER || !storage->node)
        return NULL;
    const operation *is = &storage->node->is;
    if (is->op != OP_UPDATE && (is->op != OP_SCATTER || is->attrs[1] != SCATTER_SET))
        return NULL;
    const placed *old = find(p, is->operands[0]);
    const placed *part = find(p, is->operands[is->operand_count - 1]);
    bool fits = is_whole(storage) && is_whole(old) && old->storage->deliveries == 0 &&
                old->storage->last_read == storage->node->id &&
                layout_count(&part->layout) <= layout_count(&old->layout) / PATCH_SHARE;
    for (int i = 1; i < is->operand_count; i++)
        fits = fits && find(p, is->operands[i])->storage != old->storage;
    return fits ? old->storage : NULL;
}

/* Has the patches that lead from an input to its new value made in the input's own memory. */
static bool place_in_input(planner *p, const placed *output, value input) {
    placed *first = output->storage;
    for (placed *older; (older = find_patched(p, first));)
        first = older;
    if (first == output->storage || first->node || !is_whole(output) ||
        p->segment->incoming[first - p->incoming] != input)
        return false;
    for (placed *next = output->storage; next != first;) {
        placed *older = find_patched(p, next);
        next->buffer = first->buffer;
        next = older;
    }
    return true;
}

/* Only a run of one schedule can be undone if it fails. */
static void place_replacements(planner *p, const call *c) {
    const segment *part = p->segment;
    if (!p->graph->deliveries || p->stage->routine->stage_count > 1 || c->release)
        return;
    for (int i = 0; i < part->output_count; i++)
        find(p, p->graph->outputs[part->outputs[i]])->storage->deliveries++;
    for (int i = 0; i < part->output_count; i++) {
        const int input = p->graph->deliveries[part->outputs[i]].replaces - 1;
        const placed *output = find(p, p->graph->outputs[part->outputs[i]]);
        p->is_in_place[i] = input >= 0 && place_in_input(p, output, p->graph->inputs[input]);
    }
}

/* A storage whose bytes are exactly an output's is computed in the caller's memory. */
static void place_outputs(planner *p) {
    for (int i = 0; i < p->segment->output_count; i++) {
        const placed *v = find(p, p->graph->outputs[p->segment->outputs[i]]);
        const layout *l = &v->layout;
        uint8_t room[RANK_MAX];
        const uint8_t *order = delivered_order(p->graph, p->segment->outputs[i], l, room);
        p->plan->output_layouts[i] = layout_dense(l->dtype, l->rank, l->shape, order);
        if (v->storage->buffer == NO_BUFFER && layout_is_dense(l, order) &&
            layout_count(l) == layout_count(&v->storage->layout))
            v->storage->buffer = p->plan->first_output + i;
    }
}

static void place_outgoing(planner *p) {
    plan *made = p->plan;
    made->first_temporary = made->first_block;
    for (int i = 0; i < p->segment->outgoing_count; i++) {
        const placed *v = find(p, p->segment->outgoing[i]);
        if (v->storage->buffer == NO_BUFFER) {
            v->storage->buffer = made->first_temporary++;
            made->block_bytes[v->storage->buffer - made->first_block] =
                dense_bytes(&v->storage->layout);
        }
        made->outgoing[i] = view_of(v);
    }
}

/* Stretches. */

/* An input of a graph of several segments may have views in any of them, so it is kept. */
static void mark_releasable(planner *p, bool when_safe) {
    const routine *r = p->stage->routine;
    if (r->stage_count > 1 || p->segment->output_count == 0)
        return;
    for (int i = 0, input = 0; i < p->segment->incoming_count; i++) {
        value v = p->segment->incoming[i];
        while (v->is.op == OP_INPUT && r->graph->inputs[input] != v)
            input++;
        p->incoming[i].input = v->is.op == OP_INPUT ? input + 1 : 0;
    }
    for (int id = p->segment->first; when_safe && id < p->segment->end; id++)
        if (node_may_end_run(p->graph->nodes[id]))
            p->safe_from = id + 1;
}

static void note_written(planner *p, int buffer) {
    int output = buffer - p->plan->first_output;
    if (output < 0 || buffer >= p->plan->first_block || p->is_due[output])
        return;
    p->is_due[output] = true;
    p->plan->due[p->open.output_end++] = output;
}

static status open_stretch(planner *p) {
    p->spent_bytes = 0;
    return p->plan->backend->schedule_create(p->plan->backend, p->threads, &p->open.schedule);
}

static status close_stretch(planner *p) {
    plan *made = p->plan;
    if (!memory_reserve(&made->stretches, &made->stretch_capacity, made->stretch_count + 1,
                        sizeof(stretch)))
        return RUSH_NO_MEMORY;
    p->open.step_end = made->step_count;
    made->stretches[made->stretch_count++] = p->open;
    p->open.schedule = NULL;
    return RUSH_OK;
}

/* Steps. */

static status take_temporary(planner *p, size_t bytes, int *buffer) {
    int index = 0;
    TRY(temporaries_take(&p->temporaries, bytes, &index));
    *buffer = p->plan->first_temporary + index;
    return RUSH_OK;
}

static status take_scratch(const step *self, size_t bytes, int *buffer) {
    planner *p = self->planner;
    if (!memory_reserve(&p->step_buffers, &p->step_buffer_capacity, p->step_buffer_count + 1,
                        sizeof(int)))
        return RUSH_NO_MEMORY;
    TRY(take_temporary(p, bytes, buffer));
    p->step_buffers[p->step_buffer_count++] = *buffer;
    return RUSH_OK;
}

static void free_if_last_read(planner *p, placed *storage, int id) {
    if (storage->last_read != id)
        return;
    if (storage->input > 0) {
        p->plan->spent[p->open.input_end++] = storage->input - 1;
        p->spent_bytes += dense_bytes(&storage->layout);
        storage->input = 0;
    }
    if (storage->buffer < p->plan->first_temporary)
        return;
    temporaries_give(&p->temporaries, storage->buffer - p->plan->first_temporary);
    storage->buffer = NO_BUFFER;
}

static status add_copy(planner *p, value copied, const view *to) {
    view source = view_of(find(p, copied));
    p->plan->steps[p->plan->step_count++] = (step_source){.node = copied, .is_copy = true};
    return p->plan->backend->schedule_copy(p->open.schedule, to, &source);
}

static status give_buffer(planner *p, placed *here) {
    if (here->buffer == NO_BUFFER)
        TRY(take_temporary(p, dense_bytes(&here->layout), &here->buffer));
    note_written(p, here->buffer);
    return RUSH_OK;
}

static status add_byproducts(planner *p, value n, view *views, int *count) {
    for (int id = n->id + 1; id < p->segment->end; id++) {
        if (p->graph->nodes[id]->is.op != OP_BYPRODUCT)
            break;
        placed *byproduct = find(p, p->graph->nodes[id]);
        TRY(give_buffer(p, byproduct));
        views[(*count)++] = view_of(byproduct);
    }
    return RUSH_OK;
}

/* Its operands and attributes lie in the planner's room for them. */
static status describe_step(planner *p, value n, step *what) {
    TRY(evaluate_attrs(p, n));
    for (int i = 0; i < n->is.operand_count; i++)
        p->operands[i] = view_of(find(p, n->is.operands[i]));
    *what = (step){.graph = p->graph,
                   .node = n,
                   .prepared = p->stage->routine->prepared[n->id],
                   .attrs = p->attrs,
                   .operands = p->operands,
                   .result = view_of(find(p, n)),
                   .scratch = take_scratch,
                   .planner = p};
    return RUSH_OK;
}

/* Fills `steps` with the feeders of the source's node, the latest first. */
static status describe_feeders(planner *p, step_source *source, step *steps) {
    value f = find(p, source->node)->feeder;
    for (int i = 0; f; i++, f = find(p, f)->feeder) {
        source->feeders[i] = f;
        TRY(describe_step(p, f, &steps[i]));
        steps[i].attrs = arena_copy(&p->scratch, p->attrs,
                                    (size_t)node_main(f)->is.attr_count * sizeof(int64_t));
        steps[i].operands =
            arena_copy(&p->scratch, p->operands, (size_t)f->is.operand_count * sizeof(view));
        if (!steps[i].attrs || !steps[i].operands)
            return RUSH_NO_MEMORY;
        steps[i].feeder = find(p, f)->feeder ? &steps[i + 1] : NULL;
    }
    return RUSH_OK;
}

static status add_kernel(planner *p, value n) {
    step_source *source = &p->plan->steps[p->plan->step_count++];
    *source = (step_source){.node = n};
    step what;
    step feeders[FEEDERS_MAX];
    TRY(describe_feeders(p, source, feeders));
    TRY(describe_step(p, n, &what));
    what.feeder = source->feeders[0] ? feeders : NULL;
    what.byproducts = p->operands + n->is.operand_count;
    TRY(add_byproducts(p, n, p->operands + n->is.operand_count, &what.byproduct_count));
    TRY(p->plan->backend->schedule_step(p->open.schedule, &what));
    for (; p->step_buffer_count > 0; p->step_buffer_count--)
        temporaries_give(&p->temporaries,
                         p->step_buffers[p->step_buffer_count - 1] - p->plan->first_temporary);
    return RUSH_OK;
}

static bool lies_as_result(const placed *x, value n, const layout *result) {
    return x->offset == 0 && x->layout.dtype == result->dtype && x->layout.rank == result->rank &&
           layout_count(&x->layout) == layout_count(result) &&
           layout_is_dense(&x->layout, n->order);
}

/* A temporary that a step is the last to read, and either patches or reads only as it writes.
 * Writing over it saves the memory, and copying it or fetching the result's cache lines. */
static placed *find_overwritable(const planner *p, value n, const layout *result) {
    placed *patched = find_patched(p, find(p, n));
    if (patched && patched->buffer >= p->plan->first_temporary)
        return patched;
    if (!node_is_elementwise(n) && (n->is.op != OP_FUSED || fused_anchor(n)))
        return NULL;
    for (int i = 0; i < n->is.operand_count; i++) {
        placed *storage = find(p, n->is.operands[i])->storage;
        bool fits = storage->last_read == n->id && storage->buffer >= p->plan->first_temporary;
        for (int k = 0; fits && k < n->is.operand_count; k++) {
            const placed *x = find(p, n->is.operands[k]);
            fits = x->storage != storage || lies_as_result(x, n, result);
        }
        if (fits)
            return storage;
    }
    return NULL;
}

static status add_node(planner *p, value n) {
    placed *here = find(p, n);
    if (n->is.op == OP_GUARD)
        return add_kernel(p, n);
    if (here->storage != here || layout_count(&here->layout) == 0 || n->is.op == OP_BYPRODUCT ||
        here->feeds)
        return RUSH_OK;
    placed *overwritten = here->buffer == NO_BUFFER ? find_overwritable(p, n, &here->layout) : NULL;
    if (overwritten) {
        here->buffer = overwritten->buffer;
        TRY(add_kernel(p, n));
        overwritten->buffer = NO_BUFFER;
        return RUSH_OK;
    }
    TRY(give_buffer(p, here));
    if (n->is.op != OP_RESHAPE)
        return add_kernel(p, n);
    const layout *l = &find(p, n->is.operands[0])->layout;
    view row_major = {layout_dense(l->dtype, l->rank, l->shape, NULL), here->buffer, 0};
    return add_copy(p, n->is.operands[0], &row_major);
}

/* Copies out, from number `*next` on, the outputs that are ready once node `id` is. */
static status add_outputs(planner *p, int id, int *next) {
    for (; *next < p->segment->output_count; ++*next) {
        value output = p->graph->outputs[p->segment->outputs[*next]];
        if (output->id > id)
            break;
        if (p->is_in_place[*next])
            continue;
        const placed *v = find(p, output);
        int buffer = p->plan->first_output + *next;
        note_written(p, buffer);
        if (v->storage->buffer != buffer && layout_count(&v->layout) > 0)
            TRY(add_copy(p, output, &(view){p->plan->output_layouts[*next], buffer, 0}));
    }
    return RUSH_OK;
}

static status add_steps(planner *p) {
    int next_output = 0;
    TRY(open_stretch(p));
    for (int id = p->segment->first; id < p->segment->end; id++) {
        value n = p->graph->nodes[id];
        if (!node_is_native(n))
            continue;
        if (p->spent_bytes >= SPENT_BYTES_MIN && id >= p->safe_from) {
            TRY(close_stretch(p));
            TRY(open_stretch(p));
        }
        TRY(add_node(p, n));
        TRY(add_outputs(p, id, &next_output));
        for (value f = n; f; f = find(p, f)->feeder)
            for (int i = 0; i < f->is.operand_count; i++)
                free_if_last_read(p, find(p, f->is.operands[i])->storage, id);
        free_if_last_read(p, find(p, n), id);
    }
    TRY(add_outputs(p, p->segment->end, &next_output));
    return close_stretch(p);
}

static status allocate_tables(planner *p) {
    const segment *part = p->segment;
    size_t nodes = (size_t)(part->end - part->first);
    int operands = 0;
    int attrs = 0;
    for (int id = part->first; id < part->end; id++) {
        value n = p->graph->nodes[id];
        int views =
            n->is.operand_count + (n->is.op == OP_FUSED ? n->is.regions[0]->output_count : 0);
        if (views > operands)
            operands = views;
        if (node_main(n)->is.attr_count > attrs)
            attrs = node_main(n)->is.attr_count;
    }
    p->incoming = arena_new(&p->scratch, (size_t)part->incoming_count, sizeof(placed));
    p->computed = arena_new(&p->scratch, nodes, sizeof(placed));
    p->operands = arena_new(&p->scratch, (size_t)operands, sizeof(view));
    p->attrs = arena_new(&p->scratch, (size_t)attrs, sizeof(int64_t));

    plan *made = p->plan;
    made->first_output = BUFFER_INCOMING + part->incoming_count;
    made->first_block = made->first_output + part->output_count;
    made->output_layouts = arena_new(&made->memory, (size_t)part->output_count, sizeof(layout));
    made->block_bytes = arena_new(&made->memory, (size_t)part->outgoing_count, sizeof(size_t));
    made->outgoing = arena_new(&made->memory, (size_t)part->outgoing_count, sizeof(view));
    made->steps = arena_new(&made->memory, nodes + (size_t)part->output_count, sizeof(step_source));
    made->due = arena_new(&made->memory, (size_t)part->output_count, sizeof(int));
    made->spent = arena_new(&made->memory, (size_t)part->incoming_count, sizeof(int));
    p->is_due = arena_new(&p->scratch, (size_t)part->output_count, sizeof(bool));
    p->is_in_place = arena_new(&p->scratch, (size_t)part->output_count, sizeof(bool));
    bool complete = made->due && made->spent && p->is_due && p->is_in_place && p->incoming &&
                    p->computed && p->operands && p->attrs && made->output_layouts &&
                    made->block_bytes && made->outgoing && made->steps;
    return complete ? RUSH_OK : RUSH_NO_MEMORY;
}

static status plan_segment(planner *p, const held *slots, const call *c) {
    plan *made = p->plan;
    TRY(allocate_tables(p));
    place_incoming(p, slots);
    if (c->release)
        mark_releasable(p, c->releases_when_safe);
    for (int id = p->segment->first; id < p->segment->end; id++)
        if (node_is_native(p->graph->nodes[id]))
            TRY(place_node(p, p->graph->nodes[id]));
    link_feeders(p);
    place_replacements(p, c);
    place_outputs(p);
    place_outgoing(p);
    TRY(add_steps(p));

    made->buffer_count = made->first_temporary + (int)p->temporaries.count;
    made->temporary_offsets = arena_new(&made->memory, p->temporaries.count, sizeof(size_t));
    if (!made->temporary_offsets)
        return RUSH_NO_MEMORY;
    size_t start = 0;
    for (size_t i = 0; i < made->stretch_count; i++) {
        size_t bytes = made->backend->schedule_workspace(made->stretches[i].schedule);
        start = bytes > start ? bytes : start;
    }
    return temporaries_lay_out(&p->temporaries, start, made->temporary_offsets,
                               &made->workspace_bytes);
}

status plan_create(const backend *be, const stage *s, const held *slots, const call *c,
                   plan **result) {
    plan *made = memory_new(1, sizeof(plan));
    if (!made)
        return RUSH_NO_MEMORY;
    made->backend = be;
    planner p = {.stage = s,
                 .segment = &s->segment,
                 .graph = s->routine->graph,
                 .symbols = c->symbols,
                 .plan = made,
                 .threads = c->threads};
    status outcome = plan_segment(&p, slots, c);
    if (p.open.schedule)
        be->schedule_destroy(p.open.schedule);
    arena_free(&p.scratch);
    temporaries_free(&p.temporaries);
    memory_free(p.step_buffers);
    if (outcome == RUSH_OK)
        *result = made;
    else
        plan_destroy(made);
    return outcome;
}

void plan_destroy(plan *p) {
    for (size_t i = 0; i < p->stretch_count; i++)
        p->backend->schedule_destroy(p->stretches[i].schedule);
    memory_free(p->stretches);
    arena_free(&p->memory);
    memory_free(p);
}
