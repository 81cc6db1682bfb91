# The backend's tests, cross-compiled for Arm.
cmake_minimum_required(VERSION 3.25)
set(CMAKE_SYSTEM_NAME Linux)
set(CMAKE_SYSTEM_PROCESSOR aarch64)
set(CMAKE_CXX_COMPILER_TARGET aarch64-linux-gnu)
set(CMAKE_CXX_FLAGS_INIT -O1)
set(CMAKE_EXE_LINKER_FLAGS_INIT -fuse-ld=lld)
project(sluice_neon LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(PROJECT_SOURCE_DIR ${SLUICE_ROOT})
include(${SLUICE_ROOT}/cmake/targets.cmake)
find_package(Threads REQUIRED)
add_subdirectory(${SLUICE_ROOT}/src/graph graph)
add_subdirectory(${SLUICE_ROOT}/src/backends/cpu cpu)

# The distribution has GoogleTest's source, but its library only for the host.
set(gtest /usr/src/googletest/googletest)
set(sources ../products_test.cpp ../ops_test.cpp ../invariance_test.cpp ${gtest}/src/gtest-all.cc ${gtest}/src/gtest_main.cc)
set_source_files_properties(${sources} PROPERTIES COMPILE_OPTIONS -O0)
add_executable(backend_test ../interpreter.cpp ../harness.cpp ${sources})
target_include_directories(backend_test PRIVATE ${SLUICE_ROOT}/tests)
target_include_directories(backend_test SYSTEM PRIVATE ${gtest} ${gtest}/include)
target_link_libraries(backend_test PRIVATE sluice_cpu)
