/* Convolutions that run as one, against the same ones run apart, which test_conv checks. */
#include "dense_support.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

enum { SAMPLES_MAX = 16, OUTPUTS_MAX = 4 };

/* A plain convolution, a depthwise one and a pointwise one. A window or a count of outputs of 0
 * leaves that side out. */
typedef struct block_case {
    int64_t images, height, width;
    int64_t inputs, channels, outputs;
    int64_t front_window, front_stride;
    int64_t window, stride, dilation, padding;
    int threads;
    bool poisoned;
} block_case;

typedef struct network {
    rng r;
    graph *g;
    bool frozen;
    sample inputs[SAMPLES_MAX];
    int input_count;
} network;

static value add_random(network *n, int rank, const int64_t *shape, bool is_weight) {
    placement place = rng_int(&n->r, 0, 3) ? PLACE_UNALIGNED : (placement)rng_int(&n->r, 1, 2);
    sample s = !is_weight && rng_int(&n->r, 0, 2)
                   ? sample_channels_last(&n->r, RUSH_F32, shape, PLACE_UNALIGNED)
                   : sample_random(&n->r, RUSH_F32, rank, shape, place, -1, 1);
    s.constant = is_weight && n->frozen;
    value v = add_sample(n->g, &s);
    if (s.constant)
        sample_free(&s);
    else
        n->inputs[n->input_count++] = s;
    return v;
}

static value apply(network *n, opcode op, value x, value y) {
    return graph_emit(
        n->g, &(operation){.op = op, .operand_count = y ? 2 : 1, .operands = (value[]){x, y}});
}

/* A convolution, and then nothing, what kernels apply in registers, or an epilogue too. */
static value add_layer(network *n, value x, int64_t outputs, int64_t groups, int64_t window,
                       int64_t stride, int64_t dilation, int64_t padding) {
    value operands[] = {
        x, add_random(n, SHAPE(outputs, x->type.shape[1] / groups, window, window), true)};
    const dim attrs[] = {groups,  stride,  stride,  dilation, dilation,
                         padding, padding, padding, padding};
    x = graph_emit(n->g, &(operation){.op = OP_CONV,
                                      .operand_count = 2,
                                      .operands = operands,
                                      .attr_count = COUNT_OF(attrs),
                                      .attrs = attrs});
    assert_ok(graph_take_error(n->g));
    const int64_t kind = rng_int(&n->r, 0, 3);
    if (kind == 0)
        return x;
    /* The bias takes a step of its own, which stands between the convolutions. */
    x = apply(n, OP_ADD, x, apply(n, OP_SIN, add_random(n, SHAPE(outputs, 1, 1), true), NULL));
    if (kind == 1)
        x = apply(n, OP_ADD, x, add_random(n, 4, x->type.shape, false));
    x = apply(n, OP_MIN, x, graph_real(n->g, RUSH_F32, 2));
    return kind == 2 ? apply(n, OP_TANH, x, NULL) : x;
}

/* Values that are outputs too must be stored, which keeps the convolutions apart. */
static network build(const block_case *c, uint64_t seed, bool frozen, bool apart) {
    network n = {.r = {seed}, .g = graph_create(NULL), .frozen = frozen};
    assert_non_null(n.g);
    const int64_t inputs = c->front_window ? c->inputs : c->channels;
    value x = add_random(&n, SHAPE(c->images, inputs, c->height, c->width), false);
    if (c->poisoned)
        sample_set(&n.inputs[0], sample_count(&n.inputs[0]) / 3, NAN);
    value front = c->front_window ? add_layer(&n, x, c->channels, 1, c->front_window,
                                              c->front_stride, 1, c->front_window / 2)
                                  : x;
    value middle = add_layer(&n, front, c->channels, c->channels, c->window, c->stride, c->dilation,
                             c->padding);
    graph_output(n.g, c->outputs ? add_layer(&n, middle, c->outputs, 1, 1, 1, 1, 0) : middle);
    if (apart) {
        graph_output(n.g, front);
        graph_output(n.g, middle);
    }
    assert_ok(graph_take_error(n.g));
    return n;
}

static void network_free(network *n) {
    samples_free(n->inputs, n->input_count);
    graph_destroy(n->g);
}

static void check_block(const block_case *c, uint64_t seed) {
    network apart = build(c, seed, false, true);
    sample expected[OUTPUTS_MAX];
    assert_ok(run_graph(next_backend(NULL), 1, apart.g, apart.inputs, expected));
    double *values = sample_doubles(&expected[0]);
    double largest = 1;
    for (int64_t i = 0; i < sample_count(&expected[0]); i++)
        largest = fmax(largest, fabs(values[i]));
    for (int frozen = 0; frozen < 2; frozen++) {
        network n = build(c, seed, frozen, false);
        FOR_EACH_BACKEND(be) {
            program *p = NULL;
            sample actual;
            assert_ok(program_create(n.g, be, &p));
            assert_ok(run_program(p, c->threads, n.inputs, &actual));
            assert_close(&actual, values, 0, 1e-4 * largest, "seed %d, %s weights, %s", (int)seed,
                         frozen ? "constant" : "live", be->name);
            sample_free(&actual);
            program_destroy(p);
        }
        network_free(&n);
    }
    free(values);
    samples_free(expected, apart.g->output_count);
    network_free(&apart);
}

static void any_geometry(void **state) {
    (void)state;
    rng r = {1};
    for (int i = 0; i < 120; i++) {
        block_case c = {
            .images = rng_int(&r, 1, 2), .front_window = rng_int(&r, 0, 3), .poisoned = i % 7 == 0};
        c.inputs = rng_int(&r, 1, 20);
        c.channels = i % 3 ? rng_int(&r, 2, 40) : rng_int(&r, 60, 140);
        c.outputs = c.front_window && i % 4 == 0 ? 0 : rng_int(&r, 1, 70);
        c.front_stride = rng_int(&r, 1, 2);
        c.window = rng_int(&r, 1, 5);
        c.stride = rng_int(&r, 1, 3);
        c.dilation = i % 5 ? 1 : 2;
        c.padding = i % 2 ? c.window / 2 : rng_int(&r, 0, 6);
        const int64_t least = c.front_stride * ((c.window - 1) * c.dilation + 1);
        c.height = least + rng_int(&r, 0, 20);
        c.width = least + rng_int(&r, 0, 14);
        c.threads = (int)rng_int(&r, 1, 5);
        check_block(&c, (uint64_t)i);
    }
}

static void many_bands_slices_and_pieces(void **state) {
    (void)state;
    static const block_case cases[] = {
        {1, 60, 100, 3, 70, 9, 3, 2, 3, 1, 1, 1, 2, false},   /* round and round the ring */
        {1, 45, 130, 4, 130, 5, 1, 1, 3, 2, 1, 1, 1, false},  /* a row to a band */
        {1, 14, 14, 24, 800, 70, 1, 1, 3, 1, 1, 1, 2, false}, /* a deep back */
        {1, 7, 7, 800, 200, 20, 1, 1, 5, 1, 1, 2, 3, false},  /* a deep front, in slices */
        {3, 12, 12, 32, 32, 16, 3, 1, 3, 1, 1, 1, 2, false},  /* a front by Winograd's method */
        {1, 1, 3000, 4, 40, 8, 1, 1, 1, 1, 1, 0, 4, false},   /* a signal, which runs apart */
        {1, 3, 90, 8, 128, 8, 1, 1, 1, 1, 1, 9, 7, false}};   /* bands of nothing but padding */
    for (int i = 0; i < COUNT_OF(cases); i++)
        check_block(&cases[i], 1000 + (uint64_t)i);
}

/* Which band makes a row of the front depends on the threads' timing, as it does on their count. */
static void bits_do_not_depend_on_who_makes_a_row(void **state) {
    (void)state;
    for (int64_t width = 1; width <= 4; width++) {
        const block_case c = {1, 50, width, 300, 66, 0, 1, 1, 3, 1, 1, 1, 0, false};
        network n = build(&c, (uint64_t)width, true, false);
        FOR_EACH_BACKEND(be) {
            program *p = NULL;
            sample alone;
            assert_ok(program_create(n.g, be, &p));
            assert_ok(run_program(p, 1, n.inputs, &alone));
            for (int threads = 2; threads <= 5; threads++) {
                sample shared;
                assert_ok(run_program(p, threads, n.inputs, &shared));
                assert_memory_equal(shared.tensor.data, alone.tensor.data,
                                    (size_t)sample_count(&alone) * sizeof(float));
                sample_free(&shared);
            }
            sample_free(&alone);
            program_destroy(p);
        }
        network_free(&n);
    }
}

static status allocate(void *context, int output, const layout *l, void **data) {
    *data = ((void **)context)[output] = malloc((size_t)layout_count(l) * sizeof(float));
    return *data ? RUSH_OK : RUSH_NO_MEMORY;
}

static void a_profile_shows_one_step_with_all_the_work(void **state) {
    (void)state;
    static const block_case c = {1, 10, 10, 4, 16, 8, 1, 1, 3, 2, 1, 1, 1, false};
    network n = build(&c, 3, true, false);
    program *p = NULL;
    assert_ok(program_create(n.g, next_backend(NULL), &p));
    tensor inputs[SAMPLES_MAX];
    for (int i = 0; i < n.input_count; i++)
        inputs[i] = n.inputs[i].tensor;
    void *output = NULL;
    profile steps = {0};
    call run = {.inputs = inputs,
                .threads = 1,
                .context = (void *)&output,
                .allocate = allocate,
                .profile = &steps};
    assert_ok(program_run(p, &run));
    assert_string_equal(steps.rows[0].label, "conv>conv>conv [1, 4, 10, 10] to [1, 8, 5, 5]");
    assert_true(steps.rows[0].flops == 2 * 16 * (100 * 4 + 25 * 9 + 25 * 8));
    free(output);
    profile_free(&steps);
    program_destroy(p);
    network_free(&n);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(any_geometry),
        cmocka_unit_test(many_bands_slices_and_pieces),
        cmocka_unit_test(bits_do_not_depend_on_who_makes_a_row),
        cmocka_unit_test(a_profile_shows_one_step_with_all_the_work),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
