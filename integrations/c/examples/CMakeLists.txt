# cmake -S . -B build -DCMAKE_PREFIX_PATH=where/heedful/is/installed
cmake_minimum_required(VERSION 3.21)
project(heedful-example LANGUAGES C)

find_package(heedful 0.3 REQUIRED)
add_executable(generate generate.c)
target_link_libraries(generate PRIVATE heedful::static)
