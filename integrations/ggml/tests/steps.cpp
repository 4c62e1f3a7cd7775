// What test-backend-ops leaves out: its masks are all noise, and it runs each node once, alone.
// Here masks are as llama.cpp makes them, and go through ggml's scheduler step after step.
//
//   steps PLUGIN

#include <ggml-cpp.h>
#include <ggml-cpu.h>

#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <functional>
#include <random>
#include <vector>

#define EXPECT(condition)                                                                          \
    do {                                                                                           \
        if (!(condition)) {                                                                        \
            std::fprintf(stderr, "%s:%d: %s is false\n", __FILE__, __LINE__, #condition);          \
            std::exit(EXIT_FAILURE);                                                               \
        }                                                                                          \
    } while (0)

namespace {

constexpr int dim = 64, heads = 4, kv_heads = 2, keys = 256, layers = 3;

// What the mask adds to the score of `key`, for the query at `position`.
using Pattern = std::function<float(int position, int key)>;

float shown_if(bool shown) { return shown ? 0 : -INFINITY; }
const Pattern causal = [](int p, int key) { return shown_if(key <= p); };
const Pattern window = [](int p, int key) { return shown_if(key <= p && key > p - 20); };
const Pattern two_in_blocks = [](int p, int key) { return shown_if(key / 50 % 2 == p % 2); };
const Pattern two_interleaved = [](int p, int key) { return shown_if(key % 2 == p % 2); };
const Pattern some_blind = [](int p, int key) { return shown_if(p % 3 > 0 && key <= p); };
const Pattern sloped = [](int p, int key) { return key <= p ? (key - p) / 16.0f : -INFINITY; };

struct Shape {
    ggml_type type;
    int tokens, streams;
    // With a list of cells for each stream, how far apart they lie. 0 for no lists.
    int cell_step;
};

void fill(ggml_tensor *tensor) {
    static std::minstd_rand random;
    std::vector<float> values(ggml_nelements(tensor));
    for (float &value : values) {
        value = std::uniform_real_distribution<float>(-1, 1)(random);
    }
    ggml_quantize_chunk(tensor->type, values.data(), tensor->data, 0, ggml_nrows(tensor),
                        tensor->ne[0], nullptr);
}

struct Inputs {
    explicit Inputs(Shape shape) : shape(shape) {
        const bool listed = shape.cell_step > 0;
        const int cells = listed ? keys * shape.streams * shape.cell_step : keys;
        ggml_context *c = context.get();
        q = ggml_new_tensor_4d(c, GGML_TYPE_F32, dim, heads, shape.tokens, shape.streams);
        k = ggml_new_tensor_4d(c, shape.type, dim, kv_heads, cells, listed ? 1 : shape.streams);
        v = ggml_dup_tensor(c, k);
        mask = ggml_new_tensor_4d(c, GGML_TYPE_F16, keys, shape.tokens, 1, shape.streams);
        rows = listed ? ggml_new_tensor_2d(c, GGML_TYPE_I32, keys, shape.streams) : nullptr;
        buffer.reset(ggml_backend_alloc_ctx_tensors_from_buft(c, ggml_backend_cpu_buffer_type()));
        fill(q), fill(k), fill(v);
    }

    // Stream `s` has `length - s` keys.
    void set_mask(const Pattern &pattern, int length) {
        auto *entry = static_cast<ggml_fp16_t *>(mask->data);
        for (int stream = 0; stream < shape.streams; stream++, length--) {
            for (int position = length - shape.tokens; position < length; position++) {
                for (int key = 0; key < keys; key++) {
                    *entry++ = ggml_fp32_to_fp16(key < length ? pattern(position, key) : -INFINITY);
                }
            }
            for (int key = 0; rows && key < keys; key++) {
                const int index = stream * keys + key;
                static_cast<int *>(rows->data)[index] = key < length ? index * shape.cell_step : -1;
            }
        }
    }

    Shape shape;
    ggml_context_ptr context{ggml_init({8 * ggml_tensor_overhead(), nullptr, true})};
    ggml_backend_buffer_ptr buffer;
    ggml_tensor *q, *k, *v, *mask, *rows;
};

// Layers of attention with a node of the CPU's before each, so that each is a split of its own.
struct Model {
    Model(Inputs &inputs, bool with_plugin) : inputs(inputs) {
        ggml_backend_t both[] = {plugin.get(), cpu.get()};
        scheduler.reset(ggml_backend_sched_new(both + !with_plugin, nullptr, 1 + with_plugin,
                                               GGML_DEFAULT_GRAPH_SIZE, false, false));
        ggml_backend_cpu_set_n_threads(cpu.get(), 1);
        build(0);
    }

    // Makes the graph anew in the same memory, as llama.cpp does.
    void build(int leading_nodes, ggml_custom1_op_t between_layers = nullptr) {
        ggml_backend_sched_reset(scheduler.get());
        ggml_context *c = context.get();
        ggml_reset(c);
        graph = ggml_new_graph(c);
        out = inputs.q;
        for (int node = 0; node < leading_nodes; node++) {
            out = ggml_scale(c, out, 1);
        }
        for (int layer = 0; layer < layers; layer++) {
            if (layer > 0 && between_layers) {
                out = ggml_map_custom1_inplace(c, out, between_layers, 1, &inputs);
            }
            const auto by_head = [c](ggml_tensor *x) { return ggml_permute(c, x, 0, 2, 1, 3); };
            ggml_tensor *q = by_head(ggml_add(c, out, inputs.q));
            ggml_tensor *k = by_head(inputs.k), *v = by_head(inputs.v);
            out = inputs.rows
                      ? ggml_flash_attn_ext_rows(c, q, k, v, inputs.mask, inputs.rows, 0.2f, 0, 0)
                      : ggml_flash_attn_ext(c, q, k, v, inputs.mask, 0.2f, 0, 0);
        }
        ggml_build_forward_expand(graph, out);
        EXPECT(ggml_backend_sched_alloc_graph(scheduler.get(), graph));
    }

    bool is_served() const {
        return ggml_backend_sched_get_tensor_backend(scheduler.get(), out) == plugin.get();
    }

    ggml_status compute() { return ggml_backend_sched_graph_compute(scheduler.get(), graph); }

    std::vector<float> step() {
        EXPECT(compute() == GGML_STATUS_SUCCESS);
        return {ggml_get_data_f32(out), ggml_get_data_f32(out) + ggml_nelements(out)};
    }

    Inputs &inputs;
    ggml_backend_ptr plugin{ggml_backend_init_by_name("Heedful", nullptr)};
    ggml_backend_ptr cpu{ggml_backend_cpu_init()};
    ggml_context_ptr context{ggml_init({1 << 20, nullptr, true})};
    ggml_backend_sched_ptr scheduler;
    ggml_cgraph *graph;
    ggml_tensor *out;
};

// The measure and the bound of test-backend-ops. ggml rounds Q to K's type, and we do not.
bool agree(const std::vector<float> &ours, const std::vector<float> &ggmls) {
    double error = 0, size = 0;
    for (size_t i = 0; i < ggmls.size(); i++) {
        error += std::pow(ours[i] - ggmls[i], 2);
        size += std::pow(ggmls[i], 2);
    }
    return error <= 5e-4 * size;
}

void a_mask_that_changes_in_place_is_read_in_every_step(Shape shape) {
    Inputs inputs(shape);
    Model ours(inputs, true), ggmls(inputs, false);
    EXPECT(ours.is_served());
    int length = 100;
    for (auto &pattern : {causal, window, two_in_blocks, two_interleaved, some_blind, sloped}) {
        for (int growth : {1, 25}) {
            inputs.set_mask(pattern, length += growth);
            EXPECT(agree(ours.step(), ggmls.step()));
        }
    }
}

void a_new_graph_in_the_same_memory_starts_a_step() {
    Inputs inputs({GGML_TYPE_F16, 1, 1, 0});
    Model ours(inputs, true), ggmls(inputs, false);
    inputs.set_mask(causal, 100);
    ours.step();
    // Its first layer lies beyond the old graph's last, as the next layer of a step would.
    ours.build(50);
    inputs.set_mask(window, 101);
    EXPECT(agree(ours.step(), ggmls.step()));
}

void only_the_first_layer_reads_the_mask(const Pattern &pattern) {
    Inputs inputs({GGML_TYPE_F16, 4, 1, 0});
    Model ours(inputs, true);
    inputs.set_mask(pattern, 100);
    const std::vector<float> undisturbed = ours.step();
    ours.build(0, [](ggml_tensor *, const ggml_tensor *, int, int, void *inputs) {
        static_cast<Inputs *>(inputs)->set_mask(window, 200);
    });
    EXPECT(ours.step() == undisturbed);
}

void cells_that_ranges_hide_are_not_used() {
    Inputs inputs({GGML_TYPE_F16, 4, 1, 0});
    Model ours(inputs, true);
    inputs.set_mask(window, 100);
    const std::vector<float> clean = ours.step();
    for (int cell : {0, 76, 100, keys - 1}) {
        static_cast<ggml_fp16_t *>(inputs.v->data)[cell * kv_heads * dim] = ggml_fp32_to_fp16(NAN);
    }
    EXPECT(ours.step() == clean);
}

void a_cell_outside_the_cache_fails_only_its_step() {
    Inputs inputs({GGML_TYPE_F16, 1, 1, 1});
    Model ours(inputs, true), ggmls(inputs, false);
    inputs.set_mask(causal, 100);
    static_cast<int *>(inputs.rows->data)[7] = keys;
    EXPECT(ours.compute() == GGML_STATUS_FAILED);
    inputs.set_mask(causal, 100);
    EXPECT(agree(ours.step(), ggmls.step()));
}

void another_format_is_left_to_ggml() {
    Inputs inputs({GGML_TYPE_Q5_0, 1, 1, 0});
    EXPECT(!Model(inputs, true).is_served());
}

// The calls that llama.cpp makes around its trial of flash attention, in their order.
void the_trial_graph_is_left_to_ggml(ggml_backend_reg_t entry) {
    Inputs inputs({GGML_TYPE_F16, 1, 1, 0});
    EXPECT(ggml_backend_reg_get_proc_address(entry, "ggml_backend_set_n_threads"));
    Model ours(inputs, true);
    EXPECT(!ours.is_served());
    ggml_backend_sched_synchronize(ours.scheduler.get());
    ours.build(0);
    EXPECT(ours.is_served());
}

} // namespace

int main(int argc, char **argv) {
    EXPECT(argc == 2);
    const ggml_backend_reg_t entry = ggml_backend_load(argv[1]);
    EXPECT(entry);
    for (ggml_type type : {GGML_TYPE_F32, GGML_TYPE_F16, GGML_TYPE_BF16, GGML_TYPE_F8_E4M3,
                           GGML_TYPE_Q8_0, GGML_TYPE_Q4_0}) {
        for (int cell_step : {0, 1, 2}) {
            a_mask_that_changes_in_place_is_read_in_every_step({type, 1, 3, cell_step});
            a_mask_that_changes_in_place_is_read_in_every_step({type, 21, 2, cell_step});
        }
    }
    a_new_graph_in_the_same_memory_starts_a_step();
    only_the_first_layer_reads_the_mask(causal);
    only_the_first_layer_reads_the_mask(sloped);
    cells_that_ranges_hide_are_not_used();
    a_cell_outside_the_cache_fails_only_its_step();
    another_format_is_left_to_ggml();
    the_trial_graph_is_left_to_ggml(entry);
    std::puts("The steps agree with ggml's.");
}
