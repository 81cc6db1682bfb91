if(SLUICE_CUDA)
  add_subdirectory(emulator)
endif()
