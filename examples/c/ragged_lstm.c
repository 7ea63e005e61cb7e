/* An LSTM that is written for one step of one sequence runs on batches of any lengths, with no
 * padding and one compiled program. Plain loops in double precision check its states. */
#include <rushlight.h>

#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

enum { FEATURES = 24, WIDTH = 32, GATES = 4 * WIDTH, LENGTH_MAX = 40, SEQUENCES_MAX = 48 };

/* The inputs of the cell, and so of the functions that are made from it. */
enum { HIDDEN, MEMORY, SEQUENCE, INPUTS };
enum { FROM_INPUT, FROM_HIDDEN, BIAS, WEIGHTS };

static void check(rush_status status) {
    if (status != RUSH_OK) {
        fprintf(stderr, "ragged_lstm: %s\n", rush_last_error());
        exit(EXIT_FAILURE);
    }
}

static rush_array gate(const char *squash, rush_array gates, int index) {
    return rush_unary(squash, rush_slice(gates, 0, index * WIDTH, WIDTH));
}

/* Gives the two carried vectors, and the hidden one again, to be stacked. */
static void cell(rush_context *c, void *data, const rush_array *inputs, rush_array *outputs) {
    (void)c;
    const rush_array *weights = data;
    rush_array gates = rush_add(rush_matmul(inputs[SEQUENCE], weights[FROM_INPUT]), weights[BIAS]);
    gates = rush_add(gates, rush_matmul(inputs[HIDDEN], weights[FROM_HIDDEN]));
    rush_array written = rush_mul(gate("sigmoid", gates, 0), gate("tanh", gates, 2));
    outputs[MEMORY] = rush_add(rush_mul(gate("sigmoid", gates, 1), inputs[MEMORY]), written);
    outputs[HIDDEN] = rush_mul(gate("sigmoid", gates, 3), rush_unary("tanh", outputs[MEMORY]));
    outputs[SEQUENCE] = outputs[HIDDEN];
}

/* A ragged input or output is two arrays: all its rows, and where each sequence starts. */
static rush_function make_lstm(rush_context *c, rush_array *weights) {
    static const int32_t inputs[INPUTS] = {RUSH_SHARED, RUSH_SHARED, 1 << 0};
    static const rush_dynamic_axis dynamic[] = {{.input = SEQUENCE}, {.input = SEQUENCE + 1}};
    rush_function step = rush_function_create(c, cell, weights, INPUTS, INPUTS);
    rush_function one_sequence = rush_function_scan(step, 2, 1);
    return rush_function_compile(rush_function_batch(one_sequence, inputs, INPUTS), dynamic, 2);
}

static rush_array draw(rush_context *c, int seed, rush_size rows, rush_size columns, double scale) {
    rush_array x = rush_normal(rush_scalar(c, RUSH_I64, seed), RUSH_F32, RUSH_SHAPE(rows, columns));
    return rush_mul(x, rush_scalar(c, RUSH_F32, scale));
}

static const float *elements(rush_array x) {
    rush_tensor shown;
    check(rush_array_read(x, &shown));
    return shown.data;
}

static double sigmoid(double x) {
    return 1 / (1 + exp(-x));
}

/* The largest difference between one sequence's states and those that plain loops give. */
static double compare(const rush_array *weights, const float *x, const float *states,
                      int64_t length) {
    const float *from_input = elements(weights[FROM_INPUT]);
    const float *from_hidden = elements(weights[FROM_HIDDEN]);
    const float *bias = elements(weights[BIAS]);
    double hidden[WIDTH] = {0};
    double memory[WIDTH] = {0};
    double worst = 0;
    for (int64_t t = 0; t < length; t++) {
        double gates[GATES];
        for (int j = 0; j < GATES; j++) {
            gates[j] = bias[j];
            for (int i = 0; i < FEATURES; i++)
                gates[j] += (double)x[t * FEATURES + i] * from_input[i * GATES + j];
            for (int i = 0; i < WIDTH; i++)
                gates[j] += hidden[i] * from_hidden[i * GATES + j];
        }
        for (int j = 0; j < WIDTH; j++) {
            double written = sigmoid(gates[j]) * tanh(gates[2 * WIDTH + j]);
            memory[j] = sigmoid(gates[WIDTH + j]) * memory[j] + written;
            hidden[j] = sigmoid(gates[3 * WIDTH + j]) * tanh(memory[j]);
            double difference = fabs(hidden[j] - states[t * WIDTH + j]);
            worst = fmax(worst, isnan(difference) ? INFINITY : difference);
        }
    }
    return worst;
}

/* Runs `count` sequences of various lengths, from 0 up, and says whether their states are right. */
static int run_batch(rush_context *c, rush_function lstm, const rush_array *weights, int count) {
    int64_t offsets[SEQUENCES_MAX + 1] = {0};
    for (int i = 0; i < count; i++)
        offsets[i + 1] = offsets[i] + (17 * i + count) % LENGTH_MAX;
    rush_tensor starts = {offsets, RUSH_I64, 1, (int64_t[]){count + 1}, NULL};
    rush_array zeros = rush_full(c, RUSH_F32, RUSH_SHAPE(WIDTH), 0);
    rush_array rows = draw(c, 100 + count, offsets[count], FEATURES, 1);
    rush_array inputs[INPUTS + 1] = {zeros, zeros, rows, rush_from_tensor(c, &starts)};
    rush_array outputs[INPUTS + 1];
    check(rush_evaluate(c, inputs, INPUTS + 1));

    int64_t compiles = rush_context_counter(c, "compiles");
    check(rush_call(lstm, inputs, INPUTS + 1, outputs, INPUTS + 1));
    compiles = rush_context_counter(c, "compiles") - compiles;

    double worst = 0;
    for (int i = 0; i < count; i++) {
        const float *x = elements(rows) + offsets[i] * FEATURES;
        const float *states = elements(outputs[SEQUENCE]) + offsets[i] * WIDTH;
        worst = fmax(worst, compare(weights, x, states, offsets[i + 1] - offsets[i]));
    }
    printf("%2d sequences, %3" PRId64 " steps in all: %s, and differs by at most %.0e\n", count,
           offsets[count], compiles ? "compiled" : "ran again", worst);
    return worst < 1e-5;
}

int main(void) {
    rush_context *c = NULL;
    check(rush_context_create(NULL, &c));
    rush_array weights[WEIGHTS] = {draw(c, 1, FEATURES, GATES, 0.2), draw(c, 2, WIDTH, GATES, 0.2),
                                   rush_reshape(draw(c, 3, 1, GATES, 0.2), RUSH_SHAPE(GATES))};
    rush_function lstm = make_lstm(c, weights);

    int all_right = 1;
    uint64_t mark = rush_context_mark(c);
    for (int count = 3; count <= SEQUENCES_MAX; count *= 4) {
        all_right &= run_batch(c, lstm, weights, count);
        rush_context_release(c, mark, NULL, 0);
    }
    rush_context_destroy(c);
    return all_right ? EXIT_SUCCESS : EXIT_FAILURE;
}
