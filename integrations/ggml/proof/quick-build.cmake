# Makes llama.cpp quick to compile, and no slower where it is timed: ggml keeps its usual flags, and
# so, nearly, do the files that run in every step. Give it as CMAKE_PROJECT_llama.cpp_INCLUDE.
function(build_quickly)
    foreach(target llama llama-common mtmd server-context llama-server-impl llama-cli-impl
            llama-bench-impl llama-perplexity-impl cpp-httplib)
        target_compile_options(${target} PRIVATE -O0 -w)
    endforeach()
    # It draws billions of random numbers.
    target_compile_options(test-backend-ops PRIVATE -O1 -w)

    set(headers algorithm array atomic chrono cmath condition_variable filesystem fstream functional
        future iostream map memory mutex optional random regex set sstream string thread
        unordered_map unordered_set variant vector)
    list(TRANSFORM headers REPLACE ".+" "$<$<COMPILE_LANGUAGE:CXX>:<\\0$<ANGLE-R>>")
    foreach(target llama llama-common mtmd server-context)
        target_precompile_headers(${target} PRIVATE ${headers})
    endforeach()
    set_target_properties(llama mtmd PROPERTIES UNITY_BUILD_BATCH_SIZE 48)

    foreach(part batch context graph kv-cache)
        set_source_files_properties("${CMAKE_SOURCE_DIR}/src/llama-${part}.cpp"
            TARGET_DIRECTORY llama PROPERTIES COMPILE_OPTIONS -O2 SKIP_PRECOMPILE_HEADERS ON)
    endforeach()
endfunction()

cmake_language(DEFER CALL build_quickly)
