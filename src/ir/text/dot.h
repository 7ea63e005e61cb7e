/* The dot form: a graph as a picture for Graphviz. */
#ifndef RUSH_IR_TEXT_DOT_H
#define RUSH_IR_TEXT_DOT_H

#include "ir/graph.h"

typedef struct dot_part {
    const char *name;
    bool on_host;
} dot_part;

/* What a picture may show that the graph does not hold. Any member may be NULL. */
typedef struct dot_notes {
    const char *const *output_names;
    const int *homes; /* by node: the number of its part, or -1 */
    const dot_part *parts;
} dot_notes;

/* Regions and parts are clusters. No name or origin is read as markup. `notes` may be NULL. */
status graph_print_dot(const graph *g, const dot_notes *notes, text *out);

#endif
