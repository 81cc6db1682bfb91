find_package(Boost 1.81 REQUIRED COMPONENTS json)
sluice_suite(chat sluice_chat Boost::json)

# Lets the Python tests compare this layer with transformers, openai-harmony and jsonschema.
add_executable(chat_probe probe/probe.cpp)
target_compile_options(chat_probe PRIVATE -O0)
target_link_libraries(chat_probe PRIVATE sluice_chat Boost::json)
set_target_properties(chat_probe PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
