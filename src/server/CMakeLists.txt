find_package(OpenSSL REQUIRED)
find_package(prometheus-cpp CONFIG REQUIRED)
sluice_layer(server USES sluice_api sluice_service PRIVATE OpenSSL::SSL prometheus-cpp::core)
target_compile_definitions(sluice_server PUBLIC SLUICE_VERSION="${PROJECT_VERSION}")
