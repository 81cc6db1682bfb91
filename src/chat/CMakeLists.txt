find_package(Boost 1.81 REQUIRED COMPONENTS json)
find_package(yaml-cpp REQUIRED)
sluice_layer(chat USES sluice_text PRIVATE Boost::json yaml-cpp)

# The built-in dialects and chat templates, as string literals.
foreach(file dialects/dialects.yaml prompt/deepseek_v32.jinja prompt/deepseek_v4.jinja prompt/mistral.jinja
             prompt/qwen4.jinja)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${file})
  file(READ ${file} text)
  cmake_path(GET file STEM stem)
  file(CONFIGURE OUTPUT ${stem}.inc CONTENT "R\"embedded(@text@)embedded\"\n" @ONLY)
endforeach()
target_include_directories(sluice_chat PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
