/* Parsing the statements of the text form into a graph. */
#include "ir/builder.h"
#include "ir/shape/rule.h"
#include "ir/text/parser.h"
#include "ir/text/spelling.h"

#include <limits.h>
#include <string.h>

/* A growing array. */
typedef struct list {
    void *items;
    size_t capacity;
    int count;
} list;

/* All that one statement says of a node. */
typedef struct statement {
    graph *graph;
    word label;
    operation is;
    list operands, attrs, types;
    int real_count;
    bool has_types;
    constant constant;
    const char *name, *origin;
    int order_count; /* -1 if no order is given */
    uint8_t order[RANK_MAX];
} statement;

static status list_add(list *l, const void *item, size_t size) {
    if (l->count == INT_MAX)
        return fail(RUSH_UNSUPPORTED, "a list in the text is too long");
    if (!memory_reserve((void *)&l->items, &l->capacity, (size_t)l->count + 1, size))
        return RUSH_NO_MEMORY;
    memcpy((char *)l->items + (size_t)l->count++ * size, item, size);
    return RUSH_OK;
}

static status parse_label(parser *p, word *label) {
    if (!accept_mark(p, "%"))
        return parser_expected(p, "a value such as %x");
    *label = accept_name(p);
    return label->length > 0 ? RUSH_OK : parser_expected(p, "a name after %");
}

static status parse_value(parser *p, const graph *g, value *result) {
    word label = {0};
    TRY(parse_label(p, &label));
    const definition *d = find_definition(p, g, label);
    if (!d)
        return parser_fail(p, label.start - 1, RUSH_INVALID, "%%%.*s is not defined%s",
                           WORD_ARGUMENTS(label),
                           g == p->root ? "" : " in this region, which sees only its own inputs");
    *result = d->value;
    return RUSH_OK;
}

static status parse_attribute(parser *p, statement *s) {
    shape_rule row = shape_rule_for(s->is.op);
    if (s->attrs.count == row.attr_count && s->real_count < row.real_count)
        return parse_element(p, RUSH_F64, &s->is.reals[s->real_count++]);
    dim d = 0;
    const char *name = attribute_word(s->is.op, s->attrs.count, d);
    while (name && !accept_keyword(p, name))
        name = attribute_word(s->is.op, s->attrs.count, ++d);
    if (!name && d > 0 && !is_digit(parser_peek(p)))
        return parser_expected(p, op_table[s->is.op].family == FAMILY_RANDOM ||
                                          s->is.op == OP_CAST || s->is.op == OP_MATMUL
                                      ? "a dtype"
                                      : "a mode");
    if (!name)
        TRY(parse_size(p, &d));
    return list_add(&s->attrs, &d, sizeof d);
}

/* (operands; attributes), where either part may be missing. */
static status parse_arguments(parser *p, statement *s) {
    TRY(expect_mark(p, "("));
    bool more = parser_peek(p) == '%';
    while (more) {
        value v = NULL;
        TRY(parse_value(p, s->graph, &v));
        TRY(list_add(&s->operands, (const void *)&v, sizeof(value)));
        more = accept_mark(p, ",") && parser_peek(p) != ')';
    }
    more = accept_mark(p, ";") || s->operands.count == 0;
    while (more && parser_peek(p) != ')') {
        TRY(parse_attribute(p, s));
        more = accept_mark(p, ",");
    }
    shape_rule row = shape_rule_for(s->is.op);
    if (s->real_count < row.real_count && parser_peek(p) == ')')
        return parser_fail(p, p->at, RUSH_INVALID, "%s: it takes %d attribute%s, not %d",
                           op_table[s->is.op].name, row.attr_count + row.real_count,
                           row.attr_count + row.real_count == 1 ? "" : "s",
                           s->attrs.count + s->real_count);
    return expect_mark(p, ")");
}

static status read_type(parser *p, void *context) {
    statement *s = context;
    type t = {0};
    TRY(parse_type(p, &t));
    return list_add(&s->types, &t, sizeof t);
}

typedef struct filling {
    dtype dtype;
    char *elements;
    int64_t room, count;
} filling;

static status read_element(parser *p, void *context) {
    filling *f = context;
    int64_t surplus = 0;
    void *element = &surplus;
    if (f->count < f->room)
        element = f->elements + (size_t)f->count * dtype_size(f->dtype);
    f->count++;
    return parse_element(p, f->dtype, element);
}

static status parse_stored_constant(parser *p, statement *s) {
    const char *where = parser_skip(p);
    TRY(parse_string(p, &s->name));
    if (!p->find_constant)
        return parser_fail(p, where, RUSH_INVALID,
                           "the elements were left out; only an engine file has them by name");
    constant found = {0};
    status code = p->find_constant(p->finder_context, s->name, &found);
    if (code != RUSH_OK)
        return parser_fail(p, where, code, "%s", status_message());
    if (!layout_same_type(&found.layout, &s->constant.layout))
        return parser_fail(p, where, RUSH_INVALID, "the tensor \"%s\" has another dtype or shape",
                           s->name);
    s->constant = found;
    blob_retain(found.blob);
    return RUSH_OK;
}

/* A type, then all its elements in brackets, or one that stands for them all, or only a name. */
static status parse_constant(parser *p, statement *s) {
    constant *c = &s->constant;
    const char *where = parser_skip(p);
    type t = {0};
    TRY(parse_type(p, &t));
    c->layout = layout_dense(t.dtype, t.rank, t.shape, NULL);
    size_t bytes = 0;
    if (layout_bytes(&c->layout, &bytes) != RUSH_OK)
        return parser_fail(p, where, RUSH_INVALID,
                           "a constant's sizes must be numbers, neither negative nor huge");
    if (parser_peek(p) == '"')
        return parse_stored_constant(p, s);

    bool listed = parser_peek(p) == '[';
    int64_t count = listed ? layout_count(&c->layout) : 1;
    /* No more is allocated than the rest of the text could fill. */
    filling f = {.dtype = t.dtype, .room = count <= p->end - p->at ? count : 0};
    void *elements = NULL;
    TRY(blob_new((size_t)f.room * dtype_size(t.dtype), &c->blob, &elements));
    f.elements = elements;
    if (!listed) {
        memset(c->layout.strides, 0, sizeof c->layout.strides);
        return read_element(p, &f);
    }
    TRY(parse_list(p, "[", "]", read_element, &f));
    if (f.count != count)
        return parser_fail(p, where, RUSH_INVALID, "the constant needs %lld elements, and has %lld",
                           (long long)count, (long long)f.count);
    return RUSH_OK;
}

static status read_order_axis(parser *p, void *context) {
    statement *s = context;
    if (s->order_count == RANK_MAX)
        return parser_fail(p, p->at, RUSH_INVALID, "an order has at most %d axes", RANK_MAX);
    return parse_element(p, RUSH_U8, &s->order[s->order_count++]);
}

/* "name" : types order(axes) at "origin", each of which may be missing. */
static status parse_notes(parser *p, statement *s) {
    bool may_be_named = s->is.op == OP_INPUT || s->is.op == OP_HOST || s->is.op == OP_GUARD ||
                        (s->is.op == OP_CONSTANT && !s->name);
    if (may_be_named && parser_peek(p) == '"')
        TRY(parse_string(p, &s->name));
    s->has_types = s->is.op != OP_INPUT && accept_mark(p, ":");
    if (s->has_types)
        TRY(op_has(s->is.op, OP_TUPLE) ? parse_list(p, "(", ")", read_type, s) : read_type(p, s));
    if (accept_keyword(p, "order")) {
        s->order_count = 0;
        TRY(parse_list(p, "(", ")", read_order_axis, s));
    }
    return accept_keyword(p, "at") ? parse_string(p, &s->origin) : RUSH_OK;
}

static status parse_body(parser *p, graph *g);

static status parse_regions(parser *p, statement *s) {
    for (int i = 0; i < shape_rule_for(s->is.op).region_count; i++) {
        while (accept_line_end(p))
            continue;
        if (i > 0 && !accept_keyword(p, "else"))
            return parser_expected(p, "'else'");
        TRY(expect_mark(p, "{"));
        s->is.regions[i] = graph_region(s->graph);
        TRY(parser_check(p, p->at - 1));
        TRY(parse_body(p, s->is.regions[i]));
        TRY(expect_mark(p, "}"));
    }
    return RUSH_OK;
}

/* An input with no name of its own is known by its label, unless that is a number. */
static status name_after_label(parser *p, statement *s) {
    if (s->name || s->label.length == 0 || is_digit(*s->label.start))
        return RUSH_OK;
    char *name = arena_new(&p->scratch, s->label.length + 1, 1);
    if (!name)
        return RUSH_NO_MEMORY;
    s->name = memcpy(name, s->label.start, s->label.length);
    return RUSH_OK;
}

static value build_node(statement *s) {
    graph *g = s->graph;
    s->is.operands = (const value *)s->operands.items;
    s->is.operand_count = s->operands.count;
    s->is.attrs = s->attrs.items;
    s->is.attr_count = s->attrs.count;
    switch (s->is.op) {
    case OP_INPUT: return graph_input(g, *(const type *)s->types.items, s->name);
    case OP_CONSTANT: return graph_set_name(g, graph_constant(g, &s->constant), s->name);
    case OP_HOST:
        if (s->is.attr_count != 1)
            return graph_fail(g, RUSH_INVALID, "host: it takes one attribute, its id");
        return graph_host(g, s->is.attrs[0], s->name, s->is.operands, s->is.operand_count,
                          s->types.items, s->types.count);
    case OP_GUARD: return graph_set_name(g, graph_emit(g, &s->is), s->name);
    default: return graph_emit(g, &s->is);
    }
}

static void check_declarations(const statement *s, value v) {
    rule r = {.graph = s->graph, .sizes = s->graph->sizes, .is = &v->is};
    const type *declared = s->types.items;
    const type *actual = value_is_tensor(v) ? &v->type : v->results;
    int count = value_is_tensor(v) ? 1 : v->result_count;
    if (s->has_types && s->types.count != count)
        reject(&r, "it has %d results, not %d", count, s->types.count);
    for (int i = 0; s->has_types && i < count && !graph_failed(s->graph); i++) {
        if (!same_type(&r, &actual[i], &declared[i]))
            reject(&r, "the result is %T, not %T", &actual[i], &declared[i]);
    }
    if (s->order_count >= 0 && s->order_count != v->type.rank)
        reject(&r, "its order must list %d axes", v->type.rank);
    else if (s->order_count >= 0)
        graph_set_order(s->graph, v, s->order);
}

static status parse_operator(parser *p, statement *s) {
    word name = accept_name(p);
    if (name.length == 0)
        return parser_expected(p, s->label.length > 0 ? "an operator" : "a statement");
    s->is.op = op_find(name.start, name.length);
    if (s->is.op == OP_COUNT)
        return parser_fail(p, name.start, RUSH_INVALID, "no operator is named '%.*s'",
                           WORD_ARGUMENTS(name));
    if (s->is.op == OP_INPUT) {
        TRY(name_after_label(p, s));
        return read_type(p, s);
    }
    return s->is.op == OP_CONSTANT ? parse_constant(p, s) : parse_arguments(p, s);
}

static status read_node(parser *p, statement *s) {
    if (parser_peek(p) == '%') {
        TRY(parse_label(p, &s->label));
        TRY(expect_mark(p, "="));
    }
    const char *where = parser_skip(p);
    TRY(parse_operator(p, s));
    TRY(parse_notes(p, s));
    TRY(parse_regions(p, s));

    graph_set_origin(s->graph, s->origin);
    value v = build_node(s);
    if (!graph_failed(s->graph))
        check_declarations(s, v);
    graph_set_origin(s->graph, NULL);
    TRY(parser_check(p, where));
    if (s->label.length == 0)
        return RUSH_OK;
    return add_definition(p, (definition){.scope = s->graph, .name = s->label, .value = v});
}

static status parse_node(parser *p, graph *g) {
    statement s = {.graph = g, .order_count = -1};
    status code = read_node(p, &s);
    blob_release(s.constant.blob);
    memory_free(s.operands.items);
    memory_free(s.attrs.items);
    memory_free(s.types.items);
    return code;
}

static status parse_outputs(parser *p, graph *g) {
    do {
        const char *where = parser_skip(p);
        value v = NULL;
        TRY(parse_value(p, g, &v));
        graph_output(g, v);
        TRY(parser_check(p, where));
    } while (accept_mark(p, ","));
    return RUSH_OK;
}

static int64_t *accept_symbol_field(parser *p, symbol *s) {
    if (accept_keyword(p, "min"))
        return &s->min;
    if (accept_keyword(p, "max"))
        return &s->max;
    return accept_keyword(p, "hint") ? &s->hint : NULL;
}

static status parse_symbol(parser *p) {
    if (!is_name_character(parser_peek(p)) || is_digit(*p->at))
        return parser_expected(p, "a symbol's name");
    word name = accept_name(p);
    char *terminated = arena_new(&p->scratch, name.length + 1, 1);
    if (!terminated)
        return RUSH_NO_MEMORY;
    memcpy(terminated, name.start, name.length);

    symbol s = {.name = terminated, .max = INT64_MAX, .hint = NO_HINT};
    for (;;) {
        int64_t *field = accept_symbol_field(p, &s);
        if (field)
            TRY(parse_element(p, RUSH_I64, field));
        else if (accept_keyword(p, "runtime"))
            s.at_run_time = true;
        else
            break;
    }
    dim d = size_symbol(p->root->sizes, s);
    TRY(parser_check(p, name.start));
    return add_definition(p, (definition){.name = name, .symbol = d});
}

static status parse_requirement(parser *p) {
    const char *where = parser_skip(p);
    dim condition = 0;
    TRY(parse_size(p, &condition));
    const char *origin = NULL;
    if (accept_keyword(p, "at"))
        TRY(parse_string(p, &origin));
    graph_set_origin(p->root, origin);
    graph_require(p->root, condition);
    graph_set_origin(p->root, NULL);
    return parser_check(p, where);
}

static status parse_statement(parser *p, graph *g) {
    const char *where = parser_skip(p);
    bool declares = accept_keyword(p, "symbol");
    if (declares || accept_keyword(p, "require")) {
        if (g != p->root)
            return parser_fail(p, where, RUSH_INVALID,
                               "symbols and their conditions belong outside any region");
        return declares ? parse_symbol(p) : parse_requirement(p);
    }
    return accept_keyword(p, "output") ? parse_outputs(p, g) : parse_node(p, g);
}

static bool at_body_end(parser *p, const graph *g) {
    return parser_skip(p) == p->end || (g != p->root && *p->at == '}');
}

static status parse_body(parser *p, graph *g) {
    while (!at_body_end(p, g)) {
        if (accept_line_end(p))
            continue;
        TRY(parse_statement(p, g));
        if (!at_body_end(p, g) && !accept_line_end(p))
            return parser_expected(p, "the end of the line");
    }
    return RUSH_OK;
}

static bool starts_with(const parser *p, const char *bytes) {
    size_t length = strlen(bytes);
    return (size_t)(p->end - p->start) >= length && memcmp(p->start, bytes, length) == 0;
}

static status parse_source(parser *p) {
    if (starts_with(p, "\xff\xfe") || starts_with(p, "\xfe\xff"))
        return parser_fail(p, p->start, RUSH_INVALID, "the text is UTF-16; save it as UTF-8");
    if (starts_with(p, "\xef\xbb\xbf"))
        p->start += 3;
    p->at = p->start;
    if (p->at == p->end)
        return parser_fail(p, p->at, RUSH_INVALID, "the text is empty");
    TRY(parse_body(p, p->root));
    return graph_check_bindings(p->root);
}

status graph_parse(const char *source, size_t length, graph **result) {
    return graph_parse_stored(source, length, NULL, NULL, result);
}

status graph_parse_stored(const char *source, size_t length, constant_finder find, void *context,
                          graph **result) {
    parser p = {.start = source,
                .end = source + length,
                .root = graph_create(NULL),
                .find_constant = find,
                .finder_context = context};
    status code = p.root ? parse_source(&p) : RUSH_NO_MEMORY;
    arena_free(&p.scratch);
    memory_free(p.definitions);
    if (code == RUSH_OK)
        *result = p.root;
    else
        graph_destroy(p.root);
    return code;
}
