/* The gradient of `while`: a second loop that undoes the iterations from the last to the first.
 *
 * Each step reads the values that the forward loop stacks, and computes the rest again from that
 * iteration's carried values. If those are not stacked, the forward loop is repeated to stack them.
 *
 * A stack of values that vary is read from its end, with a cursor that the reverse loop carries.
 * Each step binds the sizes that its iteration began with, which the repeat stacks too.
 *
 * Operand i, the body's input i and, if it is carried, the body's output i go together. */
#include "passes/grad/hoist.h"
#include "passes/grad/paths.h"
#include "passes/grad/regions.h"

typedef struct reversal {
    graph *graph;
    const pullback *p;
    const graph *body;
    int first_fixed, operand_count;
    dim trips;

    bool *seeded; /* by output of the body */
    int *sources; /* by node of the body, from find_hoisted_uses */
    derivative step;
    value *histories; /* by operand: a stack of what it was as each iteration began */
    value *lengths;   /* by operand, for those that bind a size: a stack of that */
} reversal;

static void *new_list(const reversal *v, int count, size_t size) {
    return graph_alloc(v->graph, (size_t)count, size);
}

/* The gradient of the loop's result that this output of the body becomes. */
static value output_gradient(const reversal *v, int output) {
    return v->p->result_gradients[output - 1];
}

/* The attributes that make this output of the body vary, or NULL. */
static const dim *varying(const reversal *v, int output) {
    return loop_varying(v->p->is, output - 1);
}

/* Whether a carried value is the first to give its symbol a value. */
static bool binds_size(const reversal *v, int carried) {
    const dim *own = varying(v, carried);
    if (!own)
        return false;
    for (const dim *other = &v->p->is->attrs[WHILE_VARYING]; other < own; other += VARYING_ATTRS)
        if (other[VARYING_INSIDE] == own[VARYING_INSIDE])
            return false;
    return true;
}

static value step_gradient(const reversal *v, int operand) {
    return v->step.gradients[v->body->inputs[operand]->id];
}

/* Seeds each carried value that a gradient reaches, after however many iterations. */
static void find_seeded_outputs(reversal *v, bool *reached) {
    const graph *body = v->body;
    for (int i = 1; i < body->output_count; i++)
        v->seeded[i] = output_gradient(v, i) != NULL;
    for (bool grew = true; grew;) {
        for (int i = 1; i < body->output_count; i++)
            reached[body->outputs[i]->id] |= v->seeded[i];
        mark_gradient_targets(body, reached);
        grew = false;
        for (int i = 1; i < v->first_fixed; i++) {
            grew |= reached[body->inputs[i]->id] && !v->seeded[i];
            v->seeded[i] |= reached[body->inputs[i]->id];
        }
    }
}

static bool is_hoisted_use(const reversal *v, int id) {
    return v->sources[id] > 0 && v->step.gradients[id];
}

/* The step is a copy of the body, whose nodes keep their ids. */
static value in_step(const reversal *v, value n) {
    return v->step.replay.from->nodes[n->id];
}

static bool differentiate_step(reversal *v) {
    const graph *body = v->body;
    bool *reached = new_list(v, body->node_count, sizeof(bool));
    bool *chosen = new_list(v, body->node_count, sizeof(bool));
    bool *hoisted = new_list(v, v->operand_count, sizeof(bool));
    if (graph_failed(v->graph))
        return false;
    find_seeded_outputs(v, reached);
    find_hoisted_uses(v->graph, v->p, hoisted, v->sources);
    for (int id = 0; id < body->node_count; id++)
        chosen[id] = v->sources[id] > 0;
    for (int i = 1; i < v->operand_count; i++)
        chosen[body->inputs[i]->id] =
            i < v->first_fixed ? v->seeded[i] : v->p->wanted[i] && !hoisted[i];
    v->step = differentiate_region(v->graph, v->p->y, body, v->seeded, chosen);
    if (graph_failed(v->graph))
        return false;
    for (int id = 0; id < body->node_count; id++)
        if (is_hoisted_use(v, id))
            replay_want(&v->step.replay, in_step(v, partner_of(body->nodes[id])));
    for (int i = v->first_fixed; i < body->output_count; i++)
        if (op_table[body->outputs[i]->is.op].family != FAMILY_LEAF && !varying(v, i))
            replay_promise(&v->step.replay, in_step(v, body->outputs[i]));
    replay_complete(v->graph, &v->step.replay);
    return !graph_failed(v->graph);
}

/* The carried values of each iteration. */

static value forward_stack(const reversal *v, int output) {
    return emit_result(v->graph, v->p->y, output - 1);
}

static value history_in_results(const reversal *v, int carried) {
    const graph *body = v->body;
    for (int i = v->first_fixed; i < body->output_count && !varying(v, carried); i++) {
        if (varying(v, i))
            continue;
        if (body->outputs[i] == body->inputs[carried])
            return forward_stack(v, i);
        if (body->outputs[i] == body->outputs[carried]) {
            value first = emit_unsqueeze(v->graph, v->p->x[carried], 0);
            return emit_concat(v->graph, (value[]){first, forward_stack(v, i)}, 2, 0);
        }
    }
    return NULL;
}

static bool lacks_history(const reversal *v, int carried) {
    return replay_needs_input(&v->step.replay, carried) && !v->histories[carried];
}

/* The part of the body on which the missing histories depend. */
static replay plan_repeat(const reversal *v) {
    const graph *body = v->body;
    replay r = replay_of(v->graph, body);
    for (int i = 1; i < v->first_fixed; i++)
        if (lacks_history(v, i) || binds_size(v, i))
            replay_want(&r, body->inputs[i]);
    for (bool grew = true; grew && !graph_failed(v->graph);) {
        replay_complete(v->graph, &r);
        grew = false;
        for (int i = 1; i < v->first_fixed; i++) {
            if (replay_needs_input(&r, i) && !r.needed[body->outputs[i]->id]) {
                replay_want(&r, body->outputs[i]);
                grew = true;
            }
        }
    }
    return r;
}

static value repeat_operand(const reversal *v, loop_builder *loop, int operand) {
    value x = v->p->x[operand];
    if (operand >= v->first_fixed)
        return loop_pass(loop, x);
    const dim *attrs = varying(v, operand);
    return attrs ? loop_carry_varying(loop, x, attrs[VARYING_INSIDE], attrs[VARYING_OUTSIDE])
                 : loop_carry(loop, x);
}

static void stack_histories(const reversal *v, loop_builder *loop, const replay *r) {
    dim total = 0; /* of the latest size to be bound, which most values share */
    dim inside = 0;
    for (int i = 1; i < v->first_fixed; i++) {
        const dim *attrs = varying(v, i);
        if (binds_size(v, i))
            graph_output(loop->body, emit_size(loop->body, RUSH_I64, attrs[VARYING_INSIDE]));
        if (!lacks_history(v, i))
            continue;
        if (attrs && attrs[VARYING_INSIDE] != inside) {
            inside = attrs[VARYING_INSIDE];
            total = size_found_later(v->graph);
        }
        if (attrs)
            loop_join(loop, replayed(r, v->body->inputs[i]), total);
        else
            graph_output(loop->body, replayed(r, v->body->inputs[i]));
    }
}

static void repeat_for_histories(reversal *v) {
    replay r = plan_repeat(v);
    loop_builder loop = loop_begin(v->graph, v->trips, 2 * v->operand_count);
    if (graph_failed(v->graph))
        return;
    replay_give_input(&r, 0, loop.iteration);
    for (int i = 1; i < v->operand_count; i++)
        if (replay_needs_input(&r, i))
            replay_give_input(&r, i, repeat_operand(v, &loop, i));
    replay_into(loop.body, &r);
    if (graph_failed(v->graph))
        return;
    for (int i = 1; i < v->first_fixed; i++)
        if (replay_needs_input(&r, i))
            graph_output(loop.body, replayed(&r, v->body->outputs[i]));
    stack_histories(v, &loop, &r);
    value repeat = loop_end(&loop);
    for (int i = 1, result = loop.carried_count; i < v->first_fixed; i++) {
        if (binds_size(v, i))
            v->lengths[i] = emit_result(v->graph, repeat, result++);
        if (lacks_history(v, i))
            v->histories[i] = emit_result(v->graph, repeat, result++);
    }
}

static void find_histories(reversal *v) {
    bool complete = true;
    for (int i = 1; i < v->first_fixed; i++) {
        if (lacks_history(v, i))
            v->histories[i] = history_in_results(v, i);
        complete = complete && !lacks_history(v, i) && !binds_size(v, i);
    }
    if (!complete)
        repeat_for_histories(v);
}

/* The reverse loop. It carries the gradient of each seeded carried value, the sum so far for each
 * fixed operand, and the cursors. It stacks what the hoisted uses need. */

typedef struct reverse_loop {
    loop_builder builder;
    value time;       /* the iteration that a step undoes */
    value *gradients; /* by operand */
    value *cursors;   /* by output of the body: where this step's rows end, and then start */
} reverse_loop;

static bool carries_gradient(const reversal *v, int operand) {
    return operand < v->first_fixed ? v->seeded[operand] : step_gradient(v, operand) != NULL;
}

static bool needs_seed(const reversal *v, int output) {
    return replay_needs_input(&v->step.replay, v->operand_count + output);
}

/* The stack that a step reads for this output of the body, or NULL: a carried value's history, or
 * a stacked value's gradient. */
static value stack_to_read(const reversal *v, int output) {
    if (output < v->first_fixed)
        return replay_needs_input(&v->step.replay, output) ? v->histories[output] : NULL;
    return needs_seed(v, output) ? output_gradient(v, output) : NULL;
}

static value carry_gradient(const reversal *v, loop_builder *loop, int operand) {
    graph *g = v->graph;
    value x = v->p->x[operand];
    if (operand >= v->first_fixed)
        return loop_carry(loop, emit_zeros(g, x->type));
    value last = output_gradient(v, operand);
    last = last ? last : emit_zeros(g, v->p->y->results[operand - 1]);
    return varying(v, operand)
               ? loop_carry_varying(loop, last, size_found_later(g), size_along(g, x, 0))
               : loop_carry(loop, last);
}

static void start_carried(const reversal *v, reverse_loop *loop) {
    graph *g = v->graph;
    for (int i = 1; i < v->operand_count; i++)
        if (carries_gradient(v, i))
            loop->gradients[i] = carry_gradient(v, &loop->builder, i);
    for (int i = 1; i < v->body->output_count; i++) {
        value stack = varying(v, i) ? stack_to_read(v, i) : NULL;
        if (stack)
            loop->cursors[i] =
                loop_carry(&loop->builder, emit_size(g, RUSH_I64, size_along(g, stack, 0)));
    }
}

static value at_time(reverse_loop *loop, value stack) {
    return emit_take(loop->builder.body, loop_pass(&loop->builder, stack), loop->time, 0);
}

/* This step's part of stack_to_read, which stands for `part` of the body. */
static value read_stack(const reversal *v, reverse_loop *loop, int output, value part) {
    graph *body = loop->builder.body;
    value stack = stack_to_read(v, output);
    value *cursor = &loop->cursors[output];
    if (!*cursor)
        return at_time(loop, stack);
    dim length = size_along(body, part, 0);
    *cursor = emit_sub(body, *cursor, emit_size(body, RUSH_I64, length));
    value rows = emit_add(body, emit_iota(body, length, 0, 1), *cursor);
    return emit_take(body, loop_pass(&loop->builder, stack), rows, 0);
}

static void give_step_inputs(reversal *v, reverse_loop *loop) {
    graph *body = loop->builder.body;
    replay *r = &v->step.replay;
    value last = emit_size(v->graph, RUSH_I64, size_sub(body, v->trips, 1));
    loop->time = emit_sub(body, loop_pass(&loop->builder, last), loop->builder.iteration);
    replay_give_input(r, 0, loop->time);
    for (int i = 1; i < v->first_fixed; i++)
        if (binds_size(v, i))
            emit_node(body, OP_BIND, (value[]){at_time(loop, v->lengths[i])}, 1,
                      &varying(v, i)[VARYING_INSIDE], 1);
    for (int i = 1; i < v->operand_count; i++)
        if (replay_needs_input(r, i))
            replay_give_input(r, i,
                              i < v->first_fixed ? read_stack(v, loop, i, v->body->inputs[i])
                                                 : loop_pass(&loop->builder, v->p->x[i]));
    for (int i = v->first_fixed; i < v->body->output_count; i++) {
        value stacked = in_step(v, v->body->outputs[i]);
        if (replay_is_owed(r, stacked) && !varying(v, i))
            replay_give(r, stacked, at_time(loop, forward_stack(v, i)));
    }
}

/* These come once the step has bound their sizes. A carried gradient that varies has an equal size
 * under another symbol. A slice would make that a guard, so it is taken by index. */
static void give_seeds(reversal *v, reverse_loop *loop) {
    graph *body = loop->builder.body;
    for (int i = 1; i < v->body->output_count; i++) {
        if (!needs_seed(v, i))
            continue;
        value output = v->body->outputs[i];
        value seed = i < v->first_fixed ? loop->gradients[i] : read_stack(v, loop, i, output);
        if (i < v->first_fixed && varying(v, i))
            seed = emit_take(body, seed, emit_iota(body, size_along(body, output, 0), 0, 1), 0);
        replay_give_input(&v->step.replay, v->operand_count + i, seed);
    }
}

static void give_step_outputs(const reversal *v, reverse_loop *loop) {
    graph *body = loop->builder.body;
    const replay *r = &v->step.replay;
    for (int i = 1; i < v->operand_count; i++) {
        if (!carries_gradient(v, i))
            continue;
        value dx = replayed(r, step_gradient(v, i));
        if (i >= v->first_fixed)
            dx = emit_accumulate(body, loop->gradients[i], dx);
        graph_output(body, dx ? dx : emit_zeros(body, v->body->inputs[i]->type));
    }
    for (int i = 1; i < v->body->output_count; i++)
        if (loop->cursors[i])
            graph_output(body, loop->cursors[i]);
    for (int id = 0; id < v->body->node_count; id++) {
        value use = v->body->nodes[id];
        if (is_hoisted_use(v, id))
            stack_hoisted_use(&loop->builder, v->p, use, replayed(r, v->step.gradients[id]),
                              replayed(r, in_step(v, partner_of(use))));
    }
}

static void read_gradients(const reversal *v, value loop, int first_stack) {
    graph *g = v->graph;
    value *dx = v->p->dx;
    for (int i = 1, result = 0; i < v->operand_count; i++)
        if (carries_gradient(v, i))
            dx[i] = emit_result(g, loop, result++);
    for (int id = 0, result = first_stack; id < v->body->node_count; id++) {
        if (!is_hoisted_use(v, id))
            continue;
        value gradients = emit_result(g, loop, result++);
        value partners = emit_result(g, loop, result++);
        value part = emit_hoisted_gradient(g, v->p, v->body->nodes[id], gradients, partners);
        dx[v->sources[id]] = emit_accumulate(g, dx[v->sources[id]], part);
    }
}

static void run_backwards(reversal *v) {
    const graph *body = v->body;
    int capacity = 3 * (v->operand_count + body->output_count) + 2 * body->node_count;
    reverse_loop loop = {.builder = loop_begin(v->graph, v->trips, capacity),
                         .gradients = (value *)new_list(v, v->operand_count, sizeof(value)),
                         .cursors = (value *)new_list(v, body->output_count, sizeof(value))};
    if (graph_failed(v->graph))
        return;
    start_carried(v, &loop);
    give_step_inputs(v, &loop);
    replay_until(loop.builder.body, &v->step.replay, body->node_count);
    give_seeds(v, &loop);
    replay_into(loop.builder.body, &v->step.replay);
    if (graph_failed(v->graph))
        return;
    give_step_outputs(v, &loop);
    read_gradients(v, loop_end(&loop.builder), loop.builder.carried_count);
}

void grad_while(graph *g, const pullback *p) {
    reversal v = {.graph = g,
                  .p = p,
                  .body = p->is->regions[0],
                  .first_fixed = 1 + (int)p->is->attrs[WHILE_CARRIED],
                  .operand_count = p->is->operand_count,
                  .trips = p->is->attrs[WHILE_TRIPS]};
    v.seeded = new_list(&v, v.body->output_count, sizeof(bool));
    v.sources = new_list(&v, v.body->node_count, sizeof(int));
    v.histories = (value *)new_list(&v, v.first_fixed, sizeof(value));
    v.lengths = (value *)new_list(&v, v.first_fixed, sizeof(value));
    if (!differentiate_step(&v))
        return;
    find_histories(&v);
    run_backwards(&v);
}
