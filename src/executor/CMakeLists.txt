sluice_layer(executor USES sluice_graph sluice_threads)
