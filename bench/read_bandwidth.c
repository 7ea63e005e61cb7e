/* Prints the rate at which the threads together read memory, in bytes a second.
 *
 * Build it with -O2 -march=native -fopenmp. Threads follow OMP_NUM_THREADS. Processors differ in
 * how they read fastest, so this tries several counts of runs of addresses side by side, with and
 * without fetching ahead. The best way is then timed afresh, so that no lucky moment counts. */
#include <omp.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

typedef uint64_t vector __attribute__((vector_size(32)));

enum { BYTES = 1 << 29, LINE_BYTES = 64, HUGE_PAGE = 2 << 20, RUNS_MAX = 8, AHEAD_VECTORS = 96 };
enum { TRIAL_PASSES = 2, TIMED_PASSES = 16 };

/* Taken from each run's length, so that the runs do not meet in the caches' sets. */
enum { STAGGER = 26 };

/* Volatile, so that the compiler cannot drop the reads. */
static volatile uint64_t sink;

typedef struct way {
    int runs;
    bool fetches;
} way;

static uint64_t read_runs(const vector *data, int64_t length, way how) {
    vector even = {0};
    vector odd = {0};
    for (int64_t i = 0; i + 1 < length; i += 2) {
        for (int run = 0; run < how.runs; run++) {
            if (how.fetches) {
                __builtin_prefetch(data + run * length + i + AHEAD_VECTORS);
            }
            even ^= data[run * length + i];
            odd ^= data[run * length + i + 1];
        }
    }
    even ^= odd;
    return even[0] ^ even[1] ^ even[2] ^ even[3];
}

static double rate_with(const vector *data, way how, int passes) {
    const int64_t share = BYTES / LINE_BYTES / omp_get_max_threads() * 2;
    const int64_t length = share / how.runs / 2 * 2 - STAGGER;
    double bytes = 0;
    uint64_t total = 0;
    double start = omp_get_wtime();
#pragma omp parallel reduction(+ : bytes, total)
    for (int pass = 0; pass < passes; pass++) {
        total += read_runs(data + omp_get_thread_num() * share, length, how);
        bytes += (double)(length * how.runs) * sizeof(vector);
    }
    sink = total;
    return bytes / (omp_get_wtime() - start);
}

int main(void) {
    vector *data = aligned_alloc(HUGE_PAGE, BYTES);
    if (!data) {
        return 1;
    }
    (void)madvise(data, BYTES, MADV_HUGEPAGE);
    memset(data, 1, BYTES);
    way best = {1, false};
    double best_rate = 0;
    for (int runs = 1; runs <= RUNS_MAX; runs *= 2) {
        for (int fetches = 0; fetches < 2; fetches++) {
            const way each = {runs, fetches};
            const double rate = rate_with(data, each, TRIAL_PASSES);
            best = rate > best_rate ? each : best;
            best_rate = rate > best_rate ? rate : best_rate;
        }
    }
    printf("%.0f\n", rate_with(data, best, TIMED_PASSES));
    free(data);
    return 0;
}
