# Lets the program run with RHEL 9's libstdc++, as the wheel promises.
target_sources(sluice PRIVATE old_libstdcxx.cpp)

include(library.cmake)

install(FILES ${PROJECT_SOURCE_DIR}/README.md DESTINATION share/doc/sluice)
install(DIRECTORY ${PROJECT_SOURCE_DIR}/docs DESTINATION share/doc/sluice)

set(CPACK_GENERATOR DEB)
set(CPACK_PACKAGE_CONTACT "The sluice project")
set(CPACK_PACKAGE_DESCRIPTION_SUMMARY "LLM inference and serving engine that replaces vLLM")
set(CPACK_PACKAGE_DESCRIPTION "Serves open models over the OpenAI and Anthropic APIs, with vLLM's command line.")
set(CPACK_STRIP_FILES ON)
set(CPACK_DEBIAN_FILE_NAME DEB-DEFAULT)
set(CPACK_DEBIAN_PACKAGE_SECTION science)
set(CPACK_DEBIAN_PACKAGE_SHLIBDEPS ON)
set(CPACK_DEBIAN_PACKAGE_DEPENDS ca-certificates)
# These are opened at run time, for the flags and the audio files that need them.
set(CPACK_DEBIAN_PACKAGE_RECOMMENDS "libzmq5, libavformat59")
set(CPACK_DEBIAN_PACKAGE_SUGGESTS "libggml0, openmpi-bin")
include(CPack)
