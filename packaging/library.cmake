# libsluice.so, its headers, and the package that `find_package(sluice)` finds. It is a shared library, so that a
# program that uses it needs none of our dependencies' headers, and no Rust.
include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

set(exports ${CMAKE_CURRENT_LIST_DIR}/exports.map)
file(GLOB python_interface CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/src/cli/python/*.cpp)
add_library(sluice_library SHARED ${CMAKE_CURRENT_LIST_DIR}/old_libstdcxx.cpp ${python_interface}
  $<TARGET_OBJECTS:sluice_llm> $<TARGET_OBJECTS:sluice_cli>)
target_link_libraries(sluice_library PRIVATE sluice_cli sluice_llm sluice_hub)
target_link_options(sluice_library PRIVATE -fuse-ld=lld
  LINKER:--version-script=${exports},--gc-sections,--icf=safe,-O2,--no-undefined,--discard-all)
target_compile_features(sluice_library PUBLIC cxx_std_20)
target_include_directories(sluice_library INTERFACE $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
# The public structs gain fields between releases, so sources stay compatible but binaries do not.
set_target_properties(sluice_library PROPERTIES
  OUTPUT_NAME sluice EXPORT_NAME sluice SOVERSION ${PROJECT_VERSION} LINK_DEPENDS ${exports}
  LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})

set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/sluice)
write_basic_package_version_file(sluice-config-version.cmake COMPATIBILITY AnyNewerVersion)
install(TARGETS sluice_library EXPORT sluice)
install(EXPORT sluice NAMESPACE sluice:: FILE sluice-config.cmake DESTINATION ${package_folder})
install(FILES ${CMAKE_CURRENT_BINARY_DIR}/sluice-config-version.cmake DESTINATION ${package_folder})
install(DIRECTORY ${PROJECT_SOURCE_DIR}/include/sluice TYPE INCLUDE)
install(DIRECTORY ${PROJECT_SOURCE_DIR}/examples DESTINATION share/doc/sluice)

# build/sluice is linked statically, so that it can be copied. The installed program shares the library with the
# Python module, or a package would hold the engine twice.
add_executable(installed_program ${PROJECT_SOURCE_DIR}/src/cli/program.cpp)
target_link_libraries(installed_program PRIVATE sluice_library sluice_options)
set_target_properties(installed_program PROPERTIES OUTPUT_NAME sluice INSTALL_RPATH $ORIGIN/../${CMAKE_INSTALL_LIBDIR})
install(TARGETS installed_program)

# Built here too, so that the compiler and the linter see it.
add_executable(generate_example EXCLUDE_FROM_ALL ${PROJECT_SOURCE_DIR}/examples/generate.cpp)
target_link_libraries(generate_example PRIVATE sluice_library sluice_options)
