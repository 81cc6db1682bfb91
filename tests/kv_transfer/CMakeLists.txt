# UCX hooks the allocator, as the sanitizers do.
if(NOT SLUICE_SANITIZER)
  sluice_suite(kv_transfer sluice_engine)
endif()
