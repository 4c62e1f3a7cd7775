# heedful::shared and heedful::static, from heedful_library_dir and heedful_include_dir.
if(TARGET heedful::shared)
    return()
endif()
find_package(Threads REQUIRED)

set(heedful_shared_library "${heedful_library_dir}/libheedful${CMAKE_SHARED_LIBRARY_SUFFIX}")
add_library(heedful::shared SHARED IMPORTED GLOBAL)
set_target_properties(heedful::shared PROPERTIES
    IMPORTED_LOCATION "${heedful_shared_library}"
    IMPORTED_NO_SONAME TRUE
    INTERFACE_INCLUDE_DIRECTORIES "${heedful_include_dir}")

set(heedful_static_library "${heedful_library_dir}/libheedful${CMAKE_STATIC_LIBRARY_SUFFIX}")
add_library(heedful::static STATIC IMPORTED GLOBAL)
set_target_properties(heedful::static PROPERTIES
    IMPORTED_LOCATION "${heedful_static_library}"
    INTERFACE_INCLUDE_DIRECTORIES "${heedful_include_dir}"
    INTERFACE_LINK_LIBRARIES "Threads::Threads;${CMAKE_DL_LIBS};m")
