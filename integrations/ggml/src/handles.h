// Heedful's handles and statuses, as C++ owners and exceptions.
#pragma once

#include <heedful.h>

#include <memory>
#include <stdexcept>

namespace ggml_heedful {

struct Destroy {
    void operator()(heedful_runtime *handle) const { heedful_runtime_destroy(handle); }
    void operator()(heedful_attention *handle) const { heedful_attention_destroy(handle); }
    void operator()(heedful_batch *handle) const { heedful_batch_destroy(handle); }
    void operator()(heedful_plan *handle) const { heedful_plan_destroy(handle); }
};

template <class Handle> using Owned = std::unique_ptr<Handle, Destroy>;

inline void check(heedful_status status) {
    if (status != HEEDFUL_OK) {
        throw std::runtime_error(heedful_last_error());
    }
}

// Calls a heedful_*_create function, whose last argument gets the handle.
template <class Handle, class Function, class... Arguments>
Owned<Handle> create(Function function, Arguments... arguments) {
    Handle *handle = nullptr;
    check(function(arguments..., &handle));
    return Owned<Handle>(handle);
}

// One of Heedful's structs, with every field at its default.
template <class Struct> Struct defaults() {
    Struct value{};
    value.struct_size = sizeof value;
    return value;
}

} // namespace ggml_heedful
