/* Differentiates a kernel's spelling in a graph of its own, so that the cost does not grow with the
 * graph around it, and operands that depend on one another count as separate. */
#include "passes/grad/spelling.h"

#include "passes/grad/grad.h"

enum { SPELT_OPERANDS_MAX = 8 };

value emit_kernel(graph *g, const operation *what, spelling_fn *spell) {
    if (graph_failed(g))
        return what->operands[0];
    return what->operands[0]->type.dtype == RUSH_F32 ? graph_emit(g, what) : spell(g, what);
}

/* The inputs of `own` are the operands and then dy. */
static status differentiate(graph *own, const pullback *p, spelling_fn *spell, value *gradients) {
    value operands[SPELT_OPERANDS_MAX];
    for (int i = 0; i < p->is->operand_count; i++)
        operands[i] = graph_input(own, p->x[i]->type, NULL);
    value dy = graph_input(own, p->dy->type, NULL);
    TRY(graph_take_error(own));

    operation what = *p->is;
    what.operands = operands;
    value y = spell(own, &what);
    TRY(graph_take_error(own));

    int count = 0;
    for (int i = 0; i < what.operand_count; i++)
        if (p->wanted[i])
            gradients[count++] = operands[i];
    return graph_gradients(own, &y, &dy, 1, gradients, count, gradients);
}

static status copy_gradients(graph *g, const pullback *p, const graph *own,
                             const value *gradients) {
    value *map = (value *)memory_new((size_t)own->node_count, sizeof(value));
    if (!map)
        return RUSH_NO_MEMORY;
    const int count = p->is->operand_count;
    for (int id = 0; id <= count; id++)
        map[id] = id < count ? p->x[id] : p->dy;
    for (int id = count + 1; id < own->node_count; id++)
        map[id] = graph_copy_mapped(g, own->nodes[id], map);
    for (int i = 0; i < count; i++) {
        value gradient = p->wanted[i] ? *gradients++ : NULL;
        p->dx[i] = gradient ? map[gradient->id] : NULL;
    }
    memory_free((void *)map);
    return RUSH_OK;
}

void grad_of_spelling(graph *g, const pullback *p, spelling_fn *spell) {
    value gradients[SPELT_OPERANDS_MAX] = {NULL};
    status outcome = RUSH_NO_MEMORY;
    graph *own = graph_create(g->sizes);
    if (own) {
        graph_set_origin(own, graph_origin(g));
        outcome = differentiate(own, p, spell, gradients);
    }
    if (outcome == RUSH_OK)
        outcome = copy_gradients(g, p, own, gradients);
    if (outcome != RUSH_OK)
        graph_fail(g, outcome, "%s", status_message());
    graph_destroy(own);
}
