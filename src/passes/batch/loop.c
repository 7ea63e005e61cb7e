/* The batching rule of `while`. The new loop carries the state of the examples that are still in
 * it, and stacks the state of those that leave. So an iteration's cost follows its own examples.
 *
 * Operand i, the body's input i and, if it is carried, the body's output i go together. */
#include "passes/batch/loop.h"

#include "passes/batch/rules.h"

/* The body of the new loop. Its lists are by old node, or by old operand. */
typedef struct step {
    loop_builder loop;
    batcher *b;            /* the examples of an iteration */
    value examples;        /* their indices in `entering`, if some may leave */
    value *data, *lengths; /* as they are carried */
    batched *values;
    const batched **map;
    batcher *staying, *leaving;
    parting parts;
    dim visits;
} step;

static dim limit_of(const looping *l) {
    return l->node->is.attrs[WHILE_LIMIT];
}

static const dim *varying(const looping *l, int operand) {
    return loop_varying(&l->node->is, operand - 1);
}

static bool is_batched(const looping *l, int operand) {
    return l->varies[l->body->inputs[operand]->id];
}

uint32_t loop_row_axes(const looping *l, int result) {
    value v = result < l->carried ? l->body->inputs[1 + result] : l->body->outputs[1 + result];
    return batch_ragged_axes(l->b, v->type) | (varying(l, 1 + result) != NULL);
}

/* Planning. */

/* A carried value is batched if it is so in any iteration. */
static void find_batched_values(looping *l) {
    const graph *body = l->body;
    for (int i = 1; i < body->input_count; i++) {
        const dim *attrs = i <= l->carried ? varying(l, i) : NULL;
        if (attrs)
            l->b->pass->shared[size_symbol_index(body->sizes, attrs[VARYING_INSIDE])] = false;
        l->varies[body->inputs[i]->id] = l->in[i].is_batched || attrs;
    }
    for (bool grew = true; grew;) {
        find_varying_nodes(l->b, body, l->varies);
        grew = false;
        for (int i = 1; i <= l->carried; i++) {
            grew = grew || (l->varies[body->outputs[i]->id] && !is_batched(l, i));
            l->varies[body->inputs[i]->id] |= l->varies[body->outputs[i]->id];
        }
    }
}

static bool is_true(value v) {
    double x = 0;
    return value_as_real(v, &x) && x != 0;
}

static bool limit_is_at_least(const looping *l, int64_t least) {
    return size_apply(l->b->to->sizes, SIZE_LE, least, limit_of(l)) == 1;
}

/* Whether nothing but the limit ends the loop. If its count of trips must equal that, a first
 * condition can only fail the run. */
static bool is_counted(const looping *l) {
    value again = l->body->outputs[0];
    for (int i = 1 + l->carried; i < l->body->input_count; i++)
        if (again == l->body->inputs[i] && !l->in[i].is_batched)
            again = l->in[i].data;
    bool starts = is_true(l->in[0].data) || l->node->is.attrs[WHILE_TRIPS] == limit_of(l);
    return starts && is_true(again) && limit_is_at_least(l, 0);
}

static departure find_departure(const looping *l) {
    if (batch_is_ragged(l->b, limit_of(l)))
        return is_counted(l) ? LAST_LEAVE : ANY_LEAVE;
    return l->in[0].is_batched || l->varies[l->body->outputs[0]->id] ? ANY_LEAVE : NONE_LEAVE;
}

/* `go`, unless `trips` have reached the limit. */
static value within_limit(const looping *l, batcher *b, value go, value trips) {
    if (limit_of(l) == -1)
        return go;
    value limits = batch_evaluate(b, size_simplify(b->to->sizes, limit_of(l)));
    return emit_binary(b->to, OP_AND, go, emit_binary(b->to, OP_NE, limits, trips));
}

/* The first `count` rows, and the rest. */
static value head(graph *g, value x, dim count) {
    return emit_slice(g, x, 0, 0, count, 1);
}

static value tail(graph *g, value x, dim count) {
    return emit_slice(g, x, 0, count, size_sub(g, size_along(g, x, 0), count), 1);
}

static parting sort_by_limit(const looping *l) {
    batcher *b = l->b;
    graph *g = b->to;
    value limits = batch_sizes(b, limit_of(l));
    if (!is_true(l->in[0].data))
        expect_sizes(b, limit_of(l), emit_keep(g, batch_packed(b, l->in[0]), limits));
    value order = emit_node(g, OP_ARGSORT, &limits, 1, (dim[]){b->count, true}, 2);
    value enters = emit_cast(g, emit_cast(g, limits, RUSH_BOOL), RUSH_I64);
    dim count =
        limit_is_at_least(l, 1) ? b->count : batch_bind_count(b, emit_along(g, OP_SUM, enters, 0));
    return (parting){head(g, order, count), tail(g, order, count), emit_size(g, RUSH_BOOL, count)};
}

static void find_entering_examples(looping *l) {
    batcher *b = l->b;
    value none = graph_integer(b->to, RUSH_I64, 0);
    if (l->departure == NONE_LEAVE) {
        l->entering = b;
        if (!is_true(l->in[0].data) || !(limit_of(l) == -1 || limit_is_at_least(l, 1)))
            l->parts.any = within_limit(l, b, l->in[0].data, none);
        return;
    }
    l->parts = l->departure == LAST_LEAVE
                   ? sort_by_limit(l)
                   : part_examples(b, within_limit(l, b, batch_packed(b, l->in[0]), none));
    l->entering = batch_subset(b, l->parts.chosen);
    l->idle = batch_subset(b, l->parts.others);
    if (l->departure == LAST_LEAVE)
        batch_set_total(l->entering, limit_of(l), batch_total(b, limit_of(l)));
}

/* For examples that are sorted by their limits: how many stay after each iteration. Binds the count
 * of trips. */
static value count_staying(looping *l) {
    batcher *b = l->entering;
    graph *g = b->to;
    value limits = batch_sizes(b, limit_of(l));
    value one = emit_number(g, limits, 1);
    l->trips = batch_bind_count(b, emit_along(g, OP_AMAX, emit_pad(g, limits, 0, 1, 0, 0), 0));
    value leaving =
        emit_scatter(g, emit_zeros(g, (type){RUSH_I64, 1, &l->trips}), emit_sub(g, limits, one),
                     emit_expand(g, one, 1, &b->count), 0, SCATTER_ADD);
    return emit_sub(g, emit_size(g, RUSH_I64, b->count), emit_along(g, OP_CUMSUM, leaving, 0));
}

static loop_builder open_loop(looping *l, int capacity) {
    graph *g = l->b->to;
    if (l->departure == LAST_LEAVE)
        return loop_begin_while(g, graph_integer(g, RUSH_BOOL, 1), l->trips, l->trips, capacity);
    if (l->departure == ANY_LEAVE) {
        l->trips = size_found_later(g);
        return loop_begin_while(g, l->parts.any, -1, l->trips, capacity);
    }
    l->trips = l->node->is.attrs[WHILE_TRIPS];
    if (batch_is_ragged(l->b, l->trips) || batch_reads_ragged(l->b, l->trips))
        l->trips = size_found_later(g);
    return loop_begin_while(g, l->in[0].data, limit_of(l), l->trips, capacity);
}

/* The body's inputs. */

/* Carries a value that has `rows` rows in an iteration. */
static value carry_rows(const looping *l, step *s, value first, dim rows) {
    if (l->departure == NONE_LEAVE)
        return loop_carry(&s->loop, first);
    return loop_carry_varying(&s->loop, first, rows, 0);
}

static void carry_state(looping *l, step *s, const batched *operands) {
    graph *g = l->b->to;
    dim count = l->entering->count;
    if (l->departure != NONE_LEAVE) {
        count = size_found_later(g);
        s->examples = carry_rows(l, s, emit_iota(g, l->entering->count, 0, 1), count);
    }
    for (int i = 1; i <= l->carried; i++) {
        l->places[i - 1].data = s->loop.carried_count;
        if (!is_batched(l, i)) {
            s->data[i] = loop_carry(&s->loop, operands[i].data);
            continue;
        }
        uint32_t axes = loop_row_axes(l, i - 1);
        value first = lay(l->entering, operands[i], axes_of(axes));
        dim rows = axes == 0 ? count : size_found_later(g);
        s->data[i] = varying(l, i) && l->departure == NONE_LEAVE
                         ? loop_carry_varying(&s->loop, first, rows, size_found_later(g))
                         : carry_rows(l, s, first, rows);
        l->places[i - 1].lengths = s->loop.carried_count;
        if (varying(l, i))
            s->lengths[i] =
                carry_rows(l, s, batch_sizes(l->entering, operands[i].type.shape[0]), count);
    }
}

/* Makes the step's batcher, and gives it what comes from outside the loop. A batched value stays
 * where it lies, as a selection. */
static void pass_fixed_values(const looping *l, step *s, hoisting *h) {
    int count = l->body->node_count;
    for (int id = 0; id < count && s->examples; id++) {
        batched *x = &h->values[id];
        dim size = x->is_batched ? batch_row_size(l->entering, x->type) : 1;
        if (size != 1 && !x->starts)
            x->starts = batch_starts(l->entering, size);
    }
    portal p = portal_open(l->entering, l->node, h->values, count);
    graph *g = s->loop.body;
    int first = g->input_count;
    for (int i = 0; i < p.count; i++)
        loop_pass(&s->loop, p.values[i]);
    s->b = portal_enter(&p, g, g->inputs + first, s->values);
    if (s->examples)
        s->b = batch_subset(s->b, s->examples);
    for (int id = 0; id < count && !graph_failed(g); id++) {
        batched *x = &s->values[id];
        if (!x->data)
            continue;
        *x = batch_select(s->b, *x);
        if (h->by_trip[id])
            x->starts = emit_add(g, x->starts, s->loop.iteration);
        s->map[id] = x;
    }
}

static void unpack_state(const looping *l, step *s) {
    for (int i = 1; i <= l->carried; i++)
        if (varying(l, i))
            offer_sizes(s->b, varying(l, i)[VARYING_INSIDE], s->lengths[i]);
    for (int i = 1; i <= l->carried; i++) {
        if (!varying(l, i))
            continue;
        expect_sizes(s->b, varying(l, i)[VARYING_INSIDE], s->lengths[i]);
        int index = batch_unbound_symbol(s->b, varying(l, i)[VARYING_INSIDE]);
        if (index >= 0)
            batch_check_symbol(s->b, index);
    }
    for (int i = 0; i <= l->carried; i++) {
        value input = l->body->inputs[i];
        s->map[input->id] = &s->values[input->id];
        if (i > 0 && is_batched(l, i))
            s->values[input->id] =
                unlay(s->b, input->type, s->data[i], axes_of(loop_row_axes(l, i - 1)));
        else
            s->values[input->id] = batch_shared(i == 0 ? s->loop.iteration : s->data[i]);
    }
}

/* The body's outputs. */

static batched output_of(const looping *l, const step *s, int index) {
    return *s->map[l->body->outputs[index]->id];
}

/* Parts the examples, and gives the new loop's condition. */
static value decide(const looping *l, step *s, value staying_counts) {
    graph *g = s->loop.body;
    if (l->departure == NONE_LEAVE)
        return output_of(l, s, 0).data;
    if (l->departure == LAST_LEAVE) {
        dim count = batch_bind_count(
            s->b, emit_take(g, loop_pass(&s->loop, staying_counts), s->loop.iteration, 0));
        s->parts = (parting){emit_iota(g, count, 0, 1),
                             emit_iota(g, size_sub(g, s->b->count, count), count, 1),
                             graph_integer(g, RUSH_BOOL, 1)};
    } else {
        value trips = emit_add(g, s->loop.iteration, graph_integer(g, RUSH_I64, 1));
        s->parts = part_examples(
            s->b, within_limit(l, s->b, batch_packed(s->b, output_of(l, s, 0)), trips));
    }
    s->staying = batch_subset(s->b, s->parts.chosen);
    s->leaving = batch_subset(s->b, s->parts.others);
    return s->parts.any;
}

/* Of data with a row for each example, the rows of those that stay or of those that leave. */
static value rows_of(const looping *l, const step *s, const batcher *part, value each) {
    graph *g = s->loop.body;
    if (l->departure == NONE_LEAVE)
        return each;
    if (l->departure == LAST_LEAVE)
        return (part == s->staying ? head : tail)(g, each, s->staying->count);
    return emit_take(g, each, part == s->staying ? s->parts.chosen : s->parts.others, 0);
}

static value state_of(const looping *l, const step *s, batcher *part, int operand) {
    batched x = output_of(l, s, operand);
    uint32_t axes = loop_row_axes(l, operand - 1);
    if (axes == 0)
        return rows_of(l, s, part, batch_packed(s->b, x));
    if (l->departure == NONE_LEAVE)
        return lay(s->b, x, axes_of(axes));
    return lay(part, batch_select(part, x), axes_of(axes));
}

static value lengths_of(const looping *l, const step *s, int output) {
    return batch_sizes(s->b, l->body->outputs[output]->type.shape[0]);
}

/* Returns the number of the new result. */
static int add_stack(step *s, value rows, dim total) {
    loop_join(&s->loop, rows, total);
    return s->loop.body->output_count - 2;
}

static void carry_on(const looping *l, step *s) {
    graph *g = s->loop.body;
    if (s->examples)
        graph_output(g, rows_of(l, s, s->staying, s->examples));
    for (int i = 1; i <= l->carried; i++) {
        graph_output(g, is_batched(l, i) ? state_of(l, s, s->staying, i) : output_of(l, s, i).data);
        if (varying(l, i))
            graph_output(g, rows_of(l, s, s->staying, lengths_of(l, s, i)));
    }
}

static void stack_leavers(looping *l, step *s) {
    dim count = l->entering->count;
    l->leavers = add_stack(s, rows_of(l, s, s->leaving, s->examples), count);
    for (int i = 1; i <= l->carried; i++) {
        result_places *at = &l->places[i - 1];
        dim total = count;
        if (varying(l, i))
            total = size_found_later(l->b->to);
        else if (loop_row_axes(l, i - 1) != 0)
            total = size_along(l->b->to, s->loop.operands[1 + at->data], 0);
        at->data = add_stack(s, state_of(l, s, s->leaving, i), total);
        if (varying(l, i))
            at->lengths = add_stack(s, rows_of(l, s, s->leaving, lengths_of(l, s, i)), count);
    }
}

static void stack_output(looping *l, step *s, int output) {
    graph *g = s->loop.body;
    batched y = output_of(l, s, output);
    result_places *at = &l->places[output - 1];
    at->stays_shared = l->departure == NONE_LEAVE && !y.is_batched && !varying(l, output) &&
                       !batch_is_ragged(l->b, l->node->is.attrs[WHILE_TRIPS]);
    if (at->stays_shared) {
        at->data = g->output_count - 1;
        graph_output(g, y.data);
        return;
    }
    axis_list axes = axes_of(loop_row_axes(l, output - 1));
    at->data = add_stack(s, lay(s->b, y, axes), axes.count == 0 ? s->visits : size_found_later(g));
    if (axes.count > 0)
        at->rows = add_stack(s, batch_sizes(s->b, axes_size(g, y.type, axes)), s->visits);
    if (varying(l, output))
        at->lengths = add_stack(s, lengths_of(l, s, output), s->visits);
}

static void stack_outputs(looping *l, step *s) {
    graph *g = s->loop.body;
    s->visits = l->departure == NONE_LEAVE   ? size_mul(g, l->b->count, l->trips)
                : l->departure == LAST_LEAVE ? batch_total(l->b, limit_of(l))
                                             : size_found_later(g);
    bool orders_visits = l->departure == ANY_LEAVE;
    for (int i = 1 + l->carried; i < l->body->output_count; i++) {
        stack_output(l, s, i);
        orders_visits = orders_visits || !l->places[i - 1].stays_shared;
    }
    if (orders_visits)
        l->visitors =
            add_stack(s, s->examples ? s->examples : emit_iota(g, l->b->count, 0, 1), s->visits);
}

static value make_loop(looping *l, hoisting *h, const batched *operands) {
    batcher *b = l->b;
    size_t nodes = (size_t)l->body->node_count;
    size_t inputs = (size_t)l->body->input_count;
    value staying_counts = l->departure == LAST_LEAVE ? count_staying(l) : NULL;
    int capacity = 3 + 2 * (int)nodes + 4 * l->node->result_count + b->pass->symbol_count;
    step s = {.loop = open_loop(l, capacity),
              .data = (value *)batch_alloc(b, inputs, sizeof(value)),
              .lengths = (value *)batch_alloc(b, inputs, sizeof(value)),
              .values = batch_alloc(b, nodes, sizeof(batched)),
              .map = (const batched **)batch_alloc(b, nodes, sizeof(batched *))};
    if (graph_failed(b->to))
        return NULL;
    carry_state(l, &s, operands);
    pass_fixed_values(l, &s, h);
    if (graph_failed(b->to))
        return NULL;
    unpack_state(l, &s);
    batch_nodes(s.b, l->body, h->inside, s.map);
    if (graph_failed(b->to))
        return NULL;
    graph_output(s.loop.body, decide(l, &s, staying_counts));
    carry_on(l, &s);
    if (l->departure != NONE_LEAVE && !graph_failed(b->to))
        stack_leavers(l, &s);
    stack_outputs(l, &s);
    return loop_end(&s.loop);
}

bool batch_while(batcher *b, value n, const batched *in, batched *out) {
    const graph *body = n->is.regions[0];
    looping l = {.b = b,
                 .node = n,
                 .in = in,
                 .body = body,
                 .carried = (int)n->is.attrs[WHILE_CARRIED],
                 .varies = batch_alloc(b, (size_t)body->node_count, sizeof(bool)),
                 .visitors = -1,
                 .places = batch_alloc(b, (size_t)n->result_count, sizeof(result_places))};
    batched *operands = batch_alloc(b, (size_t)n->is.operand_count, sizeof *operands);
    if (graph_failed(b->to))
        return true;
    find_batched_values(&l);
    l.departure = find_departure(&l);
    find_entering_examples(&l);
    for (int i = 1; i < n->is.operand_count; i++)
        operands[i] = l.entering == b ? in[i] : batch_select(l.entering, in[i]);

    hoisting h = {.loop = n,
                  .varies = l.varies,
                  .is_counted = is_counted(&l),
                  .runs = l.parts.any,
                  .all_run = l.departure != NONE_LEAVE};
    hoist(l.entering, &h, operands);
    value loop = graph_failed(b->to) ? NULL : make_loop(&l, &h, operands);
    if (!graph_failed(b->to))
        read_loop_results(&l, loop, out);
    return true;
}
