/* The gradient of `while`: a second loop that undoes the iterations from the last to the first.
 *
 * Each step reads the values that the forward loop stacks, and computes the rest again from that
 * iteration's carried values. If those are not stacked, the forward loop is repeated to stack them.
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
} reversal;

static void *new_list(const reversal *v, int count, size_t size) {
    return graph_alloc(v->graph, (size_t)count, size);
}

/* The gradient of the loop's result that this output of the body becomes. */
static value output_gradient(const reversal *v, int output) {
    return v->p->result_gradients[output - 1];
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
        if (op_table[body->outputs[i]->is.op].family != FAMILY_LEAF)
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
    for (int i = v->first_fixed; i < body->output_count; i++) {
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
        if (lacks_history(v, i))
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

static void repeat_for_histories(reversal *v) {
    replay r = plan_repeat(v);
    counted_loop loop = loop_begin(v->graph, v->trips, v->operand_count);
    if (graph_failed(v->graph))
        return;
    replay_give_input(&r, 0, loop.iteration);
    for (int i = 1; i < v->operand_count; i++) {
        if (replay_needs_input(&r, i)) {
            value x = v->p->x[i];
            replay_give_input(&r, i,
                              i < v->first_fixed ? loop_carry(&loop, x) : loop_pass(&loop, x));
        }
    }
    replay_into(loop.body, &r);
    for (int i = 1; i < v->first_fixed; i++)
        if (replay_needs_input(&r, i))
            graph_output(loop.body, replayed(&r, v->body->outputs[i]));
    for (int i = 1; i < v->first_fixed; i++)
        if (lacks_history(v, i))
            graph_output(loop.body, replayed(&r, v->body->inputs[i]));
    value repeat = loop_end(&loop);
    for (int i = 1, result = loop.carried_count; i < v->first_fixed; i++)
        if (lacks_history(v, i))
            v->histories[i] = emit_result(v->graph, repeat, result++);
}

static void find_histories(reversal *v) {
    bool complete = true;
    for (int i = 1; i < v->first_fixed; i++) {
        if (lacks_history(v, i))
            v->histories[i] = history_in_results(v, i);
        complete = complete && !lacks_history(v, i);
    }
    if (!complete)
        repeat_for_histories(v);
}

/* The reverse loop. It carries the gradient of each seeded carried value and the sum so far for
 * each fixed operand, and stacks what the hoisted uses need. */

static bool carries_gradient(const reversal *v, int operand) {
    return operand < v->first_fixed ? v->seeded[operand] : step_gradient(v, operand) != NULL;
}

static void start_gradients(const reversal *v, counted_loop *loop, value *carried) {
    for (int i = 1; i < v->operand_count; i++) {
        if (!carries_gradient(v, i))
            continue;
        value last = i < v->first_fixed ? output_gradient(v, i) : NULL;
        carried[i] = loop_carry(loop, last ? last : emit_zeros(v->graph, v->p->x[i]->type));
    }
}

static void give_step_inputs(reversal *v, counted_loop *loop, const value *carried) {
    graph *body = loop->body;
    replay *r = &v->step.replay;
    value last = emit_size(v->graph, RUSH_I64, size_sub(body, v->trips, 1));
    value time = emit_sub(body, loop_pass(loop, last), loop->iteration);
    replay_give_input(r, 0, time);
    for (int i = 1; i < v->operand_count; i++) {
        if (!replay_needs_input(r, i))
            continue;
        value passed = loop_pass(loop, i < v->first_fixed ? v->histories[i] : v->p->x[i]);
        replay_give_input(r, i, i < v->first_fixed ? emit_take(body, passed, time, 0) : passed);
    }
    for (int i = 1; i < v->body->output_count; i++) {
        int seed = v->operand_count + i;
        if (i < v->first_fixed)
            replay_give_input(r, seed, carried[i]);
        else if (replay_needs_input(r, seed))
            replay_give_input(r, seed,
                              emit_take(body, loop_pass(loop, output_gradient(v, i)), time, 0));
    }
    for (int i = v->first_fixed; i < v->body->output_count; i++) {
        value stacked = in_step(v, v->body->outputs[i]);
        if (replay_is_owed(r, stacked))
            replay_give(r, stacked, emit_take(body, loop_pass(loop, forward_stack(v, i)), time, 0));
    }
}

static void give_step_outputs(const reversal *v, graph *body, const value *carried) {
    const replay *r = &v->step.replay;
    for (int i = 1; i < v->operand_count; i++) {
        if (!carries_gradient(v, i))
            continue;
        value dx = replayed(r, step_gradient(v, i));
        if (i >= v->first_fixed)
            dx = emit_accumulate(body, carried[i], dx);
        graph_output(body, dx ? dx : emit_zeros(body, carried[i]->type));
    }
    for (int id = 0; id < v->body->node_count; id++) {
        if (is_hoisted_use(v, id)) {
            graph_output(body, replayed(r, v->step.gradients[id]));
            graph_output(body, replayed(r, in_step(v, partner_of(v->body->nodes[id]))));
        }
    }
}

static void read_gradients(const reversal *v, value loop) {
    graph *g = v->graph;
    value *dx = v->p->dx;
    int result = 0;
    for (int i = 1; i < v->operand_count; i++)
        if (carries_gradient(v, i))
            dx[i] = emit_result(g, loop, result++);
    for (int id = 0; id < v->body->node_count; id++) {
        if (!is_hoisted_use(v, id))
            continue;
        value gradients = emit_result(g, loop, result++);
        value partners = emit_result(g, loop, result++);
        value part = emit_hoisted_gradient(g, v->p, v->body->nodes[id], gradients, partners);
        dx[v->sources[id]] = emit_accumulate(g, dx[v->sources[id]], part);
    }
}

static void run_backwards(reversal *v) {
    value *carried = (value *)new_list(v, v->operand_count, sizeof(value));
    counted_loop loop =
        loop_begin(v->graph, v->trips, 2 * (v->operand_count + v->body->output_count));
    if (graph_failed(v->graph))
        return;
    start_gradients(v, &loop, carried);
    give_step_inputs(v, &loop, carried);
    replay_into(loop.body, &v->step.replay);
    give_step_outputs(v, loop.body, carried);
    read_gradients(v, loop_end(&loop));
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
    if (!differentiate_step(&v))
        return;
    find_histories(&v);
    run_backwards(&v);
}
