find_package(Boost 1.81 REQUIRED COMPONENTS json)
sluice_layer(checkpoint USES sluice_graph PRIVATE Boost::json sluice_net)
