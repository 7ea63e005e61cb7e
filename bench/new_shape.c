/* Prints what each new shape costs an engine of one input, in seconds.
 *
 *     new_shape ENGINE 1x16 2x24 ...
 *
 * A run's kernels take far longer than its planning, and vary by more. So each run is profiled, and
 * the cost is the time outside the kernels in a shape's first run, less that in its second. The
 * first shape only starts the threads. */
#include <rushlight.h>

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

enum { AXES_MAX = 8 };

static void check(rush_status status) {
    if (status != RUSH_OK) {
        fprintf(stderr, "%s\n", rush_last_error());
        exit(EXIT_FAILURE);
    }
}

static double now(void) {
    struct timespec time = {0};
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + (double)time.tv_nsec / 1e9;
}

/* The table's last line starts with the total in milliseconds. */
static double kernel_seconds(const rush_profile *profile) {
    char *table = NULL;
    check(rush_profile_print(profile, &table));
    *strrchr(table, '\n') = '\0';
    double seconds = strtod(strrchr(table, '\n'), NULL) / 1e3;
    rush_text_destroy(table);
    return seconds;
}

static double seconds_outside_kernels(const rush_engine *engine, const rush_tensor *input) {
    rush_engine_run_options options = {.struct_size = sizeof options};
    check(rush_profile_create(&options.profile));
    double start = now();
    check(rush_engine_run(engine, input, 1, &options, NULL));
    double seconds = now() - start;
    seconds -= kernel_seconds(options.profile);
    rush_profile_destroy(options.profile);
    return seconds;
}

int main(int argc, char **argv) {
    rush_engine *engine = NULL;
    rush_spec spec;
    check(rush_engine_load(argv[1], NULL, &engine));
    check(rush_engine_input_spec(engine, 0, &spec));
    for (int i = 2; i < argc; i++) {
        int64_t shape[AXES_MAX], count = 1;
        int rank = 0;
        for (char *at = argv[i]; *at && rank < AXES_MAX; rank++) {
            shape[rank] = strtoll(at + (rank > 0), &at, 10);
            count *= shape[rank];
        }
        rush_tensor zeros = {calloc((size_t)count, sizeof(int64_t)), spec.dtype, rank, shape, NULL};
        double first = seconds_outside_kernels(engine, &zeros);
        double second = seconds_outside_kernels(engine, &zeros);
        if (i > 2)
            printf("%g\n", first - second);
        free(zeros.data);
    }
    rush_engine_destroy(engine);
    return 0;
}
