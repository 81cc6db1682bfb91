find_package(Boost 1.81 REQUIRED COMPONENTS json)
sluice_layer(models USES sluice_graph PRIVATE sluice_checkpoint Boost::json)
