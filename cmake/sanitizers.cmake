set(SLUICE_SANITIZER "" CACHE STRING "address (which has UBSan and libFuzzer's counters too), thread, or empty")

if(SLUICE_SANITIZER STREQUAL "address")
  add_compile_options(-fsanitize=address,undefined,fuzzer-no-link -fno-sanitize-recover=all -D_GLIBCXX_ASSERTIONS
                      -fsanitize-coverage-ignorelist=${PROJECT_SOURCE_DIR}/tests/fuzz/uncounted.txt)
  add_link_options(-fsanitize=address,undefined)
elseif(SLUICE_SANITIZER STREQUAL "thread")
  add_compile_options(-fsanitize=thread)
  add_link_options(-fsanitize=thread)
elseif(SLUICE_SANITIZER)
  message(FATAL_ERROR "SLUICE_SANITIZER must be address, thread or empty, not ${SLUICE_SANITIZER}")
endif()
