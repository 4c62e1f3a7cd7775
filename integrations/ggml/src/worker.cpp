#include "worker.h"

#include <ggml-impl.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <mutex>
#include <string>

namespace ggml_heedful {
namespace {

// Models have one mask, or two if some layers have a window. Those with one a layer reuse these.
constexpr size_t most_masks = 4;

// ggml's threads spin between the splits of a graph, so this is only the time to fork and join.
constexpr uint64_t wake_nanoseconds = 3000;

// OpenMP gives the calling thread the same team that ggml's CPU back end has just used. All of it
// is asked for even if fewer would do, since libgomp ends the threads that are left out.
void run_on_ggmls_team(void *threads, size_t, void (*work)(void *), void *job) {
#pragma omp parallel num_threads(*static_cast<const int *>(threads))
    work(job);
}

const char *setting(const char *variable) {
    const char *value = std::getenv(variable);
    return value && *value ? value : nullptr;
}

// `threads` must outlive the runtime.
Owned<heedful_runtime> open_cpu(const int &threads) {
    auto pool = defaults<heedful_thread_pool>();
    pool.threads = threads;
    pool.run = run_on_ggmls_team;
    pool.context = const_cast<int *>(&threads);
    pool.wake_nanoseconds = wake_nanoseconds;
    auto options = defaults<heedful_runtime_options>();
    options.thread_pool = &pool;
    options.simd = setting("HEEDFUL_SIMD");
    options.products = setting("HEEDFUL_PRODUCTS");
    try {
        return create<heedful_runtime>(heedful_runtime_create, &options);
    } catch (const std::runtime_error &error) {
        const std::string reason = error.what();
        throw std::runtime_error(reason + "; see HEEDFUL_SIMD and HEEDFUL_PRODUCTS");
    }
}

// Answers questions that come before there is a back end. It is never freed, since a host may ask
// from its own destructors.
const heedful_runtime *idle_runtime() {
    static const int one_thread = 1;
    static const heedful_runtime *runtime = open_cpu(one_thread).release();
    return runtime;
}

// These go to stderr because llama.cpp's tools hide ggml's log unless they are verbose.
void announce_serving() {
    static std::once_flag once;
    std::call_once(once, [] {
        std::fprintf(stderr, "Heedful %s is computing flash attention on %s\n", heedful_version(),
                     describe_cpu());
    });
}

void announce_declining(const char *reason) {
    static std::once_flag once;
    std::call_once(once, [reason] {
        std::fprintf(stderr, "Heedful leaves a layer's flash attention to ggml: %s\n", reason);
    });
}

} // namespace

const char *describe_cpu() noexcept {
    try {
        const char *description = nullptr;
        check(heedful_runtime_describe(idle_runtime(), &description));
        return description;
    } catch (const std::exception &) {
        // can_serve gives the reason.
        return "unavailable";
    }
}

bool can_serve(const ggml_tensor &node) noexcept {
    try {
        const Layer layer(node);
        layer.check_understood();
        const heedful_spec spec = layer.spec();
        create<heedful_attention>(heedful_attention_create, idle_runtime(), &spec);
        return true;
    } catch (const std::exception &reason) {
        announce_declining(reason.what());
        return false;
    }
}

void Worker::set_threads(int count) { threads = std::clamp(count, 1, GGML_MAX_N_THREADS); }

void Worker::begin_step() {
    for (Step &step : steps) {
        step.expire();
    }
}

// ggml's scheduler sends each layer as a split of its own, and never says where a step ends. But
// splits are views of one array of nodes, and come in order: within a step, each lies further on.
// A graph that is built anew in the same memory is announced by graph_optimize.
bool Worker::continues_step(const ggml_cgraph &graph) const {
    const bool is_split = graph.size == 0 && graph.uid != 0;
    return is_split && graph.visited_hash_set.keys == last_parent && graph.nodes > last_nodes;
}

void Worker::compute(const ggml_cgraph &graph) {
    if (!continues_step(graph)) {
        begin_step();
    }
    last_parent = graph.visited_hash_set.keys;
    last_nodes = graph.nodes;
    for (int index = 0; index < graph.n_nodes; index++) {
        const ggml_tensor &node = *graph.nodes[index];
        if (ggml_op_is_empty(node.op) || ggml_is_empty(&node) ||
            !(node.flags & GGML_TENSOR_FLAG_COMPUTE)) {
            continue;
        }
        if (node.op != GGML_OP_FLASH_ATTN_EXT) {
            throw std::runtime_error(std::string(node.name) + " is a node that was declined");
        }
        const Layer layer(node);
        layer.check_understood();
        step_for(layer).run(runtime(), layer);
        announce_serving();
    }
}

const heedful_runtime *Worker::runtime() {
    auto &[count, runtime] = *runtimes.try_emplace(threads).first;
    if (!runtime) {
        runtime = open_cpu(count);
    }
    return runtime.get();
}

Step &Worker::step_for(const Layer &layer) {
    auto step = std::find_if(steps.begin(), steps.end(),
                             [&](const Step &kept) { return kept.matches(layer); });
    if (step == steps.end()) {
        step = steps.size() < most_masks ? steps.emplace(step) : std::prev(step);
    }
    steps.splice(steps.begin(), steps, step);
    return *step;
}

} // namespace ggml_heedful
