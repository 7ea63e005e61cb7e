/* `rushlight graph`: an engine's graph, as text or for Graphviz. */
#include "options.h"
#include "report.h"

static outcome print_graph(const request *asked, const rush_engine *e, text *out) {
    uint32_t flags = RUSH_PRINT_BRIEF | (is_given(asked, OPTION_DOT) ? RUSH_PRINT_DOT : 0);
    char *printed = NULL;
    ATTEMPT(blame(rush_graph_print(rush_engine_graph(e), flags, &printed), BAD_ENGINE));
    if (is_given(asked, OPTION_JSON))
        put_string(out, "graph", printed);
    else
        text_append(out, "%s", printed);
    rush_text_destroy(printed);
    return DONE;
}

const command graph_command = {
    .name = "graph",
    .summary = "print the graph, as text or for Graphviz",
    .details = "Prints an engine's graph as it was saved, before any optimisation, without the\n"
               "elements of its weights. Reads only the header.",
    .example = "rushlight graph model.rush --dot | dot -Tsvg > model.svg",
    .options = OPTION_BIT(OPTION_DOT),
    .load_flags = RUSH_LOAD_DESCRIBE_ONLY,
    .act = print_graph,
};
