# Builds libggml-heedful.so, a plug-in that computes llama.cpp's flash attention on the CPU.
cmake_minimum_required(VERSION 3.21)
project(ggml-heedful LANGUAGES C CXX)

if(NOT CMAKE_BUILD_TYPE)
    set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()

# ggml's structs change between versions, so the plug-in is built against the user's own.
set(LLAMA_CPP_DIR "" CACHE PATH "The source of the llama.cpp that will load the plug-in")
set(ggml_dir "${LLAMA_CPP_DIR}/ggml")
if(NOT EXISTS "${ggml_dir}/src/ggml-backend-impl.h")
    message(FATAL_ERROR "LLAMA_CPP_DIR is \"${LLAMA_CPP_DIR}\", but must be llama.cpp's source "
        "folder, which has ggml/src/ggml-backend-impl.h")
endif()
file(STRINGS "${ggml_dir}/src/ggml-backend-impl.h" api_version
    REGEX "#define +GGML_BACKEND_API_VERSION")
string(REGEX MATCH "[0-9]+" api_version "${api_version}")
if(NOT api_version EQUAL 3)
    message(FATAL_ERROR "Version ${api_version} of ggml's back-end API is in ${LLAMA_CPP_DIR}, but "
        "this plug-in is written for version 3")
endif()
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS
    "${ggml_dir}/src/ggml-backend-impl.h")

find_package(OpenMP REQUIRED COMPONENTS CXX)
set(HEEDFUL_FEATURES "" CACHE STRING "The plug-in uses only the CPU")
add_subdirectory(../c heedful)

add_library(ggml-heedful MODULE
    src/backend.cpp src/layer.cpp src/preload.cpp src/worker.cpp src/step.cpp)
target_compile_features(ggml-heedful PRIVATE cxx_std_17)
target_compile_options(ggml-heedful PRIVATE -Wall -Wextra -Wpedantic)
target_include_directories(ggml-heedful SYSTEM PRIVATE "${ggml_dir}/include" "${ggml_dir}/src")
target_link_libraries(ggml-heedful PRIVATE heedful::static OpenMP::OpenMP_CXX)
# ggml's functions come from the host. They are bound lazily, because LD_PRELOAD also reaches
# programs that have none, such as a shell.
target_link_options(ggml-heedful PRIVATE
    "LINKER:-z,lazy,--gc-sections,--version-script=${PROJECT_SOURCE_DIR}/src/exports.map")

install(TARGETS ggml-heedful)
