/* Adding a node that computes: the checks common to all, then its operator's shape rule. */
#include "ir/builder.h"
#include "ir/shape/rule.h"

#include <string.h>

static bool check_operands(graph *g, opcode op, const value *operands, int count) {
    const op_info *info = &op_table[op];
    if (count < info->fewest_operands || count > info->most_operands) {
        bool few = count < info->fewest_operands;
        const char *bound = few ? "at least " : "at most ";
        int limit = few ? info->fewest_operands : info->most_operands;
        graph_fail(g, RUSH_INVALID, "%s: it takes %s%d operand%s, not %d", info->name,
                   info->fewest_operands == info->most_operands ? "" : bound, limit,
                   limit == 1 ? "" : "s", count);
        return false;
    }
    for (int i = 0; i < count; i++) {
        bool reads_tuple = op == OP_RESULT && graph_owns(g, operands[i]);
        if (!reads_tuple && !graph_check_tensor(g, info->name, operands[i]))
            return false;
    }
    return true;
}

static bool check_counts(rule *r, const shape_rule *row) {
    const operation *what = r->is;
    if (what->attr_count < 0)
        return reject(r, "the count of attributes is negative");
    if (row->attr_count != ANY_COUNT && what->attr_count != row->attr_count)
        return reject(r, "it takes %d attribute%s, not %d", row->attr_count,
                      row->attr_count == 1 ? "" : "s", what->attr_count);
    for (int i = 0; i < REGIONS_MAX; i++) {
        const graph *region = what->regions[i];
        if ((region != NULL) != (i < row->region_count))
            return reject(r, "it takes %d region%s", row->region_count,
                          row->region_count == 1 ? "" : "s");
        if (region && (region->builder->parent != r->graph || region->builder->attached ||
                       (i > 0 && region == what->regions[0])))
            return reject(r, "each region must be a new one of this graph");
    }
    return true;
}

static bool apply_rule(rule *r, const shape_rule *row) {
    const operation *what = r->is;
    r->attrs = graph_alloc(r->graph, (size_t)what->attr_count, sizeof(dim));
    if (!r->attrs)
        return false;
    for (int i = 0; i < what->attr_count; i++)
        r->attrs[i] = size_simplify(r->sizes, what->attrs[i]);
    if (what->operand_count > 0) {
        r->dtype = operand_type(r, 0)->dtype;
        take_shape(r, operand_type(r, 0));
    }
    if (!row->apply(r))
        return false;
    /* The rule's own guards may have told more about these. */
    for (int axis = 0; axis < r->rank; axis++)
        r->shape[axis] = size_simplify(r->sizes, r->shape[axis]);
    return !sizes_failed(r->sizes) || reject(r, "a size cannot be computed");
}

value graph_emit(graph *g, const operation *what) {
    if ((unsigned)what->op >= OP_COUNT)
        return graph_fail(g, RUSH_INVALID, "there is no operator numbered %d", (int)what->op);
    if (graph_failed(g) || !check_operands(g, what->op, what->operands, what->operand_count))
        return &graph_placeholder;
    shape_rule row = shape_rule_for(what->op);
    rule r = {.graph = g, .sizes = g->sizes, .is = what};
    if (!check_counts(&r, &row) || !apply_rule(&r, &row))
        return &graph_placeholder;

    node n = {.is = *what, .results = r.results, .result_count = r.result_count};
    n.is.operands =
        graph_keep(g, (const void *)what->operands, (size_t)what->operand_count, sizeof(value));
    n.is.attrs = r.attrs;
    for (int i = row.real_count; i < REALS_MAX; i++)
        n.is.reals[i] = 0;
    n.type = (type){r.dtype, r.rank, graph_keep(g, r.shape, (size_t)r.rank, sizeof(dim))};
    value v = graph_append(g, &n);
    for (int i = 0; i < row.region_count && !graph_failed(g); i++)
        what->regions[i]->builder->attached = true;
    return v;
}

value graph_host(graph *g, int64_t id, const char *name, const value *operands, int operand_count,
                 const type *results, int result_count) {
    if (result_count < 0 || !dim_is_number(id))
        return graph_fail(g, RUSH_INVALID, "host: the id or the count of results is out of range");
    if (graph_failed(g) || !check_operands(g, OP_HOST, operands, operand_count))
        return &graph_placeholder;
    type *kept = graph_keep(g, results, (size_t)result_count, sizeof *results);
    for (int i = 0; kept && i < result_count; i++) {
        if (!graph_keep_type(g, "host", &kept[i]))
            return &graph_placeholder;
    }
    node n = {.is = {.op = OP_HOST, .operand_count = operand_count, .attr_count = 1},
              .type = {RUSH_BOOL, 0, graph_placeholder.type.shape},
              .results = kept,
              .result_count = result_count};
    n.is.operands = graph_keep(g, (const void *)operands, (size_t)operand_count, sizeof(value));
    n.is.attrs = graph_keep(g, &id, 1, sizeof id);
    if (name)
        n.name = graph_keep(g, name, strlen(name) + 1, 1);
    return graph_append(g, &n);
}
