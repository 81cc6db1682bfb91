find_package(Boost 1.81 REQUIRED COMPONENTS json)
sluice_layer(client PRIVATE sluice_net Boost::json Threads::Threads)
