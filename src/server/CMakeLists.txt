find_package(OpenSSL REQUIRED)
find_package(prometheus-cpp CONFIG REQUIRED)
find_package(yaml-cpp REQUIRED)
find_package(SQLite3 REQUIRED)
find_package(ZLIB REQUIRED)
find_package(PkgConfig REQUIRED)
pkg_check_modules(zstd REQUIRED IMPORTED_TARGET libzstd)
sluice_layer(server USES sluice_api sluice_llm PRIVATE sluice_net SQLite::SQLite3 OpenSSL::SSL prometheus-cpp::core yaml-cpp
             ZLIB::ZLIB PkgConfig::zstd)
target_compile_definitions(sluice_server PUBLIC SLUICE_VERSION="${PROJECT_VERSION}")

# The routes' schemas, as a string literal.
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS openapi.yaml)
file(READ openapi.yaml text)
file(CONFIGURE OUTPUT openapi.inc CONTENT "R\"embedded(@text@)embedded\"\n" @ONLY)
include(web/bundle.cmake)
target_include_directories(sluice_server PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
