#include "layer.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <optional>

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

// Whether heads are contiguous, and every other stride and the offset are aligned for the type.
bool is_readable(const ggml_tensor *tensor) {
    const std::optional<Storage> stored = storage(tensor->type);
    if (!stored || tensor->nb[0] != ggml_type_size(tensor->type)) {
        return false;
    }
    const size_t steps = tensor->nb[1] | tensor->nb[2] | tensor->nb[3] | tensor->view_offs;
    return steps % std::max<size_t>(stored->element_bytes, 2) == 0;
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

bool is_understood_mask(const Layer &layer) {
    const ggml_tensor *mask = layer.mask;
    const double bias_bytes =
        double(layer.streams()) * layer.tokens() * layer.heads() * layer.keys() * sizeof(float);
    return mask->type == GGML_TYPE_F16 && is_readable(mask) && !ggml_is_empty(mask) &&
           size_t(mask->ne[0]) >= layer.keys() && size_t(mask->ne[1]) >= layer.tokens() &&
           (!layer.has_bias_for_each_head() || bias_bytes <= most_bias_bytes);
}

} // namespace

Layer::Layer(const ggml_tensor &node)
    : node(&node), q(node.src[0]), k(node.src[1]), v(node.src[2]), mask(node.src[3]),
      sinks(node.src[4]), rows(node.src[5]), scale(param(node, 0)), max_bias(param(node, 1)),
      softcap(param(node, 2)) {}

bool Layer::is_understood() const {
    const bool tensors = q->type == GGML_TYPE_F32 && node->type == GGML_TYPE_F32 &&
                         is_readable(q) && is_readable(k) && is_readable(v) && is_readable(node);
    const bool shapes = std::equal(k->ne + 1, std::end(k->ne), v->ne + 1) &&
                        k->ne[3] == (rows ? 1 : q->ne[3]);
    const bool numbers =
        std::isfinite(scale) && (softcap == 0 || (std::isnormal(softcap) && softcap > 0));
    return tensors && shapes && numbers && !has_unknown_parts(*node) &&
           (!mask || is_understood_mask(*this)) &&
           (!sinks || (sinks->type == GGML_TYPE_F32 && is_readable(sinks))) &&
           (!rows || (mask && rows->type == GGML_TYPE_I32 && ggml_is_contiguous(rows)));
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
