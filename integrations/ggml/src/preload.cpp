// Loading by LD_PRELOAD. A default source build of llama.cpp never reads GGML_BACKEND_PATH, so
// there the plug-in has to register itself.

#include <dlfcn.h>
#include <ggml-backend.h>

namespace {

template <class Function> Function *find(void *program, const char *name) {
    return reinterpret_cast<Function *>(dlsym(program, name));
}

__attribute__((constructor)) void register_if_preloaded() {
    // The program's own scope holds what was preloaded, but not what ggml opens as a plug-in.
    void *program = dlopen(nullptr, RTLD_LAZY);
    const void *ours = dlsym(program, "ggml_backend_heedful_reg");
    const auto load_all = find<decltype(ggml_backend_load_all)>(program, "ggml_backend_load_all");
    const auto load = find<decltype(ggml_backend_load)>(program, "ggml_backend_load");
    Dl_info library;
    if (ours && load_all && load && dladdr(ours, &library)) {
        // llama.cpp loads the usual back ends only if it finds none, and it would now find us.
        load_all();
        load(library.dli_fname);
    }
    dlclose(program);
}

} // namespace
