file(GLOB sources CONFIGURE_DEPENDS *.cpp)
set(shared ${PROJECT_SOURCE_DIR}/tests/backend/harness.cpp ${PROJECT_SOURCE_DIR}/tests/backend/interpreter.cpp)
add_executable(cuda_test ${sources} ${shared})
target_include_directories(cuda_test PRIVATE ${PROJECT_SOURCE_DIR}/tests)
target_compile_options(cuda_test PRIVATE -O0)
sluice_precompile(cuda_test <gmock/gmock.h>)
set_source_files_properties(${shared} PROPERTIES COMPILE_OPTIONS -O1 SKIP_PRECOMPILE_HEADERS ON)
target_link_libraries(cuda_test PRIVATE sluice_cuda sluice_cpu GTest::gmock GTest::gtest_main)
set_target_properties(cuda_test PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/cuda)

# One process, so that the emulator reads each kernel once.
add_test(NAME cuda.emulated COMMAND cuda_test)
set_tests_properties(cuda.emulated PROPERTIES
  ENVIRONMENT "LD_LIBRARY_PATH=$<TARGET_FILE_DIR:cuda_emulator>;SLUICE_EMULATED_GPUS=4x2GiB")
