option(SLUICE_CUDA "Build the CUDA backend, which needs nvcc: `scripts/setup cuda` installs it" ON)
set(SLUICE_CUDA_ARCHITECTURES "80;86;89;90;120" CACHE STRING
    "The GPUs that get machine code. On any other, the driver compiles the kernels' PTX at the first start.")

add_library(sluice_cuda STATIC)
target_link_libraries(sluice_cuda PUBLIC sluice_executor)
if(NOT SLUICE_CUDA)
  target_sources(sluice_cuda PRIVATE absent.cpp)
  return()
endif()

set(hints $ENV{SLUICE_CUDA_PREFIX} $ENV{HOME}/.cache/sluice-dev/cuda)
find_program(SLUICE_NVCC nvcc HINTS ${hints} PATH_SUFFIXES nvidia/cu13/bin)
if(NOT SLUICE_NVCC)
  message(FATAL_ERROR "nvcc was not found: run `scripts/setup cuda`, or configure with -DSLUICE_CUDA=OFF")
endif()
cmake_path(GET SLUICE_NVCC PARENT_PATH nvcc_folder)
find_path(SLUICE_CUDA_INCLUDE cuda.h HINTS ${nvcc_folder}/../include REQUIRED)
# Where `scripts/setup nccl` puts it. It is opened at run time.
set(SLUICE_NCCL_FOLDER ${nvcc_folder}/../../nccl/lib CACHE PATH "Where build/sluice looks for libnccl.so.2")

set(targets -gencode=arch=compute_80,code=compute_80)
foreach(architecture IN LISTS SLUICE_CUDA_ARCHITECTURES)
  list(APPEND targets -gencode=arch=compute_80,code=sm_${architecture})
endforeach()
if(SLUICE_CUDA_ARCHITECTURES)
  list(APPEND targets --compress-mode=size)
else()
  list(APPEND targets --no-compress)
endif()

# cuda_module(NAME SOURCE [definition...]): a fatbin that the driver loads when a model first needs it. The machine code of
# every GPU is made from one PTX file, which is the one that the emulator runs in the tests.
macro(cuda_module name source)
  set(stem ${CMAKE_CURRENT_BINARY_DIR}/${name})
  # A contraction chosen by the compiler would let two copies of one sum round differently.
  add_custom_command(
    OUTPUT ${stem}.ptx
    COMMAND ${SLUICE_NVCC} -std=c++20 -fmad=false -arch=compute_80 -I${PROJECT_SOURCE_DIR}/src ${ARGN} -MMD -MF ${stem}.d
            -ptx ${CMAKE_CURRENT_SOURCE_DIR}/kernels/${source} -o ${stem}.ptx
    DEPENDS kernels/${source}
    DEPFILE ${stem}.d)
  add_custom_command(OUTPUT ${stem}.fatbin COMMAND ${SLUICE_NVCC} ${targets} -fatbin ${stem}.ptx -o ${stem}.fatbin
                     DEPENDS ${stem}.ptx)
  list(APPEND fatbins ${stem}.fatbin)
  string(APPEND embedded "SLUICE_EMBED(${name}, \"${stem}.fatbin\")\n")
  string(APPEND entries "SLUICE_ENTRY(${name}), ")
endmacro()

foreach(name IN ITEMS attention_merge embed gated_delta moe recurrent rowwise sampling sparse)
  cuda_module(${name} ${name}.cu)
endforeach()
foreach(format IN ITEMS BF16 F16 E4M3 Uint8 Uint6 Uint5 Uint4 Fp4 Iq4)
  string(TOLOWER ${format} name)
  cuda_module(gemm_${name} gemm.cu -DSLUICE_FORMAT=k${format} -DSLUICE_FORMAT_NAME=${name})
endforeach()
set(key_dims 64 128 256 512 576)
foreach(key_dim IN LISTS key_dims)
  list(FIND key_dims ${key_dim} shape)
  cuda_module(attention_${key_dim} attention.cu -DSLUICE_SHAPE=${shape} -DSLUICE_KEY_DIM=${key_dim})
endforeach()

configure_file(images.cpp.in images.cpp @ONLY)
set_source_files_properties(${CMAKE_CURRENT_BINARY_DIR}/images.cpp PROPERTIES OBJECT_DEPENDS "${fatbins}")

find_package(fmt REQUIRED)
file(GLOB sources CONFIGURE_DEPENDS *.cpp stages/*.cpp)
list(FILTER sources EXCLUDE REGEX "/absent.cpp$")
target_sources(sluice_cuda PRIVATE ${sources} ${CMAKE_CURRENT_BINARY_DIR}/images.cpp)
target_include_directories(sluice_cuda SYSTEM PRIVATE ${SLUICE_CUDA_INCLUDE})
target_link_libraries(sluice_cuda PRIVATE sluice_base sluice_cpu fmt::fmt ${CMAKE_DL_LIBS})
