sluice_layer(graph)
