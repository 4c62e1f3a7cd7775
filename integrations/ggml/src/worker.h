// The state behind one ggml back end: its threads, and what it has read of the step in progress.
#pragma once

#include <ggml.h>

#include <list>
#include <map>

#include "step.h"

namespace ggml_heedful {

// The hardware's name and SIMD level.
const char *describe_cpu() noexcept;

// Whether Worker::compute would serve this FLASH_ATTN_EXT node. The first refusal is logged.
bool can_serve(const ggml_tensor &node) noexcept;

class Worker {
  public:
    void set_threads(int count);

    // Says that any mask may have changed.
    void begin_step();

    void compute(const ggml_cgraph &graph);

  private:
    bool continues_step(const ggml_cgraph &graph) const;
    const heedful_runtime *runtime();
    Step &step_for(const Layer &layer);

    int threads = GGML_DEFAULT_N_THREADS;
    // By thread count, since llama.cpp has one for prompts and one for generation.
    std::map<int, Owned<heedful_runtime>> runtimes;
    // The most recently used comes first.
    std::list<Step> steps;
    // The graph that the last split was cut from, and where in it.
    const void *last_parent = nullptr;
    ggml_tensor *const *last_nodes = nullptr;
};

} // namespace ggml_heedful
