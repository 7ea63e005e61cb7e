/* Making regions out of nodes that were first added in line, as a recorder adds them. */
#ifndef RUSH_IR_ENCLOSE_H
#define RUSH_IR_ENCLOSE_H

#include "ir/graph.h"

/* The nodes of a graph whose ids are from `first` up to, and not including, `end`. */
typedef struct passage {
    int first, end;
    /* Values of the passage that stand for its region's first inputs. */
    const value *parameters;
    int parameter_count;
    const value *outputs;
    int output_count;
} passage;

/* Adds an `if` or a `while` whose regions do what the passages do, one passage for each region.
 *
 * `what` gives the attributes and the first operands: the condition, and a loop's carried values.
 * Whatever else the passages read becomes a further operand. Inputs of the graph stay outside
 * wherever they lie, and so do the `shared` nodes.
 *
 * The passages are then withdrawn. A failure changes nothing. */
value graph_enclose(graph *g, const operation *what, const passage *passages, const value *shared,
                    int shared_count);

/* Withdraws a passage: its effects no longer happen, and graph_extract refuses to compute anything
 * from them or from its parameters. Its other nodes stay valid, and cost nothing if unused. */
void graph_withdraw(graph *g, const passage *p, const value *shared, int shared_count);

#endif
