sluice_suite(graph sluice_graph)
