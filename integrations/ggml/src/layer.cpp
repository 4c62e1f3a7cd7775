#include "layer.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <optional>
#include <string>

#include "handles.h"

namespace ggml_heedful {
namespace {

// After scale, max_bias and softcap come a precision and a bound on the visible keys. Both are
// hints: Heedful always sums in f32, and finds the visible keys itself.
constexpr int known_params = 5;
constexpr int known_sources = 6;

// A bias for each head is held in f32, where ggml needs only its one mask.
constexpr double most_bias_bytes = 1 << 30;

struct Storage {
    heedful_dtype dtype;
    heedful_kv_format format;
    size_t element_bytes;
};

std::optional<Storage> storage(ggml_type type) {
    switch (type) {
    case GGML_TYPE_F32: return Storage{HEEDFUL_F32, HEEDFUL_FORMAT_ELEMENTS, 4};
    case GGML_TYPE_F16: return Storage{HEEDFUL_F16, HEEDFUL_FORMAT_ELEMENTS, 2};
    case GGML_TYPE_BF16: return Storage{HEEDFUL_BF16, HEEDFUL_FORMAT_ELEMENTS, 2};
    case GGML_TYPE_F8_E4M3: return Storage{HEEDFUL_F8E4M3, HEEDFUL_FORMAT_ELEMENTS, 1};
    case GGML_TYPE_Q8_0: return Storage{HEEDFUL_U8, HEEDFUL_FORMAT_Q8_0, 1};
    case GGML_TYPE_Q4_0: return Storage{HEEDFUL_U8, HEEDFUL_FORMAT_Q4_0, 1};
    default: return std::nullopt;
    }
}

void require(bool holds, const char *otherwise) {
    if (!holds) {
        throw std::runtime_error(otherwise);
    }
}

// Heads must be contiguous, and every other stride and the offset aligned for the type. Without
// `only`, any type of cache will do.
void check_readable(const char *name, const ggml_tensor *tensor,
                    std::optional<ggml_type> only = {}) {
    const std::optional<Storage> stored = storage(tensor->type);
    if (only ? tensor->type != *only : !stored) {
        const char *served = only ? ggml_type_name(*only) : "f32, f16, bf16, f8_e4m3, q8_0 or q4_0";
        throw std::runtime_error(std::string(name) + " is " + ggml_type_name(tensor->type) +
                                 ", but must be " + served);
    }
    const size_t steps = tensor->nb[1] | tensor->nb[2] | tensor->nb[3] | tensor->view_offs;
    if (tensor->nb[0] != ggml_type_size(tensor->type) ||
        steps % std::max<size_t>(stored->element_bytes, 2) != 0) {
        throw std::runtime_error(std::string(name) + " has rows that are strided or misaligned");
    }
}

// The tensor with ggml's axes `outer` first, in that order, and then its heads' elements.
heedful_tensor view(const ggml_tensor *tensor, const int (&outer)[3]) {
    const Storage stored = *storage(tensor->type);
    auto view = defaults<heedful_tensor>();
    view.data = tensor->data;
    view.dtype = stored.dtype;
    view.rank = 4;
    for (int axis = 0; axis < 3; axis++) {
        view.shape[axis] = tensor->ne[outer[axis]];
        view.strides[axis] = tensor->nb[outer[axis]] / stored.element_bytes;
    }
    view.shape[3] = ggml_row_size(tensor->type, tensor->ne[0]) / stored.element_bytes;
    view.strides[3] = 1;
    return view;
}

float param(const ggml_tensor &node, int index) {
    float value;
    std::memcpy(&value, &node.op_params[index], sizeof value);
    return value;
}

// A later ggml may add an operand or a number, and must then compute the node itself.
bool has_unknown_parts(const ggml_tensor &node) {
    const auto is_set = [](auto part) { return bool(part); };
    return std::any_of(node.src + known_sources, std::end(node.src), is_set) ||
           std::any_of(node.op_params + known_params, std::end(node.op_params), is_set);
}

void check_mask(const Layer &layer) {
    const ggml_tensor *mask = layer.mask;
    check_readable("the mask", mask, GGML_TYPE_F16);
    require(!ggml_is_empty(mask) && size_t(mask->ne[0]) >= layer.keys() &&
                size_t(mask->ne[1]) >= layer.tokens(),
            "the mask is smaller than the scores");
    const double bias_bytes =
        double(layer.streams()) * layer.tokens() * layer.heads() * layer.keys() * sizeof(float);
    require(!layer.has_bias_for_each_head() || bias_bytes <= most_bias_bytes,
            "a bias for each head would take over 1 GiB");
}

} // namespace

Layer::Layer(const ggml_tensor &node)
    : node(&node), q(node.src[0]), k(node.src[1]), v(node.src[2]), mask(node.src[3]),
      sinks(node.src[4]), rows(node.src[5]), scale(param(node, 0)), max_bias(param(node, 1)),
      softcap(param(node, 2)) {}

void Layer::check_understood() const {
    require(!has_unknown_parts(*node), "the node has an operand or a parameter of a later ggml");
    check_readable("Q", q, GGML_TYPE_F32);
    check_readable("K", k);
    check_readable("V", v);
    check_readable("the result", node, GGML_TYPE_F32);
    require(std::equal(k->ne + 1, std::end(k->ne), v->ne + 1), "K and V differ in cells or heads");
    require(k->ne[3] == (rows ? 1 : q->ne[3]), "K and Q differ in streams");
    require(std::isfinite(scale), "the scale is not finite");
    require(softcap == 0 || (std::isnormal(softcap) && softcap > 0), "the softcap is not positive");
    if (mask) {
        check_mask(*this);
    }
    if (sinks) {
        check_readable("the tensor of sinks", sinks, GGML_TYPE_F32);
    }
    require(!rows || (mask && rows->type == GGML_TYPE_I32 && ggml_is_contiguous(rows)),
            "lists of cells must be contiguous i32, and have a mask");
}

heedful_spec Layer::spec() const {
    const Storage keys = *storage(k->type), values = *storage(v->type);
    auto spec = defaults<heedful_spec>();
    spec.q_heads = heads();
    spec.kv_heads = k->ne[2];
    spec.head_dim = k->ne[0];
    spec.v_head_dim = v->ne[0];
    spec.dtype = HEEDFUL_F32;
    spec.k_dtype = keys.dtype;
    spec.v_dtype = values.dtype;
    spec.k_format = keys.format;
    spec.v_format = values.format;
    spec.softcap = softcap != 0;
    spec.sinks = sinks;
    return spec;
}

void Layer::run(heedful_plan *plan, bool paged, const heedful_tensor *bias) const {
    static constexpr int by_stream[3] = {3, 1, 2}, by_cell[3] = {1, 3, 2};
    const heedful_tensor queries = view(q, by_stream), out = view(node, {3, 2, 1});
    const heedful_tensor keys = view(k, paged ? by_cell : by_stream);
    const heedful_tensor values = view(v, paged ? by_cell : by_stream);

    auto inputs = defaults<heedful_inputs>();
    inputs.q = &queries;
    inputs.k = &keys;
    inputs.v = &values;
    inputs.bias = bias;
    inputs.scale = scale;
    inputs.has_scale = true;
    inputs.softcap = softcap;
    auto logits = defaults<heedful_tensor>();
    if (sinks) {
        logits.data = sinks->data;
        logits.dtype = HEEDFUL_F32;
        logits.rank = 1;
        logits.shape[0] = heads();
        inputs.sinks = &logits;
    }
    check(heedful_plan_run(plan, &inputs, &out, nullptr));
}

} // namespace ggml_heedful
