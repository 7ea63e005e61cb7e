/* The public functions that keep a profile and print it. */
#include "api/program.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

rush_status rush_profile_create(rush_profile **result) {
    NEED(result);
    rush_profile *p = memory_new(1, sizeof *p);
    if (!p)
        return RUSH_NO_MEMORY;
    *result = p;
    return RUSH_OK;
}

void rush_profile_destroy(rush_profile *p) {
    if (p)
        profile_free(&p->profile);
    memory_free(p);
}

static int by_label(const void *a, const void *b) {
    return strcmp(((const profile_row *)a)->label, ((const profile_row *)b)->label);
}

static int slowest_first(const void *a, const void *b) {
    double first = ((const profile_row *)a)->seconds;
    double second = ((const profile_row *)b)->seconds;
    return first == second ? by_label(a, b) : (first < second) - (first > second);
}

/* The same kernel at the same sizes in each layer of a model makes one row. */
static size_t merge_rows(profile_row *rows, size_t count) {
    qsort(rows, count, sizeof *rows, by_label);
    size_t kept = 0;
    for (size_t i = 0; i < count; i++) {
        if (kept == 0 || by_label(&rows[kept - 1], &rows[i]) != 0) {
            rows[kept++] = rows[i];
        } else {
            rows[kept - 1].calls += rows[i].calls;
            rows[kept - 1].seconds += rows[i].seconds;
            rows[kept - 1].flops += rows[i].flops;
        }
    }
    return kept;
}

static void print_rows(const profile_row *rows, size_t count, text *out) {
    double total = 0;
    for (size_t i = 0; i < count; i++)
        total += rows[i].seconds;
    text_append(out, "%10s %6s %8s %8s  %s\n", "ms", "share", "calls", "GFLOP/s", "kernel");
    for (size_t i = 0; i < count; i++) {
        const profile_row *row = &rows[i];
        text_append(out, "%10.3f %5.1f%% %8" PRId64, row->seconds * 1e3,
                    total > 0 ? 100 * row->seconds / total : 0, row->calls);
        if (row->flops > 0 && row->seconds > 0)
            text_append(out, " %8.1f  %s\n", row->flops / row->seconds * 1e-9, row->label);
        else
            text_append(out, " %8s  %s\n", "", row->label);
    }
    text_append(out, "%10.3f %24s  %s\n", total * 1e3, "", "total");
}

status profile_summarize(const profile *p, profile *result) {
    profile_row *rows = memory_new(p->count, sizeof *rows);
    if (!rows)
        return RUSH_NO_MEMORY;
    for (size_t i = 0; i < p->count; i++)
        rows[i] = p->rows[i];
    size_t count = merge_rows(rows, p->count);
    qsort(rows, count, sizeof *rows, slowest_first);
    *result = (profile){rows, count, p->count};
    return RUSH_OK;
}

rush_status rush_profile_print(const rush_profile *p, char **result) {
    NEED(p);
    NEED(result);
    profile summary = {0};
    TRY(profile_summarize(&p->profile, &summary));
    text out = {0};
    print_rows(summary.rows, summary.count, &out);
    profile_free(&summary);
    return export_text(RUSH_OK, &out, result);
}
