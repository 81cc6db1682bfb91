sluice_suite(micro_batches sluice_ggml)

get_target_property(has_ggml sluice_ggml SLUICE_HAS_GGML)
if(has_ggml)
  add_subdirectory(devices)
endif()
