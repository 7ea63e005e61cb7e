/* Memory for the weights that a compile is about to pack or copy. */
#ifndef RUSH_CPU_STOCK_H
#define RUSH_CPU_STOCK_H

#include "base/memory.h"
#include "ir/graph.h"

/* data_stock_open, for as much as the graph's constants take, with all threads to fault it in. */
void cpu_stock_open(data_stock *s, const graph *g);

#endif
