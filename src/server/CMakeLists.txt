find_package(OpenSSL REQUIRED)
find_package(prometheus-cpp CONFIG REQUIRED)
find_package(yaml-cpp REQUIRED)
sluice_layer(server USES sluice_api sluice_service PRIVATE OpenSSL::SSL prometheus-cpp::core yaml-cpp)
target_compile_definitions(sluice_server PUBLIC SLUICE_VERSION="${PROJECT_VERSION}")

# The web page and the routes' schemas, as string literals.
foreach(file page.html openapi.yaml)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${file})
  file(READ ${file} text)
  cmake_path(GET file STEM stem)
  file(CONFIGURE OUTPUT ${stem}.inc CONTENT "R\"embedded(@text@)embedded\"\n" @ONLY)
endforeach()
target_include_directories(sluice_server PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
