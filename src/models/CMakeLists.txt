find_package(Boost 1.81 REQUIRED COMPONENTS json)
sluice_layer(models USES sluice_graph PRIVATE sluice_checkpoint Boost::json)

# all_families() calls every `Family NAME_family()` that a file in families/ defines.
file(GLOB family_sources CONFIGURE_DEPENDS families/*.cpp)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${family_sources})
foreach(source ${family_sources})
  file(STRINGS ${source} definitions REGEX "^Family [a-z0-9_]+_family\\(\\) {")
  string(REGEX MATCHALL "[a-z0-9_]+_family\\(\\)" calls "${definitions}")
  list(APPEND family_calls ${calls})
endforeach()
list(JOIN family_calls ", " family_calls)
configure_file(families/all_families.cpp.in all_families.cpp @ONLY)
target_sources(sluice_models PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/all_families.cpp)
