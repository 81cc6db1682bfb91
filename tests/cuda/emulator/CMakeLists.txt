# build/cuda-emulator/libcuda.so.1: a stand-in for NVIDIA's driver. See docs/cuda-emulator.md.
find_package(fmt REQUIRED)
find_package(PkgConfig REQUIRED)
pkg_check_modules(FATBIN_CODECS REQUIRED IMPORTED_TARGET libzstd liblz4)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp)
add_library(cuda_emulator MODULE ${sources})
# A module has no SONAME, so a test that opens it by its path does not also give it to others in that process.
set_target_properties(
  cuda_emulator PROPERTIES OUTPUT_NAME cuda SUFFIX .so.1 CXX_VISIBILITY_PRESET hidden VISIBILITY_INLINES_HIDDEN ON
                           LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/cuda-emulator)
# The same file stands in for NCCL, whose work runs on the emulator's streams.
add_custom_command(TARGET cuda_emulator POST_BUILD
                   COMMAND ${CMAKE_COMMAND} -E create_symlink libcuda.so.1 ${PROJECT_BINARY_DIR}/cuda-emulator/libnccl.so.2)
target_include_directories(cuda_emulator PRIVATE ..)
target_include_directories(cuda_emulator SYSTEM PRIVATE ${SLUICE_CUDA_INCLUDE})
target_link_libraries(cuda_emulator PRIVATE sluice_options fmt::fmt PkgConfig::FATBIN_CODECS)

# Whole models run on it. Registers and memory are read as whatever type an instruction names.
sluice_precompile(cuda_emulator)
target_compile_options(cuda_emulator PRIVATE -O2 -fno-math-errno -fno-strict-aliasing -Wno-psabi)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  target_compile_options(cuda_emulator PRIVATE -march=x86-64-v3)
endif()
# The products of the tensor cores' inputs are exact, so fusing them changes no bit.
set_source_files_properties(instructions/matrix.cpp PROPERTIES COMPILE_OPTIONS -ffp-contract=fast)
