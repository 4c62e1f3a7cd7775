#include "worker.h"

#include <ggml-impl.h>

#include <algorithm>
#include <cstdio>
#include <mutex>

namespace ggml_heedful {
namespace {

// Models have one mask, or two if some layers have a window. Those with one a layer reuse these.
constexpr size_t most_masks = 4;

// ggml's threads spin between the splits of a graph, so this is only the time to fork and join.
constexpr uint64_t wake_nanoseconds = 3000;

// OpenMP gives the calling thread the same team that ggml's CPU back end has just used. All of it is
// asked for even if fewer would do, since libgomp ends the threads that are left out.
void run_on_ggmls_team(void *threads, size_t, void (*work)(void *), void *job) {
#pragma omp parallel num_threads(*static_cast<const int *>(threads))
    work(job);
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
    return create<heedful_runtime>(heedful_runtime_create, &options);
}

// Answers questions that come before there is a back end. It is never freed, since a host may ask
// from its own destructors.
const heedful_runtime *idle_runtime() {
    static const int one_thread = 1;
    static const heedful_runtime *runtime = open_cpu(one_thread).release();
    return runtime;
}

// This goes to stderr because llama.cpp's tools hide ggml's log unless they are verbose.
void announce() {
    static std::once_flag once;
    std::call_once(once, [] {
        std::fprintf(stderr, "Heedful %s is computing flash attention on %s\n", heedful_version(),
                     describe_cpu());
    });
}

} // namespace

const char *describe_cpu() {
    const char *description = nullptr;
    check(heedful_runtime_describe(idle_runtime(), &description));
    return description;
}

bool can_serve(const ggml_tensor &node) {
    const Layer layer(node);
    if (!layer.is_understood()) {
        return false;
    }
    const heedful_spec spec = layer.spec();
    heedful_attention *attention = nullptr;
    const heedful_status status = heedful_attention_create(idle_runtime(), &spec, &attention);
    heedful_attention_destroy(attention);
    return status == HEEDFUL_OK;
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
        if (node.op != GGML_OP_FLASH_ATTN_EXT || !Layer(node).is_understood()) {
            throw std::runtime_error(std::string(node.name) + " is a node that was declined");
        }
        const Layer layer(node);
        step_for(layer).run(runtime(), layer);
        announce();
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
