find_package(OpenSSL REQUIRED)
find_package(prometheus-cpp CONFIG REQUIRED)
sluice_layer(server USES sluice_api sluice_service PRIVATE OpenSSL::SSL prometheus-cpp::core)
target_compile_definitions(sluice_server PUBLIC SLUICE_VERSION="${PROJECT_VERSION}")

# The web page, as a string literal.
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS page.html)
file(READ page.html page)
file(CONFIGURE OUTPUT page.inc CONTENT "R\"html(@page@)html\"\n" @ONLY)
target_include_directories(sluice_server PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
