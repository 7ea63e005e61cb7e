/* Printing a graph in Graphviz's language. */
#include "ir/text/dot.h"

#include "ir/text/print.h"
#include "ir/text/spelling.h"

enum { INDENT = 4, LINE_BYTES_MAX = 200 };

typedef struct colours {
    const char *node, *cluster;
} colours;

static const colours plain_colours = {"#ffffff", "#f4f4f4"};
static const colours host_colours = {"#ffd199", "#fff3e3"};
static const colours native_colours[] = {
    {"#b9e4b4", "#eef9ed"}, {"#b5d6f7", "#edf5fd"}, {"#d9c6f2", "#f6f1fc"}, {"#a9e5df", "#ebf9f7"}};

typedef struct drawing {
    const sizes *sizes;
    text *out;
    text line; /* one line of a label, before it is escaped */
    int indent;
    int last_scope; /* the root is scope 0, and regions are numbered as they come */
} drawing;

/* Graphviz reads backslashes and entities in a string, and passes control characters on to SVG,
 * which forbids them, as it does U+FFFE and U+FFFF. */
static void print_escaped(drawing *d, const char *string) {
    const char *c = string;
    while (*c && c - string < LINE_BYTES_MAX) {
        const unsigned char *bytes = (const unsigned char *)c;
        int length = utf8_length(c);
        bool forbidden = length == 0 || bytes[0] < ' ' || bytes[0] == 0x7f ||
                         (bytes[0] == 0xef && bytes[1] == 0xbf && bytes[2] >= 0xbe);
        if (forbidden)
            text_append(d->out, "\\\\x%02x", bytes[0]);
        else if (*c == '&')
            text_append(d->out, "&amp;");
        else
            text_append(d->out, "%s%.*s", *c == '"' || *c == '\\' ? "\\" : "", length, c);
        c += forbidden ? 1 : length;
    }
    text_append(d->out, "%s", *c ? "..." : "");
}

/* Moves the line into the label, unless it is empty. */
static void end_line(drawing *d) {
    if (d->line.length == 0)
        return;
    print_escaped(d, d->line.chars);
    text_append(d->out, "\\n");
    d->line.length = 0;
}

static status describe_constant(drawing *d, const constant *c) {
    if (layout_count(&c->layout) != 1)
        return RUSH_OK;
    TRY(blob_pin(c->blob));
    element_print((const char *)blob_data(c->blob) + c->offset, c->layout.dtype, &d->line);
    blob_unpin(c->blob);
    return RUSH_OK;
}

static status print_label(drawing *d, value n) {
    text_append(d->out, "label=\"");
    text_append(&d->line, "%s", n->name ? n->name : op_table[n->is.op].name);
    end_line(d);
    if (n->constant)
        TRY(describe_constant(d, n->constant));
    else if (n->is.op != OP_HOST && n->is.op != OP_RESHAPE && n->is.op != OP_EXPAND)
        attributes_print(d->sizes, &n->is, &d->line);
    end_line(d);
    if (value_is_tensor(n))
        type_print(d->sizes, n->type, &d->line);
    end_line(d);
    text_append(d->out, "\", tooltip=\"%%%d ", n->id);
    print_escaped(d, n->origin ? n->origin : "");
    text_append(d->out, "\"");
    return RUSH_OK;
}

static status print_node(drawing *d, int scope, value n, colours paint) {
    text_append(d->out, "%*sn%d_%d [", d->indent, "", scope, n->id);
    TRY(print_label(d, n));
    if (n->is.op == OP_INPUT)
        text_append(d->out, ", shape=ellipse];\n");
    else if (n->is.op == OP_CONSTANT)
        text_append(d->out, ", shape=note, style=filled];\n");
    else
        text_append(d->out, ", fillcolor=\"%s\"];\n",
                    n->is.op == OP_HOST ? host_colours.node : paint.node);
    return RUSH_OK;
}

static void open_cluster(drawing *d, const char *kind, int number, const char *label,
                         colours paint) {
    text_append(d->out, "%*ssubgraph cluster_%s%d {\n", d->indent, "", kind, number);
    d->indent += INDENT;
    text_append(d->out, "%*sgraph [label=\"", d->indent, "");
    print_escaped(d, label);
    text_append(d->out, "\", style=\"rounded,filled\", fillcolor=\"%s\"];\n", paint.cluster);
}

static void close_cluster(drawing *d) {
    d->indent -= INDENT;
    text_append(d->out, "%*s}\n", d->indent, "");
}

/* An edge makes its ends members of the cluster that it is written in, so edges come last. */
static void print_edges(drawing *d, int scope, const graph *g) {
    for (int id = 0; id < g->node_count; id++) {
        const operation *is = &g->nodes[id]->is;
        bool numbered = is->operand_count > 1 && !op_has(is->op, OP_COMMUTES);
        for (int i = 0; i < is->operand_count; i++) {
            text_append(d->out, "%*sn%d_%d -> n%d_%d", d->indent, "", scope, is->operands[i]->id,
                        scope, id);
            if (numbered)
                text_append(d->out, " [headlabel=%d]", i);
            text_append(d->out, ";\n");
        }
    }
}

static void print_outputs(drawing *d, int scope, const graph *g, const char *const *names) {
    for (int i = 0; i < g->output_count; i++) {
        text_append(d->out, "%*so%d_%d [label=\"", d->indent, "", scope, i);
        if (names)
            print_escaped(d, names[i]);
        else
            text_append(d->out, "output %d", i);
        text_append(d->out, "\", shape=ellipse, peripheries=2];\n%*sn%d_%d -> o%d_%d;\n", d->indent,
                    "", scope, g->outputs[i]->id, scope, i);
    }
}

static status print_body(drawing *d, int scope, const graph *g, const dot_notes *notes,
                         colours paint);

static status print_regions(drawing *d, int scope, value n, colours paint) {
    static const char *const branches[REGIONS_MAX] = {"then", "else"};
    for (int i = 0; i < REGIONS_MAX && n->is.regions[i]; i++) {
        int inner = ++d->last_scope;
        open_cluster(d, "region", inner, n->is.op == OP_IF ? branches[i] : "body", plain_colours);
        TRY(print_body(d, inner, n->is.regions[i], &(dot_notes){0}, paint));
        close_cluster(d);
        if (n->is.regions[i]->node_count > 0)
            text_append(d->out, "%*sn%d_%d -> n%d_0 [style=dashed, lhead=cluster_region%d];\n",
                        d->indent, "", scope, n->id, inner, inner);
    }
    return RUSH_OK;
}

static colours colours_of_part(const dot_part *parts, int index) {
    size_t count = sizeof native_colours / sizeof *native_colours;
    return parts[index].on_host ? host_colours : native_colours[(size_t)index / 2 % count];
}

/* A part's cluster is opened again for each run of its nodes; Graphviz joins those of one name. */
static status print_body(drawing *d, int scope, const graph *g, const dot_notes *notes,
                         colours paint) {
    int open = -1;
    for (int id = 0; id < g->node_count; id++) {
        int home = notes->homes ? notes->homes[id] : -1;
        colours own = home < 0 ? paint : colours_of_part(notes->parts, home);
        if (home != open && open >= 0)
            close_cluster(d);
        if (home != open && home >= 0)
            open_cluster(d, "part", home, notes->parts[home].name, own);
        open = home;
        TRY(print_node(d, scope, g->nodes[id], own));
        TRY(print_regions(d, scope, g->nodes[id], own));
    }
    if (open >= 0)
        close_cluster(d);
    print_edges(d, scope, g);
    print_outputs(d, scope, g, notes->output_names);
    return RUSH_OK;
}

status graph_print_dot(const graph *g, const dot_notes *notes, text *out) {
    drawing d = {.sizes = g->sizes, .out = out, .indent = INDENT};
    text_append(out, "digraph rushlight {\n"
                     "    graph [compound=true, fontname=Helvetica, fontsize=11, labeljust=l, "
                     "color=gray60, ranksep=0.35];\n"
                     "    node [shape=box, style=\"rounded,filled\", fillcolor=white, "
                     "fontname=Helvetica, fontsize=10, height=0.3];\n"
                     "    edge [color=gray40, arrowsize=0.6, fontname=Helvetica, fontsize=7, "
                     "labeldistance=1.4, labelangle=50];\n");
    status code = print_body(&d, 0, g, notes ? notes : &(dot_notes){0}, plain_colours);
    text_append(out, "}\n");
    if (code == RUSH_OK)
        code = text_status(&d.line);
    text_free(&d.line);
    return code == RUSH_OK ? text_status(out) : code;
}
