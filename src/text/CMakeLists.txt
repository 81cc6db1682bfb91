add_subdirectory(${PROJECT_SOURCE_DIR}/bridge ${PROJECT_BINARY_DIR}/bridge)
sluice_layer(text PRIVATE sluice_bridge)
