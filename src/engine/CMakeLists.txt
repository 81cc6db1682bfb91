find_package(OpenSSL 3 REQUIRED)
sluice_layer(engine USES sluice_graph Threads::Threads PRIVATE OpenSSL::Crypto)
