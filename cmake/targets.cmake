# How every layer and test suite of the project is declared.

find_program(CCACHE ccache)
if(CCACHE)
  # Without this sloppiness, ccache passes over every source that uses a precompiled header.
  set(CMAKE_CXX_COMPILER_LAUNCHER env CCACHE_SLOPPINESS=pch_defines,time_macros ${CCACHE})
endif()

add_library(sluice_options INTERFACE)
target_include_directories(sluice_options INTERFACE ${PROJECT_SOURCE_DIR}/include ${PROJECT_SOURCE_DIR}/src)
# A contraction chosen by the optimiser would let two copies of one loop round differently.
target_compile_options(sluice_options INTERFACE -Wall -Wextra -Wno-missing-field-initializers -ffp-contract=off)

# sluice_precompile(TARGET [header...]): parses the standard headers, and any others, once for all of its sources.
# That is about half of a source's time. The linter works without them, and so finds a missing include.
function(sluice_precompile target)
  set(headers algorithm array atomic chrono cmath condition_variable filesystem fstream functional future map memory
              mutex numeric optional random ranges set span string string_view thread unordered_map variant vector)
  list(TRANSFORM headers REPLACE ".+" "<\\0>")
  target_precompile_headers(${target} PRIVATE ${headers} ${ARGN})
  target_compile_options(${target} PRIVATE "$<$<CXX_COMPILER_ID:Clang>:SHELL:-Xclang -fno-pch-timestamp>")
endfunction()

# sluice_layer(NAME [USES target...] [PRIVATE target...]): the library sluice_NAME, of every source below this folder.
function(sluice_layer name)
  cmake_parse_arguments(ARG "" "" "USES;PRIVATE" ${ARGN})
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp)
  add_library(sluice_${name} STATIC ${sources})
  target_link_libraries(sluice_${name} PUBLIC sluice_options ${ARG_USES} PRIVATE ${ARG_PRIVATE})
endfunction()

# sluice_suite(NAME target...): the GoogleTest program NAME_test, of every source in this folder.
function(sluice_suite name)
  file(GLOB sources CONFIGURE_DEPENDS *.cpp)
  add_executable(${name}_test ${sources})
  target_include_directories(${name}_test PRIVATE ${PROJECT_SOURCE_DIR}/tests)
  target_compile_definitions(${name}_test PRIVATE SLUICE_SOURCE_DIR="${PROJECT_SOURCE_DIR}")
  # Test bodies are long and run once: optimising them costs more time than it saves.
  target_compile_options(${name}_test PRIVATE -O0)
  target_link_libraries(${name}_test PRIVATE ${ARGN} GTest::gmock GTest::gtest_main)
  list(LENGTH sources count)
  if(count GREATER 2)
    sluice_precompile(${name}_test <gmock/gmock.h>)
  endif()
  add_dependencies(suites ${name}_test)
  gtest_discover_tests(${name}_test DISCOVERY_MODE PRE_TEST)
endfunction()
