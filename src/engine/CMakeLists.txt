find_package(OpenSSL 3 REQUIRED)
sluice_layer(engine USES sluice_executor sluice_base PRIVATE OpenSSL::Crypto)
