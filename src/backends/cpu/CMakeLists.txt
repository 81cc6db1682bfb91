file(GLOB sources CONFIGURE_DEPENDS *.cpp stages/*.cpp)
add_library(sluice_cpu STATIC ${sources})
target_link_libraries(sluice_cpu PUBLIC sluice_executor)

# The one kernel source, compiled for an instruction set into the namespace of that name.
function(sluice_kernels name)
  add_library(sluice_kernels_${name} OBJECT kernels/table.cpp)
  target_link_libraries(sluice_kernels_${name} PRIVATE sluice_options)
  target_compile_definitions(sluice_kernels_${name} PRIVATE SLUICE_ISA=${name})
  # Vectors wider than the target's registers never leave the file, so their calling convention is moot.
  target_compile_options(sluice_kernels_${name} PRIVATE -Wno-psabi ${ARGN})
  # UBSan takes minutes to instrument each copy, so it checks the source in the portable one. ASan is in all.
  if(NOT name STREQUAL "portable")
    target_compile_options(sluice_kernels_${name} PRIVATE $<$<STREQUAL:${SLUICE_SANITIZER},address>:-fno-sanitize=undefined>)
  endif()
  target_sources(sluice_cpu PRIVATE $<TARGET_OBJECTS:sluice_kernels_${name}>)
endfunction()

sluice_kernels(portable -DSLUICE_PORTABLE)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(avx2 -mavx2 -mfma -mf16c)
  set(avx512 ${avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl -mavx512vnni)
  sluice_kernels(avx2 ${avx2})
  sluice_kernels(avx_vnni ${avx2} -mavxvnni)
  sluice_kernels(avx512 ${avx512})
  sluice_kernels(avx512_bf16 ${avx512} -mavx512bf16)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  sluice_kernels(neon -march=armv8.2-a+dotprod)
endif()
