find_package(Boost 1.81 REQUIRED COMPONENTS json)
find_package(OpenSSL REQUIRED)
sluice_layer(hub USES sluice_checkpoint PRIVATE Boost::json sluice_net OpenSSL::Crypto)
