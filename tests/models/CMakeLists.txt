sluice_suite(models sluice_models sluice_checkpoint)

# Lets the Python tests compare draft heads with their references.
add_executable(draft_head_probe probe/draft_head_probe.cpp)
target_compile_options(draft_head_probe PRIVATE -O0)
target_link_libraries(draft_head_probe PRIVATE sluice_models sluice_engine sluice_cpu sluice_cuda)
set_target_properties(draft_head_probe PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
