// The plug-in as ggml sees it: a registry entry with one device, which makes back ends.
//
// Like ggml's BLAS device it is an accelerator whose buffers are the CPU's, so the scheduler hands
// it the nodes that it supports and copies nothing. No exception leaves this file.

#include <ggml-backend-impl.h>
#include <ggml-impl.h>

#include <cstring>

#include "worker.h"

extern "C" ggml_backend_reg_t ggml_backend_heedful_reg();

namespace ggml_heedful {
namespace {

constexpr const char *name = "Heedful";

// As it makes a context, llama.cpp schedules a trial graph, and under `-fa auto` turns flash
// attention off if a device other than the layer's own takes it. So the trial is left to ggml.
//
// It comes after llama.cpp has looked up set_n_threads, and before it calls that or synchronises,
// as it does to reserve memory. A host that is taken for it wrongly has one graph computed by ggml.
thread_local bool is_on_trial = false;

template <class Result, class Body> Result or_else(Result failure, Body body) noexcept {
    try {
        return body();
    } catch (const std::exception &error) {
        GGML_LOG_ERROR("%s: %s\n", name, error.what());
        return failure;
    }
}

struct Backend : ggml_backend {
    Worker worker;
};

Worker &worker_of(ggml_backend_t backend) { return static_cast<Backend *>(backend)->worker; }

void set_n_threads(ggml_backend_t backend, int count) {
    is_on_trial = false;
    worker_of(backend).set_threads(count);
}

ggml_status graph_compute(ggml_backend_t backend, ggml_cgraph *graph) {
    return or_else(GGML_STATUS_FAILED, [&] {
        worker_of(backend).compute(*graph);
        return GGML_STATUS_SUCCESS;
    });
}

// Fields are set by name, since ggml adds optional ones without changing its version.
ggml_backend_t new_backend(ggml_backend_dev_t device) {
    static ggml_guid guid = {0x6d, 0x1f, 0x0b, 0xc4, 0x52, 0x97, 0x4e, 0x3a,
                             0xb8, 0x25, 0xe1, 0x70, 0x9c, 0x43, 0xda, 0x86};
    ggml_backend_t backend = new Backend{};
    backend->guid = &guid;
    backend->device = device;
    backend->iface.get_name = [](ggml_backend_t) { return name; };
    backend->iface.free = [](ggml_backend_t self) {
        is_on_trial = false;
        delete static_cast<Backend *>(self);
    };
    backend->iface.synchronize = [](ggml_backend_t) { is_on_trial = false; };
    backend->iface.graph_compute = graph_compute;
    backend->iface.graph_optimize = [](ggml_backend_t self, auto...) {
        worker_of(self).begin_step();
    };
    return backend;
}

bool supports_op(ggml_backend_dev_t, const ggml_tensor *node) {
    if (node->op != GGML_OP_FLASH_ATTN_EXT) {
        return ggml_op_is_empty(node->op);
    }
    return !is_on_trial && can_serve(*node);
}

const char *get_description(ggml_backend_dev_t) { return describe_cpu(); }

void get_props(ggml_backend_dev_t device, ggml_backend_dev_props *props) {
    *props = {};
    props->name = name;
    props->description = get_description(device);
    props->type = GGML_BACKEND_DEVICE_TYPE_ACCEL;
}

ggml_backend_device new_device() {
    ggml_backend_device device{};
    device.reg = ggml_backend_heedful_reg();
    device.iface.get_name = [](ggml_backend_dev_t) { return name; };
    device.iface.get_description = get_description;
    device.iface.get_memory = [](ggml_backend_dev_t, size_t *free, size_t *total) {
        *free = *total = 0;
    };
    device.iface.get_type = [](ggml_backend_dev_t) { return GGML_BACKEND_DEVICE_TYPE_ACCEL; };
    device.iface.get_props = get_props;
    device.iface.init_backend = [](ggml_backend_dev_t self, const char *) {
        return or_else(ggml_backend_t{}, [&] { return new_backend(self); });
    };
    device.iface.get_buffer_type = [](ggml_backend_dev_t) {
        return ggml_backend_cpu_buffer_type();
    };
    device.iface.supports_op = supports_op;
    device.iface.supports_buft = [](ggml_backend_dev_t, ggml_backend_buffer_type_t type) {
        return ggml_backend_buft_is_host(type);
    };
    return device;
}

void *get_proc_address(ggml_backend_reg_t, const char *function) {
    if (std::strcmp(function, "ggml_backend_set_n_threads") != 0) {
        return nullptr;
    }
    is_on_trial = true;
    return reinterpret_cast<void *>(set_n_threads);
}

ggml_backend_reg new_registry_entry() {
    ggml_backend_reg entry{};
    entry.api_version = GGML_BACKEND_API_VERSION;
    entry.iface.get_name = [](ggml_backend_reg_t) { return name; };
    entry.iface.get_device_count = [](ggml_backend_reg_t) { return size_t(1); };
    entry.iface.get_device = [](ggml_backend_reg_t, size_t) {
        static ggml_backend_device device = new_device();
        return &device;
    };
    entry.iface.get_proc_address = get_proc_address;
    return entry;
}

} // namespace
} // namespace ggml_heedful

extern "C" ggml_backend_reg_t ggml_backend_heedful_reg() {
    static ggml_backend_reg entry = ggml_heedful::new_registry_entry();
    return &entry;
}

// What ggml_backend_load looks for.
extern "C" ggml_backend_reg_t ggml_backend_init() { return ggml_backend_heedful_reg(); }
