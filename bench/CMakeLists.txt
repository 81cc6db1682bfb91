add_executable(step_bench step_bench.cpp)
target_link_libraries(step_bench PRIVATE sluice_backends sluice_models)

add_executable(projection projection.cpp)
target_link_libraries(projection PRIVATE sluice_cpu sluice_models)

add_executable(matmul_bench matmul_bench.cpp)
target_link_libraries(matmul_bench PRIVATE sluice_cpu)

add_executable(machine_limits machine_limits.cpp)
target_link_libraries(machine_limits PRIVATE sluice_backends sluice_models)
target_compile_definitions(machine_limits PRIVATE SLUICE_ISA=native)
target_compile_options(machine_limits PRIVATE -march=native)

if(SLUICE_CUDA)
  add_executable(cuda_step cuda_step.cpp)
  target_link_libraries(cuda_step PRIVATE sluice_cuda sluice_models)
endif()
