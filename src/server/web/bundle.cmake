# Makes each page one file, with its scripts, styles and libraries inside, so that it works offline and under any
# path. The results are string literals in the current binary folder. This runs at configure time, so that the
# linter has them too.
find_program(NPM npm REQUIRED)
set(web ${CMAKE_CURRENT_BINARY_DIR}/web)
file(GLOB web_sources CONFIGURE_DEPENDS ${CMAKE_CURRENT_LIST_DIR}/*.*)
list(FILTER web_sources EXCLUDE REGEX "\\.cmake$")
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${web_sources})
foreach(source IN LISTS web_sources)
  cmake_path(GET source FILENAME name)
  configure_file(${source} ${web}/${name} COPYONLY)
endforeach()
if(${web}/package-lock.json IS_NEWER_THAN ${web}/node_modules/.package-lock.json)
  execute_process(COMMAND ${NPM} ci --omit=dev WORKING_DIRECTORY ${web} OUTPUT_QUIET COMMAND_ERROR_IS_FATAL ANY)
endif()
execute_process(COMMAND node_modules/.bin/esbuild index.js docs.js --bundle --minify --outdir=out --log-level=warning
  WORKING_DIRECTORY ${web} COMMAND_ERROR_IS_FATAL ANY)

foreach(page index docs)
  file(READ ${web}/${page}.html html)
  file(READ ${web}/out/${page}.js script)
  file(READ ${web}/out/${page}.css style)
  string(CONFIGURE "${html}" html @ONLY)
  file(CONFIGURE OUTPUT ${page}.inc CONTENT "R\"embedded(@html@)embedded\"\n" @ONLY)
endforeach()
