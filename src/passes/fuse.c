/* Groups elementwise nodes into single kernels, with the matmul or convolution that feeds them.
 *
 * A group grows backwards from its root, and takes a node when all of that node's readers are in
 * it. So nothing is computed twice, and only the root's value is ever stored. Members have the
 * root's size: what is broadcast is computed once, outside. */
#include "passes/passes.h"
#include "passes/views.h"

typedef struct member member;

typedef struct group {
    value root, anchor;
    member *first; /* the members in order, not counting the anchor */
    int node_count;
    value *operands; /* what the members read from outside, scalar constants aside */
    int operand_count;
} group;

struct member {
    value node;
    int segment;
    group *readers; /* the group of its readers, if they have one */
    bool escapes;   /* read by an output, by more than one group, or by a node of none */
    value source;   /* the latest anchor from which elementwise nodes alone lead here */
    group *group;
    member *next;
    value inside; /* what stands for it in the region being built */
};

typedef struct fuser {
    rewriter *rewriter;
    const target *target;
    member *members; /* by id */
} fuser;

static bool is_scalar_constant(value v) {
    return v->constant && v->type.rank == 0;
}

static bool may_anchor(const fuser *f, value n) {
    op_family family = op_table[n->is.op].family;
    return (family == FAMILY_MATMUL || family == FAMILY_CONVOLUTION) && n->type.dtype == RUSH_F32 &&
           f->target->takes_epilogue(n);
}

/* Whether a shape that broadcasts to `whole` does so only by gaining axes of size 1. */
static bool has_size_of(const type *part, const type *whole) {
    for (int axis = 0; axis < whole->rank; axis++) {
        int own = axis - (whole->rank - part->rank);
        if (whole->shape[axis] != (own < 0 ? 1 : part->shape[own]))
            return false;
    }
    return true;
}

/* Marks what other nodes and outputs read, and then traces each chain from its anchor. */
static void survey(fuser *f) {
    const graph *g = f->rewriter->from;
    int segment = 0;
    for (int i = 0; i < g->output_count; i++)
        f->members[g->outputs[i]->id].escapes = true;
    for (int id = 0; id < g->node_count; id++) {
        value n = g->nodes[id];
        f->members[id].node = n;
        f->members[id].segment = segment;
        segment += op_has(n->is.op, OP_SPLITS);
        for (int i = 0; f->rewriter->live[id] && i < n->is.operand_count; i++)
            f->members[n->is.operands[i]->id].escapes |= !node_is_elementwise(n);
    }
    for (int id = 0; id < g->node_count; id++) {
        value n = g->nodes[id];
        member *m = &f->members[id];
        m->source = may_anchor(f, n) ? n : NULL;
        for (int i = 0; node_is_elementwise(n) && i < n->is.operand_count; i++) {
            const member *x = &f->members[n->is.operands[i]->id];
            if (x->source && !x->escapes && same_shape(&x->node->type, &n->type) &&
                (!m->source || x->source->id > m->source->id))
                m->source = x->source;
        }
    }
}

static bool contains(const value *list, int count, value v) {
    for (int i = 0; i < count; i++)
        if (list[i] == v)
            return true;
    return false;
}

static bool is_new_operand(const group *g, value n, int i) {
    value x = n->is.operands[i];
    return !is_scalar_constant(x) && !contains(g->operands, g->operand_count, x) &&
           !contains(n->is.operands, i, x);
}

static bool has_room_for(const fuser *f, const group *g, value n) {
    /* An anchor that is still to come will take a node and one more operand. */
    int reserved = node_is_elementwise(n) && f->members[g->root->id].source && !g->anchor;
    int operands = g->operand_count - 1 + (g->anchor ? 2 : 0);
    for (int i = 0; i < n->is.operand_count; i++)
        operands += !node_is_elementwise(n) || is_new_operand(g, n, i);
    return g->node_count + 1 + reserved <= f->target->fused_nodes_max &&
           operands + reserved <= f->target->fused_operands_max;
}

static bool may_join(const fuser *f, const member *m) {
    const group *g = m->readers;
    if (!g || m->escapes || m->node->order)
        return false;
    const member *root = &f->members[g->root->id];
    /* What follows another anchor belongs in that anchor's epilogue. */
    if (m->segment != root->segment || (m->source && m->source != root->source))
        return false;
    bool fits = node_is_elementwise(m->node) ? has_size_of(&m->node->type, &g->root->type)
                                             : m->source && g->root->type.dtype == RUSH_F32;
    return fits && has_room_for(f, g, m->node);
}

static void join(fuser *f, member *m, group *g) {
    value n = m->node;
    m->group = g;
    g->node_count++;
    int kept = 0;
    for (int i = 0; i < g->operand_count; i++)
        if (g->operands[i] != n)
            g->operands[kept++] = g->operands[i];
    g->operand_count = kept;
    if (!node_is_elementwise(n)) {
        g->anchor = n;
        return;
    }
    m->next = g->first;
    g->first = m;
    for (int i = 0; i < n->is.operand_count; i++) {
        member *x = &f->members[n->is.operands[i]->id];
        x->escapes |= x->readers && x->readers != g;
        x->readers = g;
        if (is_new_operand(g, n, i))
            g->operands[g->operand_count++] = x->node;
    }
}

static void form_groups(fuser *f) {
    rewriter *r = f->rewriter;
    for (int id = r->from->node_count - 1; id >= 0; id--) {
        member *m = &f->members[id];
        if (may_join(f, m)) {
            join(f, m, m->readers);
        } else if (r->live[id] && node_is_elementwise(m->node)) {
            size_t room = (size_t)f->target->fused_operands_max + m->node->is.operand_count;
            group *g = rewriter_alloc(r, 1, sizeof(group));
            value *operands = rewriter_alloc(r, room, sizeof(value));
            if (!g || !operands)
                return;
            *g = (group){.root = m->node, .operands = operands};
            join(f, m, g);
        }
    }
}

/* Adds the region's inputs and anchor, and lists the fused node's operands to match. */
static int open_region(fuser *f, const group *g, graph *region, value *operands) {
    const value *map = f->rewriter->map;
    value factors[2];
    int count = 0;
    for (; g->anchor && count < 2; count++) {
        operands[count] = map[g->anchor->is.operands[count]->id];
        factors[count] = graph_input(region, operands[count]->type, NULL);
    }
    /* In the order of their first use. */
    for (const member *m = g->first; m; m = m->next) {
        for (int i = 0; i < m->node->is.operand_count; i++) {
            member *x = &f->members[m->node->is.operands[i]->id];
            if (x->inside || x->group == g)
                continue;
            if (is_scalar_constant(x->node)) {
                x->inside = graph_constant(region, x->node->constant);
            } else {
                operands[count] = map[x->node->id];
                x->inside = graph_input(region, operands[count++]->type, NULL);
            }
        }
    }
    if (g->anchor)
        f->members[g->anchor->id].inside = graph_copy_node(region, g->anchor, factors, NULL);
    return count;
}

/* The node that a failure or a profile should point at. */
static value most_telling(const group *g) {
    for (const member *m = g->first; m; m = m->next)
        if (node_may_fail(m->node))
            return m->node;
    return g->anchor ? g->anchor : g->root;
}

static value emit_group(fuser *f, const group *g) {
    rewriter *r = f->rewriter;
    value *operands = rewriter_alloc(r, (size_t)g->operand_count + 2, sizeof(value));
    graph *region = graph_region(r->to);
    if (graph_failed(r->to))
        return NULL;
    int count = open_region(f, g, region, operands);
    for (member *m = g->first; m; m = m->next) {
        for (int i = 0; i < m->node->is.operand_count; i++)
            r->operands[i] = f->members[m->node->is.operands[i]->id].inside;
        m->inside = graph_copy_node(region, m->node, r->operands, NULL);
    }
    member *root = &f->members[g->root->id];
    graph_output(region, root->inside);

    root->inside = NULL;
    for (const member *m = g->first; m; m = m->next)
        for (int i = 0; i < m->node->is.operand_count; i++)
            f->members[m->node->is.operands[i]->id].inside = NULL;

    graph_set_origin(r->to, most_telling(g)->origin);
    value fused =
        graph_emit(r->to, &(operation){OP_FUSED, count, 0, operands, NULL, {0}, {region}});
    if (g->root->order)
        graph_set_order(r->to, fused, g->root->order);
    return fused;
}

void fuse(rewriter *r) {
    fuser f = {r, r->target, rewriter_alloc(r, (size_t)r->from->node_count, sizeof(member))};
    if (!f.members)
        return;
    survey(&f);
    form_groups(&f);
    for (value n; (n = rewriter_next(r));) {
        const group *g = f.members[n->id].group;
        if (!g || g->node_count == 1)
            r->map[n->id] = rewriter_copy(r, n);
        else if (n == g->root)
            r->map[n->id] = emit_group(&f, g);
    }
}
