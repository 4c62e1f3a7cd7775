# Builds libggml-heedful.so with cargo. It needs no ggml.
cmake_minimum_required(VERSION 3.21)
project(ggml-heedful LANGUAGES NONE)

set(HEEDFUL_PROFILE release CACHE STRING "The cargo profile")
set(HEEDFUL_TARGET_DIR "${PROJECT_BINARY_DIR}/cargo" CACHE PATH "Where cargo builds")
find_program(CARGO cargo HINTS "$ENV{HOME}/.cargo/bin" REQUIRED)

string(REGEX REPLACE "^dev$" debug profile_dir "${HEEDFUL_PROFILE}")
set(library "${PROJECT_BINARY_DIR}/libggml-heedful.so")
add_custom_target(ggml-heedful ALL
    COMMAND "${CARGO}" build --locked --profile "${HEEDFUL_PROFILE}"
        --target-dir "${HEEDFUL_TARGET_DIR}"
    COMMAND "${CMAKE_COMMAND}" -E copy_if_different
        "${HEEDFUL_TARGET_DIR}/${profile_dir}/libggml_heedful.so" "${library}"
    WORKING_DIRECTORY "${PROJECT_SOURCE_DIR}"
    BYPRODUCTS "${library}"
    USES_TERMINAL VERBATIM)

install(FILES "${library}" TYPE LIB)
