// What one mask says in one step, with the plans of the layers that share it.
//
// The mask is ggml's only word on causality, windows and which cells belong to which sequence. If
// it just shows and hides a few runs of keys, it becomes key ranges, and layers never touch it.
// Any other mask becomes a bias in f32.
#pragma once

#include <tuple>
#include <vector>

#include "handles.h"
#include "layer.h"

namespace ggml_heedful {

class Step {
  public:
    // Whether `layer` has the mask that was last read, and reads it in the same way.
    bool matches(const Layer &layer) const { return source == source_of(layer); }

    // The tensors keep their addresses from step to step, but not their contents.
    void expire() { is_current = false; }

    // Computes `layer`, reading its mask first unless that has been done in this step.
    void run(const heedful_runtime *runtime, const Layer &layer);

  private:
    using Source =
        std::tuple<const ggml_tensor *, const ggml_tensor *, size_t, size_t, size_t, size_t, float>;

    struct Planned {
        const heedful_runtime *runtime;
        heedful_spec spec;
        Owned<heedful_plan> plan;
        bool is_current;
    };

    static Source source_of(const Layer &layer);
    void read(const Layer &layer);
    void push_streams(const Layer &layer);
    void push_listed_cells(const Layer &layer);
    void find_ranges(const Layer &layer);
    void widen_bias(const Layer &layer);
    heedful_plan *plan_for(const heedful_runtime *runtime, const heedful_spec &spec);

    Source source;
    bool is_current = false;
    Owned<heedful_batch> batch = create<heedful_batch>(heedful_batch_create);
    bool is_paged = false;
    size_t key_ranges = 0;
    bool has_bias = false;
    std::vector<float> bias_values;
    heedful_tensor bias = defaults<heedful_tensor>();
    std::vector<Planned> plans;
};

} // namespace ggml_heedful
