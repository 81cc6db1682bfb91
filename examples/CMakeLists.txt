# A project of its own, which builds against the installed package:
#   cmake -S examples -B /tmp/examples -DCMAKE_PREFIX_PATH=PREFIX && cmake --build /tmp/examples
cmake_minimum_required(VERSION 3.25)
project(sluice_examples LANGUAGES CXX)

find_package(sluice REQUIRED)
add_executable(generate generate.cpp)
target_link_libraries(generate PRIVATE sluice::sluice)
