/* Gives a graph a precision, in one walk.
 *
 * Weights, their views and the fixed inputs of regions are deferred: each is made only in the forms
 * that something asks for. So a weight that is read narrow is not also held, or passed, in f32. */
#include "passes/precision/precision.h"

#include "passes/grad/emit.h"
#include "passes/precision/views.h"
#include "passes/rewriter.h"

#include <stdio.h>
#include <string.h>

/* The most deferred views in a row, which bounds the recursion. */
enum { DEFERRED_MAX = 16 };

typedef struct narrow_form {
    struct narrow_form *next;
    axis_set summed;
    narrow_weight weight; /* with no elements if the constant does not fit */
} narrow_form;

/* What is known of an old value, and the new ones that stand for it. */
typedef struct entry {
    tensor_use use;
    bool is_stored; /* it is a constant, or a deferred view of one */
    int deferred;   /* the count of deferred views that end here */
    value outer;    /* the operand that a region's fixed input stands for */
    value made;     /* if it is f32, f16 or bf16, in whichever of those came naturally */
    value wide;
    narrow_form *forms;
} entry;

typedef struct walk {
    const precision *precision;
    const target *target;
    arena memory;
    int changes;
} walk;

/* An `if` or a `while` under construction. */
typedef struct control {
    operation what;
    value *operands;
    size_t count, capacity;
} control;

typedef struct scope {
    walk *walk;
    const graph *from;
    graph *to;
    entry *entries; /* by the ids of `from` */
    struct scope *parent;
    control *control; /* that holds this region */
} scope;

static bool is_narrowable(dtype t) {
    return t == RUSH_F32 || dtype_is_half(t);
}

static bool is_weight(tensor_use use) {
    return use == USE_PARAMETER || use == USE_WEIGHT;
}

/* Whether its values are its first operand's, rounding aside. */
static bool passes_on(value n) {
    if (op_table[n->is.op].family == FAMILY_VIEW)
        return true;
    return (n->is.op == OP_CAST || n->is.op == OP_DETACH) && is_narrowable(n->type.dtype) &&
           is_narrowable(n->is.operands[0]->type.dtype);
}

/* ---- The forms of a value. */

static value translate(scope *s, value n);

static void add_operand(graph *g, control *c, value operand) {
    if (memory_reserve((void *)&c->operands, &c->capacity, c->count + 1, sizeof(value)))
        c->operands[c->count++] = operand;
    else
        graph_fail(g, RUSH_NO_MEMORY, "%s", status_message());
}

/* Passes a new value of the enclosing graph in. Takes NULL. */
static value import(scope *s, value outer) {
    if (!outer)
        return NULL;
    add_operand(s->to, s->control, outer);
    value own = NULL;
    for (int i = 0; i < REGIONS_MAX && s->control->what.regions[i]; i++) {
        graph *region = s->control->what.regions[i];
        value input = graph_input(region, outer->type, NULL);
        own = region == s->to ? input : own;
    }
    return own;
}

static bool is_passed_in(const scope *s, const entry *e) {
    return s->parent && e->outer;
}

static value made(scope *s, value v) {
    entry *e = &s->entries[v->id];
    if (!e->made)
        e->made = is_passed_in(s, e) ? import(s, made(s->parent, e->outer)) : translate(s, v);
    return e->made;
}

/* Products read f16 as it is, so only bf16 needs widening ahead of a loop. */
static value wide(scope *s, value v) {
    entry *e = &s->entries[v->id];
    if (!e->wide)
        e->wide = is_passed_in(s, e) && v->type.dtype == RUSH_BF16
                      ? import(s, wide(s->parent, e->outer))
                      : emit_widen(s->to, made(s, v));
    return e->wide;
}

/* In the dtype that it had. */
static value declared(scope *s, value v) {
    return is_narrowable(v->type.dtype) ? emit_cast(s->to, made(s, v), v->type.dtype) : made(s, v);
}

static narrow_weight narrowed(scope *s, value v, axis_set summed);

static void name_after(scope *s, value part, value weight, const char *suffix) {
    if (!part || !weight->name)
        return;
    const size_t room = strlen(weight->name) + strlen(suffix) + 1;
    char *name = graph_scratch(s->to, &s->walk->memory, room, 1);
    if (name)
        (void)snprintf(name, room, "%s%s", weight->name, suffix);
    graph_set_name(s->to, part, name);
}

static narrow_weight narrow_constant(scope *s, value v, axis_set summed) {
    graph *g = s->to;
    const dtype to = s->walk->precision->weights;
    if (v->type.dtype == to)
        return (narrow_weight){made(s, v), NULL};
    narrow_weight w = convert_constant(g, s->walk->target, v->constant, summed, to);
    if (!narrow_weight_is_finite(g, w))
        return (narrow_weight){0};
    graph_set_name(g, w.elements, v->name);
    name_after(s, w.scales, v, ".scale");
    return w;
}

static narrow_weight make_narrow(scope *s, value v, axis_set summed) {
    const entry *e = &s->entries[v->id];
    if (is_passed_in(s, e)) {
        narrow_weight w = narrowed(s->parent, e->outer, summed);
        value elements = import(s, w.elements);
        return (narrow_weight){elements, import(s, w.scales)};
    }
    if (v->constant)
        return narrow_constant(s, v, summed);
    if (e->deferred && node_is_elementwise(v))
        return narrowed(s, v->is.operands[0], summed);
    /* A run may read only a few slices of a live weight, as it does of a stack of experts. */
    const bool is_cut = v->is.op == OP_SLICE && !(summed >> v->is.attrs[SLICE_AXIS] & 1U);
    axis_set before = 0;
    if (e->deferred && (e->is_stored || !is_cut) && summed_before_view(v, summed, &before))
        return emit_narrow_view(s->to, v, summed, narrowed(s, v->is.operands[0], before));
    return emit_narrow_weight(s->to, made(s, v), summed, s->walk->precision->weights);
}

static narrow_weight narrowed(scope *s, value v, axis_set summed) {
    for (int axis = 0; axis < v->type.rank; axis++)
        if (s->walk->precision->weights != RUSH_I8 || v->type.shape[axis] == 1)
            summed &= ~(1U << axis);
    entry *e = &s->entries[v->id];
    for (const narrow_form *form = e->forms; form; form = form->next)
        if (form->summed == summed)
            return form->weight;
    narrow_form *form = graph_scratch(s->to, &s->walk->memory, 1, sizeof *form);
    if (!form)
        return (narrow_weight){0};
    *form = (narrow_form){e->forms, summed, make_narrow(s, v, summed)};
    e->forms = form;
    return form->weight;
}

/* A matrix that is any other view of a weight than its transpose has none. */
static exact_terms exact_terms_of(scope *s, value v, int axis) {
    const entry *e = &s->entries[v->id];
    if (is_passed_in(s, e)) {
        const exact_terms terms = exact_terms_of(s->parent, e->outer, axis);
        value positions = import(s, terms.positions);
        return (exact_terms){positions, import(s, terms.weights)};
    }
    if (v->constant) {
        const exact_terms terms = constant_exact_terms(s->to, s->walk->target, v->constant, axis);
        name_after(s, terms.weights, v, ".exact");
        return terms;
    }
    if (!e->deferred)
        return emit_exact_terms(s->to, made(s, v), axis);
    if (v->is.op == OP_PERMUTE)
        return exact_terms_of(s, v->is.operands[0], (int)v->is.attrs[axis]);
    return node_is_elementwise(v) ? exact_terms_of(s, v->is.operands[0], axis) : (exact_terms){0};
}

/* ---- Products and lookups. Each gives NULL if the node is to stay in f32. */

static value scaled(graph *g, value x, value scales) {
    return scales ? emit_mul(g, x, scales) : x;
}

/* Rounding has no gradient, so a weight that may need one gets that of the node in f32. */
static value with_gradient_of(scope *s, value result, value n) {
    const value operands[] = {wide(s, n->is.operands[0]), wide(s, n->is.operands[1])};
    return emit_binary(s->to, OP_DETACH, result, graph_copy_node(s->to, n, operands, NULL));
}

/* The operand that is the product's weight, or -1. */
static int weight_operand(const scope *s, value n) {
    value a = n->is.operands[0];
    value b = n->is.operands[1];
    const tensor_use left = s->entries[a->id].use;
    const tensor_use right = s->entries[b->id].use;
    if (left == USE_KEPT || right == USE_KEPT || !product_is_worth_narrowing(n))
        return -1;
    if (is_weight(right))
        return 1;
    if (n->is.op == OP_MATMUL && is_weight(left) && a->type.rank == 2)
        return 0;
    return right == USE_ARGUMENT && (n->is.op == OP_CONV || b->type.rank == 2) ? 1 : -1;
}

static value narrow_conv(scope *s, value n) {
    const axis_set window = 1U << 1 | 1U << 2 | 1U << 3;
    narrow_weight w = narrowed(s, n->is.operands[1], window);
    if (!w.elements)
        return NULL;
    const value operands[] = {wide(s, n->is.operands[0]), w.elements};
    value y = graph_copy_node(s->to, n, operands, NULL);
    const dim column[] = {n->type.shape[1], 1, 1};
    return scaled(s->to, y, w.scales ? emit_reshape(s->to, w.scales, 3, column) : NULL);
}

static value narrow_matmul(scope *s, value n) {
    value b = n->is.operands[1];
    narrow_weight w = narrowed(s, b, 1U << (b->type.rank - 2));
    if (!w.elements)
        return NULL;
    graph *g = s->to;
    value x = wide(s, n->is.operands[0]);
    exact_terms terms = {0};
    if (is_weight(s->entries[b->id].use) && wants_exact_terms(b, s->walk->precision->weights))
        terms = exact_terms_of(s, b, 0);
    value share = terms.weights && !graph_failed(g) ? emit_exact_share(g, &x, terms) : NULL;
    value y = scaled(g, emit_matmul(g, x, w.elements), w.scales);
    return share ? emit_add(g, y, share) : y;
}

static value transposed(graph *g, value x) {
    return x ? emit_transpose(g, x, -2, -1) : NULL;
}

/* Only a right operand may be narrow, and w x is the transpose of x^T w^T. */
static value narrow_left_matmul(scope *s, value n) {
    graph *g = s->to;
    narrow_weight w = narrowed(s, n->is.operands[0], 1U << 1);
    if (!w.elements)
        return NULL;
    value x = transposed(g, wide(s, n->is.operands[1]));
    value y = emit_matmul(g, x, transposed(g, w.elements));
    return transposed(g, scaled(g, y, transposed(g, w.scales)));
}

static value narrow_product(scope *s, value n) {
    const int place = weight_operand(s, n);
    if (place < 0)
        return NULL;
    value result = NULL;
    if (n->is.op == OP_CONV)
        result = narrow_conv(s, n);
    else
        result = place == 1 ? narrow_matmul(s, n) : narrow_left_matmul(s, n);
    const bool is_stored = s->entries[n->is.operands[place]->id].is_stored;
    return !result || is_stored ? result : with_gradient_of(s, result, n);
}

/* Of a live table, only the rows that are taken are rounded, to what a stored one would give. */
static value narrow_lookup(scope *s, value n) {
    graph *g = s->to;
    value table = n->is.operands[0];
    const entry *e = &s->entries[table->id];
    if (e->use != USE_PARAMETER || n->is.attrs[0] != 0 || !table_is_worth_narrowing(table))
        return NULL;
    value indices = made(s, n->is.operands[1]);
    if (!e->is_stored) {
        value rows = emit_take(g, made(s, table), indices, 0);
        narrow_weight w =
            emit_narrow_weight(g, rows, 1U << (n->type.rank - 1), s->walk->precision->weights);
        value rounded = scaled(g, emit_cast(g, w.elements, RUSH_F32), w.scales);
        return emit_binary(g, OP_DETACH, rounded, emit_widen(g, rows));
    }
    narrow_weight w = narrowed(s, table, 1U << 1);
    if (!w.elements)
        return NULL;
    value rows = emit_cast(g, emit_take(g, w.elements, indices, 0), RUSH_F32);
    return scaled(g, rows, w.scales ? emit_take(g, w.scales, indices, 0) : NULL);
}

/* What has been rounded away cannot be brought back. */
static value keep_narrow_product(scope *s, value n) {
    value weight = n->is.operands[1];
    if (weight->type.dtype != s->walk->precision->weights || s->entries[weight->id].use == USE_KEPT)
        return graph_fail(s->to, RUSH_UNSUPPORTED,
                          "the weights are in %s already, so another precision needs the model "
                          "that they came from",
                          precision_name(weight->type.dtype));
    const value operands[] = {wide(s, n->is.operands[0]), declared(s, weight)};
    return graph_copy_node(s->to, n, operands, NULL);
}

static value try_narrowing(scope *s, value n) {
    const bool is_product = n->is.op == OP_MATMUL || n->is.op == OP_CONV;
    if (is_product && is_narrow_pair(n->type.dtype, n->is.operands[1]->type.dtype))
        return keep_narrow_product(s, n);
    if ((!is_product && n->is.op != OP_TAKE) || !is_narrowable(n->type.dtype) ||
        s->walk->precision->weights == RUSH_F32)
        return NULL;
    value result = is_product ? narrow_product(s, n) : narrow_lookup(s, n);
    s->walk->changes += result != NULL;
    return result;
}

/* ---- Other nodes. */

static value copy_on(scope *s, value n, value (*form_of)(scope *, value)) {
    const int count = n->is.operand_count;
    value *operands = (value *)graph_scratch(s->to, &s->walk->memory, (size_t)count, sizeof(value));
    for (int i = 0; operands && i < count; i++)
        operands[i] = form_of(s, n->is.operands[i]);
    return graph_copy_node(s->to, n, operands, NULL);
}

/* Whether it only moves elements, which all have one dtype now, so that they need not be widened.
 */
static bool moves_alike(scope *s, value n) {
    const op_family family = op_table[n->is.op].family;
    if ((family != FAMILY_VIEW && family != FAMILY_INDEX) || n->is.op == OP_SCATTER)
        return false;
    const dtype first = made(s, n->is.operands[0])->type.dtype;
    for (int i = 1; i < n->is.operand_count; i++) {
        const dtype other = made(s, n->is.operands[i])->type.dtype;
        if (is_narrowable(other) && other != first)
            return false;
    }
    return true;
}

/* Whether it writes into a 16-bit tensor of the caller's, such as a cache, which would otherwise be
 * widened and rounded again whole. */
static bool patches_half(scope *s, value n) {
    if (n->is.op != OP_UPDATE && (n->is.op != OP_SCATTER || n->is.attrs[1] != SCATTER_SET))
        return false;
    value whole = n->is.operands[0];
    return dtype_is_half(n->type.dtype) && s->entries[whole->id].use != USE_NEUTRAL &&
           made(s, whole)->type.dtype == n->type.dtype;
}

static value translate_cast(scope *s, value n) {
    value x = n->is.operands[0];
    if (passes_on(n))
        return made(s, x);
    return emit_cast(s->to, made(s, x), dtype_is_half(n->type.dtype) ? RUSH_F32 : n->type.dtype);
}

static void walk_nodes(scope *s);

static bool open_scope(scope *s) {
    s->entries = graph_scratch(s->to, &s->walk->memory, (size_t)s->from->node_count, sizeof(entry));
    return s->entries != NULL;
}

/* The operands before `first_fixed` are a condition and the carried values. */
static void translate_region(scope *s, value n, int first_fixed) {
    const int skipped = n->is.op == OP_IF; /* whose condition has no input to match */
    if (!open_scope(s))
        return;
    for (int i = 0; i < s->from->input_count; i++) {
        value input = s->from->inputs[i];
        entry *e = &s->entries[input->id];
        type t = input->type;
        t.dtype = dtype_is_half(t.dtype) ? RUSH_F32 : t.dtype;
        if (i + skipped < first_fixed) {
            *e = (entry){.use = USE_DATA, .made = graph_input(s->to, t, input->name)};
        } else {
            value outer = n->is.operands[i + skipped];
            const entry *given = &s->parent->entries[outer->id];
            *e = (entry){.use = given->use, .is_stored = given->is_stored, .outer = outer};
        }
    }
    walk_nodes(s);
    for (int i = 0; i < s->from->output_count && !graph_failed(s->to); i++)
        graph_output(s->to, wide(s, s->from->outputs[i]));
}

static value translate_control(scope *s, value n) {
    const int first_fixed = 1 + (n->is.op == OP_IF ? 0 : (int)n->is.attrs[WHILE_CARRIED]);
    control c = {.what = n->is};
    for (int i = 0; i < first_fixed; i++)
        add_operand(s->to, &c, wide(s, n->is.operands[i]));
    for (int i = 0; i < REGIONS_MAX && n->is.regions[i]; i++)
        c.what.regions[i] = graph_region(s->to);
    for (int i = 0; i < REGIONS_MAX && n->is.regions[i] && !graph_failed(s->to); i++) {
        scope inner = {s->walk, n->is.regions[i], c.what.regions[i], NULL, s, &c};
        translate_region(&inner, n, first_fixed);
    }
    c.what.operands = c.operands;
    c.what.operand_count = (int)c.count;
    graph_set_origin(s->to, n->origin);
    value result = graph_emit(s->to, &c.what);
    memory_free((void *)c.operands);
    return result;
}

static value translate(scope *s, value n) {
    switch (n->is.op) {
    case OP_IF:
    case OP_WHILE: return translate_control(s, n);
    case OP_CAST: return translate_cast(s, n);
    case OP_HOST:
    case OP_COPY:
    case OP_FUSED: return copy_on(s, n, declared);
    case OP_RESULT:
    case OP_BYPRODUCT: return copy_on(s, n, made);
    default: break;
    }
    if (n->is.op == OP_DETACH && s->entries[n->id].is_stored)
        return made(s, n->is.operands[0]);
    if (patches_half(s, n))
        return copy_on(s, n, declared);
    value result = try_narrowing(s, n);
    return result ? result : copy_on(s, n, moves_alike(s, n) ? made : wide);
}

/* ---- The walk. */

static tensor_use use_of_leaf(const scope *s, value leaf, int input) {
    const precision *p = s->walk->precision;
    const tensor_use use =
        leaf->constant && !leaf->name ? USE_WEIGHT : p->use_of(p->context, leaf, input);
    bool varies = !leaf->constant;
    for (int axis = 0; leaf->constant && axis < leaf->type.rank; axis++)
        varies |= leaf->type.shape[axis] > 1 && leaf->constant->layout.strides[axis] != 0;
    const bool is_plain = !varies || !dtype_is_float(leaf->type.dtype);
    return use < USE_KEPT && is_plain ? USE_NEUTRAL : use;
}

static entry classify(const scope *s, value n) {
    if (n->constant)
        return (entry){.use = use_of_leaf(s, n, -1), .is_stored = true};
    if (passes_on(n)) {
        const entry *source = &s->entries[n->is.operands[0]->id];
        if (source->use == USE_DATA || source->deferred == DEFERRED_MAX)
            return (entry){.use = source->use};
        return (entry){
            .use = source->use, .is_stored = source->is_stored, .deferred = source->deferred + 1};
    }
    tensor_use use = op_has(n->is.op, OP_TUPLE) ? USE_DATA : USE_NEUTRAL;
    for (int i = 0; i < n->is.operand_count; i++) {
        const tensor_use given = s->entries[n->is.operands[i]->id].use;
        use = given > use ? given : use;
    }
    if (use == USE_PARAMETER || use == USE_ARGUMENT)
        use = use == USE_PARAMETER ? USE_WEIGHT : USE_DATA;
    return (entry){.use = use};
}

static void walk_nodes(scope *s) {
    for (int id = 0; id < s->from->node_count && !graph_failed(s->to); id++) {
        value n = s->from->nodes[id];
        if (n->is.op == OP_INPUT || n->withdrawn)
            continue;
        graph_set_origin(s->to, n->origin);
        s->entries[id] = classify(s, n);
        if (!n->constant && !s->entries[id].deferred)
            made(s, n);
    }
}

static status walk_root(scope *s) {
    const graph *g = s->from;
    if (!open_scope(s))
        return graph_take_error(s->to);
    for (int i = 0; i < g->input_count; i++) {
        value input = g->inputs[i];
        s->entries[input->id] = (entry){.use = use_of_leaf(s, input, i),
                                        .made = graph_copy_node(s->to, input, NULL, NULL)};
    }
    walk_nodes(s);
    for (int i = 0; i < g->output_count && !graph_failed(s->to); i++)
        graph_output(s->to, declared(s, g->outputs[i]));
    graph_set_deliveries(s->to, g->deliveries);
    return graph_take_error(s->to);
}

status graph_with_precision(const graph *g, const precision *p, const target *t, graph **result,
                            int *changes) {
    sizes *table = sizes_clone(g->sizes);
    graph *to = table ? graph_create(table) : NULL;
    sizes_release(table);
    if (!to)
        return RUSH_NO_MEMORY;
    walk w = {.precision = p, .target = t};
    status code = walk_root(&(scope){.walk = &w, .from = g, .to = to});
    arena_free(&w.memory);
    if (code == RUSH_OK)
        code = rewrite(&to, t, drop_dead_code);
    if (code == RUSH_OK)
        code = settle_constant_names(to);
    if (code != RUSH_OK) {
        graph_destroy(to);
        return code;
    }
    if (changes)
        *changes = w.changes;
    *result = to;
    return RUSH_OK;
}
