/* Runs a program: each native segment through its plan, then the control node after it. */
#include "runtime/execution.h"

#include <string.h>

/* A plan's buffers in one run. */
typedef struct buffers {
    void **addresses;
    block **owners;
    double *seconds; /* for each step, if the run is profiled */
} buffers;

static status buffers_make(execution *e, const plan *p, buffers *b) {
    size_t count = (size_t)p->buffer_count;
    size_t timed = e->call->profile ? (size_t)p->step_count : 0;
    size_t bytes = timed * sizeof(double) + count * (sizeof(void *) + sizeof(block *));
    double *memory = workspace_area(e->workspace, AREA_BUFFERS, bytes);
    if (!memory)
        return RUSH_NO_MEMORY;
    memset(memory, 0, bytes);
    b->seconds = timed ? memory : NULL;
    b->addresses = (void **)(memory + timed);
    b->owners = (block **)(b->addresses + count);
    return RUSH_OK;
}

static void bind_incoming(const execution *e, const stage *s, const buffers *b) {
    const routine *r = s->routine;
    for (int i = 0; i < s->segment.incoming_count; i++) {
        value v = s->segment.incoming[i];
        if (!v->constant) {
            const held *slot = &e->slots[r->slots[v->id]];
            b->addresses[BUFFER_INCOMING + i] = slot->tensor.data;
            b->owners[BUFFER_INCOMING + i] = slot->owner;
        } else if (r->pinned[v->id]) {
            b->addresses[BUFFER_INCOMING + i] = constant_data(v->constant);
        }
    }
}

static status bind_blocks(execution *e, const plan *p, const buffers *b) {
    for (int i = p->first_block; i < p->first_temporary; i++) {
        b->owners[i] = block_take(e->workspace, p->block_bytes[i - p->first_block]);
        if (!b->owners[i])
            return RUSH_NO_MEMORY;
        b->addresses[i] = b->owners[i]->data;
    }
    return RUSH_OK;
}

static status run_stretches(const execution *e, const stage *s, const plan *p, const buffers *b,
                            void *memory) {
    call *c = e->call;
    stretch done = {0};
    for (const stretch *now = p->stretches; now < p->stretches + p->stretch_count; now++) {
        for (const int *i = p->due + done.output_end; i < p->due + now->output_end; i++)
            TRY(c->allocate(c->context, s->segment.outputs[*i], &p->output_layouts[*i],
                            &b->addresses[p->first_output + *i]));
        double *seconds = b->seconds ? b->seconds + done.step_end : NULL;
        schedule_run run = {b->addresses, memory, seconds, &c->failed_guard, e->is_odd};
        if (now->step_end > done.step_end)
            TRY(p->backend->schedule_run(now->schedule, &run));
        if (now + 1 < p->stretches + p->stretch_count)
            c->release(c->context, p->spent + done.input_end, now->input_end - done.input_end);
        done = *now;
    }
    return RUSH_OK;
}

static status run_plan(execution *e, const stage *s, const plan *p, const buffers *b) {
    TRY(bind_blocks(e, p, b));
    bind_incoming(e, s, b);
    char *memory = workspace_area(e->workspace, AREA_TENSORS, p->workspace_bytes);
    if (!memory)
        return RUSH_NO_MEMORY;
    /* Never read, but an empty value may keep this address after the area has moved. */
    b->addresses[BUFFER_EMPTY] = e->slots;
    for (int i = p->first_temporary; i < p->buffer_count; i++)
        b->addresses[i] = memory + p->temporary_offsets[i - p->first_temporary];

    TRY(run_stretches(e, s, p, b, memory));
    if (b->seconds)
        TRY(profile_add(e->call->profile, p, e->sizes, e->call->symbols, b->seconds));

    for (int i = 0; i < s->segment.outgoing_count; i++) {
        const view *v = &p->outgoing[i];
        held *slot = &e->slots[s->routine->slots[s->segment.outgoing[i]->id]];
        slot->tensor.data = (char *)b->addresses[v->buffer] + v->offset;
        slot->tensor.layout = v->layout;
        slot->owner = block_retain(b->owners[v->buffer]);
    }
    return RUSH_OK;
}

static status run_segment(execution *e, const stage *s) {
    plan *p = NULL;
    TRY(plan_acquire(e->program, s, e->slots, e->call, e->key, &p));
    buffers b = {0};
    status outcome = buffers_make(e, p, &b);
    if (outcome == RUSH_OK) {
        outcome = run_plan(e, s, p, &b);
        for (int i = p->first_block; i < p->first_temporary; i++)
            block_release(e->workspace, b.owners[i]);
    }
    plan_release(p);
    return outcome;
}

status run_routine(execution *e, const routine *r) {
    for (int i = 0; i < r->stage_count; i++) {
        const stage *s = &r->stages[i];
        if (s->has_work)
            TRY(run_segment(e, s));
        if (s->segment.control)
            TRY(run_control(e, s));
        for (int k = 0; k < s->last_read_count; k++)
            slot_release(e, &e->slots[s->last_reads[k]]);
    }
    return RUSH_OK;
}

static status run_root(execution *e) {
    const program *p = e->program;
    size_t bytes = (size_t)p->slot_count * sizeof(held) +
                   (size_t)p->host_tensors_max * sizeof(tensor) +
                   (size_t)p->key_length_max * sizeof(int64_t) +
                   (size_t)sizes_symbol_count(e->sizes) * sizeof(int);
    e->slots = workspace_area(e->workspace, AREA_STATE, bytes);
    if (!e->slots)
        return RUSH_NO_MEMORY;
    e->host_tensors = (tensor *)(e->slots + p->slot_count);
    e->key = (int64_t *)(e->host_tensors + p->host_tensors_max);
    e->bound = (int *)(e->key + p->key_length_max);

    for (int i = 0; i < p->slot_count; i++)
        e->slots[i].owner = NULL;
    for (int i = 0; i < p->graph->input_count; i++)
        e->slots[p->root.slots[p->graph->inputs[i]->id]].tensor = e->call->inputs[i];
    status outcome = run_routine(e, &p->root);
    for (int i = 0; outcome != RUSH_OK && i < p->slot_count; i++)
        slot_release(e, &e->slots[i]);
    return outcome;
}

status program_run(program *p, call *c) {
    if (c->threads < 1)
        return fail(RUSH_INVALID, "a run needs at least one thread, not %d", c->threads);
    c->failed_guard = -1;
    TRY(symbols_enter(p, c));
    execution e = {.program = p, .call = c, .sizes = p->graph->sizes};
    TRY(pool_take(&e.workspace));
    status outcome = run_root(&e);
    pool_give(e.workspace);
    return outcome;
}
