sluice_suite(backend sluice_cpu)
# The interpreter does real arithmetic, also under emulation.
set_source_files_properties(interpreter.cpp harness.cpp PROPERTIES COMPILE_OPTIONS -O1 SKIP_PRECOMPILE_HEADERS ON)

# A sanitizer maps more addresses than the emulator can.
if(SLUICE_SANITIZER OR NOT CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  return()
endif()

# The same tests on emulated CPUs: one with no AVX, which any stray instruction would stop, and an Arm one.
find_program(QEMU_X86 qemu-x86_64)
find_program(QEMU_ARM qemu-aarch64)
set(arm_root /usr/aarch64-linux-gnu)
set(skip ${CMAKE_COMMAND} -E echo "[  SKIPPED ] needs clang, qemu-user and libstdc++-12-dev-arm64-cross")

if(QEMU_X86)
  add_test(NAME backend.without_avx COMMAND ${QEMU_X86} -cpu Nehalem $<TARGET_FILE:backend_test>
                                            --gtest_filter=*Ops.*/portable:Dispatch.*)
else()
  add_test(NAME backend.without_avx COMMAND ${skip})
endif()

if(QEMU_ARM AND EXISTS ${arm_root}/include/c++ AND CMAKE_CXX_COMPILER_ID STREQUAL "Clang")
  include(ExternalProject)
  ExternalProject_Add(
    backend_neon
    SOURCE_DIR ${CMAKE_CURRENT_SOURCE_DIR}/neon
    BINARY_DIR neon
    CMAKE_ARGS -DCMAKE_CXX_COMPILER=${CMAKE_CXX_COMPILER} -DSLUICE_ROOT=${PROJECT_SOURCE_DIR}
    INSTALL_COMMAND ""
    BUILD_ALWAYS ON)
  add_test(NAME backend.neon COMMAND ${QEMU_ARM} -L ${arm_root} ${CMAKE_CURRENT_BINARY_DIR}/neon/backend_test
                                     --gtest_filter=*/neon)
else()
  add_test(NAME backend.neon COMMAND ${skip})
endif()
set_tests_properties(backend.without_avx backend.neon PROPERTIES SKIP_REGULAR_EXPRESSION "\\[  SKIPPED \\]")
