"""Recording one call of a function as a graph, with the guards under which the graph holds."""
