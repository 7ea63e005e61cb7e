/* Turns the times of a plan's steps into rows that a person can read. */
#include "runtime/plan.h"

#include <stdio.h>
#include <string.h>

/* Longer lists of fused operators are cut, to leave room in the label for the sizes. */
enum { NAMES_LENGTH_MAX = 40 };

typedef struct sizing {
    const sizes *table;
    const int64_t *symbols;
} sizing;

/* The plan has evaluated every size already, so this cannot fail. */
static int64_t size_of(const sizing *at, value v, int axis) {
    int64_t size = 0;
    return evaluate_size(at->table, v->type.shape[axis], at->symbols, &size) == RUSH_OK ? size : 0;
}

static double count_from(const sizing *at, value v, int first_axis) {
    double count = 1;
    for (int axis = first_axis; axis < v->type.rank; axis++)
        count *= (double)size_of(at, v, axis);
    return count;
}

static double count_pairs(const sizing *at, value n) {
    int64_t pairs = 0;
    const status outcome =
        evaluate_size(at->table, n->is.attrs[SEGMENT_PAIRS], at->symbols, &pairs);
    return outcome == RUSH_OK ? (double)pairs : 0;
}

static double count_flops(const sizing *at, value n) {
    const value *x = n->is.operands;
    switch (node_main(n)->is.op) {
    case OP_MATMUL: return 2 * count_from(at, n, 0) * count_from(at, x[0], x[0]->type.rank - 1);
    case OP_CONV: return 2 * count_from(at, n, 0) * count_from(at, x[1], 1);
    case OP_CONV_TRANSPOSE: return 2 * count_from(at, x[0], 0) * count_from(at, x[1], 1);
    case OP_CONV_WEIGHT_GRAD: return 2 * count_from(at, x[1], 0) * count_from(at, n, 1);
    case OP_ATTENTION:
        return 2 * (count_from(at, x[0], 0) + count_from(at, n, 0)) * (double)size_of(at, x[1], 2);
    case OP_ATTENTION_GRAD:
        return (4 * count_from(at, x[0], 0) + 6 * count_from(at, x[1], 0)) *
               (double)size_of(at, x[2], 2);
    case OP_SEGMENT_ATTENTION:
        return 2 * (count_from(at, x[0], 1) + count_from(at, n, 1)) * count_pairs(at, n);
    case OP_SEGMENT_ATTENTION_GRAD:
        return (4 * count_from(at, x[0], 1) + 6 * count_from(at, x[1], 1)) * count_pairs(at, n);
    default: return 0;
    }
}

static void append_shape(const sizing *at, const char *before, value v, text *label) {
    text_append(label, "%s[", before);
    for (int axis = 0; axis < v->type.rank; axis++)
        text_append(label, axis ? ", %lld" : "%lld", (long long)size_of(at, v, axis));
    text_append(label, "]");
}

static void append_names(value n, text *label) {
    if (n->is.op != OP_FUSED) {
        text_append(label, "%s", op_table[n->is.op].name);
        return;
    }
    const graph *region = n->is.regions[0];
    for (int id = 0; id < region->node_count; id++) {
        const op_info *info = &op_table[region->nodes[id]->is.op];
        if (info->family == FAMILY_LEAF)
            continue;
        if (label->length > NAMES_LENGTH_MAX) {
            text_append(label, "+...");
            return;
        }
        text_append(label, label->length ? "+%s" : "%s", info->name);
    }
}

/* Steps that were planned as one are named by their main operators, and what goes in and out. */
static void describe_fed_step(const sizing *at, const step_source *source, text *label,
                              profile_row *row) {
    value first = NULL;
    for (int i = FEEDERS_MAX - 1; i >= -1; i--) {
        value n = i >= 0 ? source->feeders[i] : source->node;
        if (!n)
            continue;
        text_append(label, first ? ">%s" : "%s", op_table[node_main(n)->is.op].name);
        first = first ? first : n;
        row->flops += count_flops(at, n);
    }
    append_shape(at, " ", first->is.operands[0], label);
    append_shape(at, " to ", source->node, label);
    row->node = source->node;
}

static status describe_step(const sizing *at, const step_source *source, profile_row *row) {
    value n = source->node;
    text label = {0};
    if (source->is_copy) {
        append_shape(at, "copy ", n, &label);
    } else if (source->feeders[0]) {
        describe_fed_step(at, source, &label, row);
    } else {
        op_family family = op_table[node_main(n)->is.op].family;
        append_names(n, &label);
        if (family == FAMILY_MATMUL || family == FAMILY_CONVOLUTION || family == FAMILY_ATTENTION) {
            append_shape(at, " ", n->is.operands[0], &label);
            append_shape(at, " x ", n->is.operands[1], &label);
        } else {
            bool shrinks = family == FAMILY_REDUCE || family == FAMILY_POOL || n->is.op == OP_GUARD;
            append_shape(at, " ", shrinks ? n->is.operands[0] : n, &label);
        }
        row->node = n;
        row->flops = count_flops(at, n);
    }
    (void)snprintf(row->label, sizeof row->label, "%s", text_chars(&label));
    status outcome = text_status(&label);
    text_free(&label);
    return outcome;
}

/* Steps come in the order of their rows, so the search starts at `*at`, where the last one ended.
 */
static status add_row(profile *to, const profile_row *row, size_t *at) {
    for (size_t tried = 0; tried < to->count; tried++) {
        *at = (*at + 1) % to->count;
        profile_row *old = &to->rows[*at];
        if (old->node == row->node && strcmp(old->label, row->label) == 0) {
            old->calls += row->calls;
            old->seconds += row->seconds;
            old->flops += row->flops;
            return RUSH_OK;
        }
    }
    if (!memory_reserve(&to->rows, &to->capacity, to->count + 1, sizeof(profile_row)))
        return RUSH_NO_MEMORY;
    to->rows[to->count++] = *row;
    return RUSH_OK;
}

status profile_add(profile *to, const plan *p, const sizes *table, const int64_t *symbols,
                   const double *seconds) {
    sizing at = {table, symbols};
    size_t last_row = 0;
    for (int i = 0; i < p->step_count; i++) {
        profile_row row = {.calls = 1, .seconds = seconds[i]};
        TRY(describe_step(&at, &p->steps[i], &row));
        TRY(add_row(to, &row, &last_row));
    }
    return RUSH_OK;
}

void profile_free(profile *p) {
    memory_free(p->rows);
    *p = (profile){0};
}
