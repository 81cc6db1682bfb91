# Lets the program run with RHEL 9's libstdc++, as the wheel promises.
target_sources(sluice PRIVATE old_libstdcxx.cpp)

include(library.cmake)

set(notices ${PROJECT_BINARY_DIR}/THIRD-PARTY-NOTICES)
add_custom_command(OUTPUT ${notices}
  COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/notices ${PROJECT_BINARY_DIR} > ${notices}
  DEPENDS notices ${PROJECT_SOURCE_DIR}/bridge/Cargo.lock ${PROJECT_SOURCE_DIR}/src/server/web/package-lock.json)
add_custom_target(third_party_notices DEPENDS ${notices})
add_dependencies(third_party_notices sluice_bridge_archive)
add_dependencies(installed_program third_party_notices)

install(FILES ${PROJECT_SOURCE_DIR}/README.md ${PROJECT_SOURCE_DIR}/LICENSE ${notices} DESTINATION share/doc/sluice)
install(DIRECTORY ${PROJECT_SOURCE_DIR}/docs DESTINATION share/doc/sluice)

# The program writes these from its tables of flags.
function(install_output_of arguments name destination)
  set(file ${CMAKE_CURRENT_BINARY_DIR}/${name}.out)  # bash's file has the name of the program beside it
  install(CODE "execute_process(COMMAND \"$<TARGET_FILE:sluice>\" ${arguments} OUTPUT_FILE \"${file}\"
                                COMMAND_ERROR_IS_FATAL ANY)")
  install(FILES ${file} DESTINATION ${destination} RENAME ${name})
endfunction()
install_output_of(man sluice.1 share/man/man1)
install_output_of("completion bash" sluice share/bash-completion/completions)
install_output_of("completion zsh" _sluice share/zsh/vendor-completions)
install_output_of("completion fish" sluice.fish share/fish/vendor_completions.d)

install(FILES service/sluice.service DESTINATION lib/systemd/system)
install(FILES service/sluice.yaml DESTINATION share/sluice)

set(CPACK_GENERATOR DEB)
set(CPACK_PACKAGE_CONTACT "The sluice project")
set(CPACK_PACKAGE_DESCRIPTION_SUMMARY "LLM inference and serving engine that replaces vLLM")
set(CPACK_PACKAGE_DESCRIPTION "Serves open models over the OpenAI and Anthropic APIs, with vLLM's command line.")
set(CPACK_STRIP_FILES ON)
set(CPACK_DEBIAN_FILE_NAME DEB-DEFAULT)
set(CPACK_DEBIAN_PACKAGE_SECTION science)
set(CPACK_DEBIAN_PACKAGE_SHLIBDEPS ON)
set(CPACK_DEBIAN_PACKAGE_DEPENDS "ca-certificates, passwd")
set(CPACK_DEBIAN_PACKAGE_CONTROL_EXTRA postinst prerm postrm)
list(TRANSFORM CPACK_DEBIAN_PACKAGE_CONTROL_EXTRA PREPEND ${CMAKE_CURRENT_SOURCE_DIR}/service/)
set(CPACK_DEBIAN_PACKAGE_CONTROL_STRICT_PERMISSION ON)
# These are opened at run time, for the flags and the audio files that need them.
set(CPACK_DEBIAN_PACKAGE_RECOMMENDS "libzmq5, libavformat59")
set(CPACK_DEBIAN_PACKAGE_SUGGESTS "libggml0, openmpi-bin, libucx0")
include(CPack)
