/* Trains a network to tell three spirals apart, with Adam on lazy arrays and no Python. Then saves
 * it as an engine for any count of points, and tests that on new ones. */
#include <rushlight.h>

#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

enum { CLASSES = 3, POINTS = 1536, BATCH = 128, HIDDEN = 64, STEPS = 1000 };
enum { LAYERS = 3, WEIGHTS = 2 * LAYERS };

/* What one step hands to the next: the weights, and Adam's two averages for each. */
enum { MEANS = WEIGHTS, SQUARES = 2 * WEIGHTS, STATE = 3 * WEIGHTS };

static void check(rush_status status) {
    if (status != RUSH_OK) {
        fprintf(stderr, "train: %s\n", rush_last_error());
        exit(EXIT_FAILURE);
    }
}

static rush_array real(rush_context *c, double x) {
    return rush_scalar(c, RUSH_F32, x);
}

static rush_array seed(rush_context *c, int number) {
    return rush_scalar(c, RUSH_I64, number);
}

static rush_array make_labels(rush_context *c) {
    return rush_binary("mod", rush_iota(c, POINTS), rush_scalar(c, RUSH_I64, CLASSES));
}

/* [POINTS, 2]: each point lies somewhere along the spiral of its label. */
static rush_array make_points(rush_context *c, rush_array labels, int draw) {
    rush_array along = rush_uniform(seed(c, draw), RUSH_F32, RUSH_SHAPE(POINTS, 1));
    rush_array spiral = rush_reshape(rush_cast(labels, RUSH_F32), RUSH_SHAPE(-1, 1));
    rush_array turns = rush_add(along, rush_div(spiral, real(c, CLASSES)));
    rush_array angle = rush_mul(turns, real(c, 2 * acos(-1)));
    rush_array way[] = {rush_unary("cos", angle), rush_unary("sin", angle)};
    return rush_mul(rush_concat(way, 2, 1), rush_add(along, real(c, 0.2)));
}

static void initialize(rush_context *c, rush_array *state) {
    static const int widths[LAYERS + 1] = {2, HIDDEN, HIDDEN, CLASSES};
    for (int layer = 0; layer < LAYERS; layer++) {
        int from = widths[layer];
        int to = widths[layer + 1];
        rush_array draws = rush_normal(seed(c, 100 + layer), RUSH_F32, RUSH_SHAPE(from, to));
        state[2 * layer] = rush_mul(draws, real(c, sqrt(2.0 / from)));
        state[2 * layer + 1] = rush_full(c, RUSH_F32, RUSH_SHAPE(to), 0);
    }
    for (int i = WEIGHTS; i < STATE; i++) {
        rush_spec spec = rush_array_spec(state[i % WEIGHTS]);
        state[i] = rush_full(c, RUSH_F32, spec.rank, spec.shape, 0);
    }
}

/* From the weights and the points to a score for each class. */
static void network(rush_context *c, void *data, const rush_array *inputs, rush_array *scores) {
    (void)c, (void)data;
    rush_array x = inputs[WEIGHTS];
    for (int layer = 0; layer < LAYERS; layer++) {
        x = rush_add(rush_matmul(x, inputs[2 * layer]), inputs[2 * layer + 1]);
        if (layer + 1 < LAYERS)
            x = rush_unary("relu", x);
    }
    *scores = x;
}

/* From the weights, the points and their labels to the mean cross entropy. */
static void cross_entropy(rush_context *c, void *data, const rush_array *inputs, rush_array *loss) {
    rush_array scores;
    network(c, data, inputs, &scores);
    rush_array labels = rush_reshape(inputs[WEIGHTS + 1], RUSH_SHAPE(-1, 1));
    rush_array is_right = rush_binary("eq", labels, rush_iota(c, CLASSES));
    rush_array logs = rush_where(is_right, rush_unary("log_softmax", scores), real(c, 0));
    *loss = rush_unary("neg", rush_mean(rush_sum(logs, 1), 0));
}

static rush_array moving_average(rush_context *c, rush_array old, rush_array next, double decay) {
    return rush_add(rush_mul(old, real(c, decay)), rush_mul(next, real(c, 1 - decay)));
}

static void adam(rush_context *c, rush_array *state, const rush_array *gradients, int step) {
    double rate = 0.01 * (1 - (double)step / STEPS);
    rate *= sqrt(1 - pow(0.999, step + 1)) / (1 - pow(0.9, step + 1));
    for (int i = 0; i < WEIGHTS; i++) {
        rush_array square = rush_mul(gradients[i], gradients[i]);
        state[MEANS + i] = moving_average(c, state[MEANS + i], gradients[i], 0.9);
        state[SQUARES + i] = moving_average(c, state[SQUARES + i], square, 0.999);
        rush_array spread = rush_add(rush_unary("sqrt", state[SQUARES + i]), real(c, 1e-8));
        state[i] = rush_sub(state[i], rush_mul(rush_div(state[MEANS + i], spread), real(c, rate)));
    }
}

/* `state` has room for the loss after it. Returns how many programs the loop compiled. */
static int64_t train(rush_context *c, rush_array *state, rush_array points, rush_array labels) {
    rush_function loss = rush_function_create(c, cross_entropy, NULL, WEIGHTS + 2, 1);
    rush_function gradients_and_loss = rush_function_grad(loss, 0, WEIGHTS);
    check(rush_evaluate(c, state, STATE));
    check(rush_evaluate(c, (rush_array[]){points, labels}, 2));
    int64_t compiles = rush_context_counter(c, "compiles");

    uint64_t mark = rush_context_mark(c);
    for (int step = 0; step < STEPS; step++) {
        rush_array inputs[WEIGHTS + 2];
        rush_array outputs[WEIGHTS + 1];
        for (int i = 0; i < WEIGHTS; i++)
            inputs[i] = state[i];
        int first = step * BATCH % POINTS;
        rush_array noise = rush_normal(seed(c, 1000 + step), RUSH_F32, RUSH_SHAPE(BATCH, 2));
        noise = rush_mul(noise, real(c, 0.02));
        inputs[WEIGHTS] = rush_add(rush_slice(points, 0, first, BATCH), noise);
        inputs[WEIGHTS + 1] = rush_slice(labels, 0, first, BATCH);
        rush_call(gradients_and_loss, inputs, WEIGHTS + 2, outputs, WEIGHTS + 1);
        adam(c, state, outputs, step);
        state[STATE] = outputs[WEIGHTS];

        /* The one release of the step, and its one check. */
        rush_context_release(c, mark, state, STATE + 1);
        check(rush_evaluate(c, state, STATE + 1));
        if (step % 200 == 0 || step + 1 == STEPS)
            printf("step %4d  loss %.4f\n", step, rush_array_item(state[STATE]));
    }
    return rush_context_counter(c, "compiles") - compiles;
}

static void save(rush_context *c, const rush_array *weights, const char *path) {
    static const char *const names[] = {"w1", "b1", "w2", "b2", "w3", "b3", "points"};
    rush_array inputs[WEIGHTS + 1];
    for (int i = 0; i < WEIGHTS; i++)
        inputs[i] = weights[i];
    inputs[WEIGHTS] = rush_full(c, RUSH_F32, RUSH_SHAPE(BATCH, 2), 0);
    rush_trace_options options = {
        .struct_size = sizeof options,
        .input_names = names,
        .input_name_count = WEIGHTS + 1,
        .weight_count = WEIGHTS,
        .dynamic = &(rush_dynamic_axis){.input = WEIGHTS, .axis = 0, .name = "count"},
        .dynamic_count = 1};
    rush_function scores = rush_function_create(c, network, NULL, WEIGHTS + 1, 1);
    rush_graph *graph = NULL;
    check(rush_function_trace(scores, inputs, WEIGHTS + 1, &options, &graph));
    check(rush_graph_save(graph, path, NULL));
    rush_graph_destroy(graph);
}

/* The share of the points that the saved engine gets right. */
static double test(rush_context *c, const char *path, rush_array points, rush_array labels) {
    rush_tensor input;
    rush_engine *engine = NULL;
    rush_outputs *outputs = NULL;
    check(rush_array_read(points, &input));
    check(rush_engine_load(path, NULL, &engine));
    check(rush_engine_run(engine, &input, 1, NULL, &outputs));
    rush_array scores = rush_from_tensor(c, rush_outputs_get(outputs, 0));
    rush_outputs_destroy(outputs);
    rush_engine_destroy(engine);

    rush_array is_right = rush_binary("eq", rush_reduce("argmax", scores, 1, 0), labels);
    return rush_array_item(rush_mean(rush_cast(is_right, RUSH_F32), 0));
}

int main(int argc, char **argv) {
    const char *path = argc > 1 ? argv[1] : "spirals.rush";
    rush_context *c = NULL;
    check(rush_context_create(NULL, &c));

    rush_array state[STATE + 1];
    initialize(c, state);
    rush_array labels = make_labels(c);
    int64_t compiles = train(c, state, make_points(c, labels, 1), labels);
    save(c, state, path);
    double accuracy = test(c, path, make_points(c, labels, 2), labels);
    check(rush_context_take_error(c));
    rush_context_destroy(c);

    printf("Programs compiled in %d steps: %" PRId64 "\n", STEPS, compiles);
    printf("%s gets %.1f%% of %d new points right.\n", path, 100 * accuracy, POINTS);
    return compiles == 1 && accuracy > 0.98 ? EXIT_SUCCESS : EXIT_FAILURE;
}
