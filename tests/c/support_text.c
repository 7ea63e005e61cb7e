/* Graphs written in the text form, for the C tests. */
#include "support.h"

#include <string.h>

graph *parse_graph(const char *source) {
    graph *g = NULL;
    assert_ok(graph_parse(source, strlen(source), &g));
    return g;
}
