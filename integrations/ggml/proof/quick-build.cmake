# Makes llama.cpp's tools quick to compile. What is timed, libllama and ggml, keeps the flags of a
# usual release build. Give it as CMAKE_PROJECT_llama.cpp_INCLUDE.
function(build_quickly)
    foreach(target llama-common mtmd server-context llama-server-impl llama-cli-impl
            llama-bench-impl llama-perplexity-impl cpp-httplib)
        target_compile_options(${target} PRIVATE -O0 -w)
    endforeach()

    set(headers algorithm array atomic chrono cmath condition_variable filesystem fstream functional
        future iostream map memory mutex optional random regex set sstream string thread
        unordered_map unordered_set variant vector)
    list(TRANSFORM headers REPLACE ".+" "$<$<COMPILE_LANGUAGE:CXX>:<\\0$<ANGLE-R>>")
    foreach(target llama llama-common mtmd server-context)
        target_precompile_headers(${target} PRIVATE ${headers})
    endforeach()
    set_target_properties(mtmd PROPERTIES UNITY_BUILD_BATCH_SIZE 48)
endfunction()

cmake_language(DEFER CALL build_quickly)
