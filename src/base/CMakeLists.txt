# The backends use only this part, which needs no other library and so cross-compiles.
add_library(sluice_threads STATIC available_memory.cpp cpu_count.cpp thread_pool.cpp)
target_link_libraries(sluice_threads PUBLIC sluice_options Threads::Threads)
if(CMAKE_CROSSCOMPILING)
  return()
endif()

find_package(spdlog REQUIRED)
add_library(sluice_base STATIC error_stream.cpp log.cpp worker_pool.cpp)
target_link_libraries(sluice_base PUBLIC sluice_threads PRIVATE spdlog::spdlog_header_only)

find_library(HWLOC hwloc REQUIRED)
target_sources(sluice_base PRIVATE cpu_binding.cpp topology.cpp)
target_link_libraries(sluice_base PRIVATE ${HWLOC})
