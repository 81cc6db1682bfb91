file(GLOB sources CONFIGURE_DEPENDS *.cpp)
set(shared ${PROJECT_SOURCE_DIR}/tests/backend/harness.cpp ${PROJECT_SOURCE_DIR}/tests/backend/interpreter.cpp)
add_executable(ggml_test ${sources} ${shared})
target_include_directories(ggml_test PRIVATE ${PROJECT_SOURCE_DIR}/tests)
target_compile_options(ggml_test PRIVATE -O0)
sluice_precompile(ggml_test <gmock/gmock.h>)
set_source_files_properties(${shared} PROPERTIES COMPILE_OPTIONS -O1 SKIP_PRECOMPILE_HEADERS ON)
target_link_libraries(ggml_test PRIVATE sluice_ggml sluice_cpu GTest::gmock GTest::gtest_main)
add_dependencies(suites ggml_test)
# Beside the link to ggml.
set_target_properties(ggml_test PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})

# Mesa takes minutes to compile their shaders, so tests/e2e/test_ggml.py runs them on Vulkan among the slow tests.
add_test(NAME ggml.cpu COMMAND ggml_test)
