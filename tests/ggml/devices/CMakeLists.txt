file(GLOB sources CONFIGURE_DEPENDS *.cpp)
set(shared ${PROJECT_SOURCE_DIR}/tests/backend/harness.cpp ${PROJECT_SOURCE_DIR}/tests/backend/interpreter.cpp)
add_executable(ggml_test ${sources} ${shared})
target_include_directories(ggml_test PRIVATE ${PROJECT_SOURCE_DIR}/tests)
target_compile_options(ggml_test PRIVATE -O0)
set_source_files_properties(${shared} PROPERTIES COMPILE_OPTIONS -O1)
target_link_libraries(ggml_test PRIVATE sluice_ggml sluice_cpu GTest::gmock GTest::gtest_main)
# Beside the link to ggml.
set_target_properties(ggml_test PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})

# One process for each, since a device compiles its shaders anew in every process. The variable makes ggml take
# Mesa's software driver, twice over, for a GPU.
foreach(devices ggml-cpu Vulkan0 Vulkan0,Vulkan1)
  add_test(NAME ggml.${devices} COMMAND ggml_test)
  set_tests_properties(ggml.${devices} PROPERTIES ENVIRONMENT
                       "SLUICE_TEST_DEVICE=${devices};GGML_VK_VISIBLE_DEVICES=0,0")
endforeach()
