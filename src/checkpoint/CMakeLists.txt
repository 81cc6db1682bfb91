find_package(Boost 1.81 REQUIRED COMPONENTS json)
find_package(OpenSSL REQUIRED)
sluice_layer(checkpoint USES sluice_graph PRIVATE Boost::json sluice_net OpenSSL::Crypto)
