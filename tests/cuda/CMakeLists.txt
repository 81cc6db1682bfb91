if(SLUICE_CUDA)
  add_subdirectory(emulator)
  add_subdirectory(backend)
endif()
