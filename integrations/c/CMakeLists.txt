# Builds the C API with cargo, as heedful::shared and heedful::static, and installs it.
cmake_minimum_required(VERSION 3.21)
project(heedful VERSION 0.3.0 LANGUAGES C)

include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

set(HEEDFUL_FEATURES cuda,wgpu CACHE STRING "The devices besides the CPU, between commas")
set(HEEDFUL_PROFILE release CACHE STRING "The cargo profile")
set(HEEDFUL_TARGET_DIR "${PROJECT_BINARY_DIR}/cargo" CACHE PATH "Where cargo builds")
find_program(CARGO cargo HINTS "$ENV{HOME}/.cargo/bin" REQUIRED)

string(REGEX REPLACE "^dev$" debug profile_dir "${HEEDFUL_PROFILE}")
set(heedful_library_dir "${HEEDFUL_TARGET_DIR}/${profile_dir}")
set(heedful_include_dir "${PROJECT_SOURCE_DIR}/include")
include(cmake/heedful-targets.cmake)

add_custom_target(heedful-cargo ALL
    COMMAND "${CARGO}" build --locked --profile "${HEEDFUL_PROFILE}"
        "--features=${HEEDFUL_FEATURES}" --target-dir "${HEEDFUL_TARGET_DIR}"
    WORKING_DIRECTORY "${PROJECT_SOURCE_DIR}"
    BYPRODUCTS "${heedful_shared_library}" "${heedful_static_library}"
    USES_TERMINAL VERBATIM)
add_dependencies(heedful::shared heedful-cargo)
add_dependencies(heedful::static heedful-cargo)

if(NOT PROJECT_IS_TOP_LEVEL)
    return()
endif()

# Both descriptions find the library from their own place, so an installation can be moved.
set(package_dir "${CMAKE_INSTALL_LIBDIR}/cmake/heedful")
configure_package_config_file(cmake/heedful-config.cmake.in heedful-config.cmake
    INSTALL_DESTINATION "${package_dir}" PATH_VARS CMAKE_INSTALL_LIBDIR CMAKE_INSTALL_INCLUDEDIR)
write_basic_package_version_file(heedful-config-version.cmake COMPATIBILITY AnyNewerVersion)
file(RELATIVE_PATH pkgconfig_to_include
    "${CMAKE_INSTALL_FULL_LIBDIR}/pkgconfig" "${CMAKE_INSTALL_FULL_INCLUDEDIR}")
configure_file(cmake/heedful.pc.in heedful.pc @ONLY)

install(FILES include/heedful.h TYPE INCLUDE)
install(FILES "${heedful_shared_library}" "${heedful_static_library}" TYPE LIB)
install(FILES "${PROJECT_BINARY_DIR}/heedful.pc" DESTINATION "${CMAKE_INSTALL_LIBDIR}/pkgconfig")
install(FILES cmake/heedful-targets.cmake "${PROJECT_BINARY_DIR}/heedful-config.cmake"
    "${PROJECT_BINARY_DIR}/heedful-config-version.cmake" DESTINATION "${package_dir}")
