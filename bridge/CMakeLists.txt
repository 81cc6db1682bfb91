find_program(CARGO cargo HINTS $ENV{HOME}/.cargo/bin REQUIRED)
if(DEFINED ENV{CARGO_TARGET_DIR})
  set(default_target_dir $ENV{CARGO_TARGET_DIR})
else()
  set(default_target_dir ${CMAKE_CURRENT_BINARY_DIR}/target)
endif()
set(SLUICE_CARGO_TARGET_DIR ${default_target_dir} CACHE PATH "Where cargo builds the bridge")

# The archive is copied out because several build folders may share one cargo folder.
set(archive ${CMAKE_CURRENT_BINARY_DIR}/libsluice_bridge.a)
file(GLOB rust_sources CONFIGURE_DEPENDS src/*.rs)
add_custom_command(
  OUTPUT ${archive}
  COMMAND ${CARGO} build --release --locked --target-dir ${SLUICE_CARGO_TARGET_DIR}
  COMMAND ${CMAKE_COMMAND} -E copy ${SLUICE_CARGO_TARGET_DIR}/release/libsluice_bridge.a ${archive}
  DEPENDS ${rust_sources} Cargo.toml Cargo.lock
  WORKING_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR}
  COMMENT "Building the Rust bridge"
  VERBATIM)
add_custom_target(sluice_bridge_archive DEPENDS ${archive})

add_library(sluice_bridge INTERFACE)
add_dependencies(sluice_bridge sluice_bridge_archive)
target_include_directories(sluice_bridge INTERFACE ${CMAKE_CURRENT_SOURCE_DIR})
target_link_libraries(sluice_bridge INTERFACE ${archive} Threads::Threads ${CMAKE_DL_LIBS} m)
