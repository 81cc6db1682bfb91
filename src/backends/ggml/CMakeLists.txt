# Only ggml's headers are used here. The library is opened at run time, so the program also runs without it.
set(hints $ENV{SLUICE_GGML_PREFIX} $ENV{CONDA_PREFIX} $ENV{HOME}/.cache/sluice-dev/ggml)
# The search is made afresh, since `make GPU=...` changes the first hint.
unset(ggml_DIR CACHE)
unset(GGML_LIBRARY CACHE)
find_package(ggml QUIET HINTS ${hints})

add_library(sluice_ggml STATIC backend.cpp micro_batches.cpp)
target_link_libraries(sluice_ggml PUBLIC sluice_executor)
if(NOT ggml_FOUND OR GGML_VERSION VERSION_LESS 0.12)
  message(STATUS "No ggml of 0.12 or later was found, so this build runs on the CPU only")
  target_sources(sluice_ggml PRIVATE absent.cpp)
  return()
endif()

file(GLOB sources CONFIGURE_DEPENDS *.cpp ops/*.cpp)
list(FILTER sources EXCLUDE REGEX "/(absent|backend|micro_batches).cpp$")
target_sources(sluice_ggml PRIVATE ${sources})
target_link_libraries(sluice_ggml PRIVATE Threads::Threads ${CMAKE_DL_LIBS})
set_target_properties(sluice_ggml PROPERTIES SLUICE_HAS_GGML ON)

# The folder that holds ggml's headers may hold another OpenSSL's or curl's too, so it stays private.
target_include_directories(sluice_ggml SYSTEM PRIVATE ${GGML_INCLUDE_DIR})

# The program looks for ggml in a folder of this name beside itself.
get_target_property(library ggml::ggml IMPORTED_LOCATION)
cmake_path(GET library PARENT_PATH folder)
file(CREATE_LINK ${folder} ${PROJECT_BINARY_DIR}/ggml SYMBOLIC)
