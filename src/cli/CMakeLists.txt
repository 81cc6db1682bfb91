find_package(yaml-cpp REQUIRED)
file(GLOB sources CONFIGURE_DEPENDS *.cpp)
list(FILTER sources EXCLUDE REGEX "/program.cpp$")
add_library(sluice_cli STATIC ${sources})
target_link_libraries(sluice_cli PUBLIC sluice_server PRIVATE sluice_backends sluice_mpi sluice_client sluice_hub sluice_net yaml-cpp)

add_executable(sluice program.cpp)
target_link_libraries(sluice PRIVATE sluice_cli)
set_target_properties(sluice PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR} BUILD_RPATH "${SLUICE_NCCL_FOLDER}")
