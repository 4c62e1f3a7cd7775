#include "step.h"

#include <algorithm>
#include <cmath>

namespace ggml_heedful {
namespace {

// A mask that is cut finer than this hides few whole tiles, and is as well served by a bias.
constexpr size_t most_ranges = 32;

size_t power_of_two_at_most(size_t count) { return size_t(1) << std::ilogb(double(count)); }

// ALiBi's slopes, with a second series for the heads past a power of two.
float slope(float max_bias, size_t head, size_t heads) {
    if (!(max_bias > 0)) {
        return 1;
    }
    const size_t first_series = power_of_two_at_most(heads);
    const float steps = head < first_series ? head + 1 : head - first_series + 0.5f;
    return std::exp2(-max_bias * steps / first_series);
}

heedful_sequence sequence_of(const Layer &layer, size_t stream) {
    auto sequence = defaults<heedful_sequence>();
    sequence.query_len = layer.tokens();
    sequence.query_row = stream;
    sequence.has_query_place = true;
    return sequence;
}

// A stream's cells, without the padding after them.
std::vector<int32_t> listed_cells(const Layer &layer, size_t stream) {
    const int32_t *first = static_cast<const int32_t *>(layer.rows->data) + stream * layer.keys();
    std::vector<int32_t> cells(first, first + layer.keys());
    while (!cells.empty() && cells.back() < 0) {
        cells.pop_back();
    }
    // The mask hides any other padding, so it may stand for any cell.
    std::replace_if(cells.begin(), cells.end(), [](int32_t cell) { return cell < 0; }, 0);
    return cells;
}

bool has_gaps(const std::vector<int32_t> &cells) {
    const auto is_gap = [](int32_t cell, int32_t next) { return next - cell != 1; };
    return std::adjacent_find(cells.begin(), cells.end(), is_gap) != cells.end();
}

auto fields(const heedful_spec &s) {
    return std::tie(s.q_heads, s.kv_heads, s.head_dim, s.v_head_dim, s.k_dtype, s.v_dtype,
                    s.k_format, s.v_format, s.page_size, s.key_ranges, s.softcap, s.sinks, s.bias);
}

} // namespace

Step::Source Step::source_of(const Layer &layer) {
    const size_t heads = layer.has_bias_for_each_head() ? layer.heads() : 1;
    return {layer.mask,   layer.rows, layer.streams(), layer.tokens(),
            layer.keys(), heads,      layer.max_bias};
}

void Step::run(const heedful_runtime *runtime, const Layer &layer) {
    if (!is_current || !matches(layer)) {
        read(layer);
    }
    heedful_spec spec = layer.spec();
    spec.page_size = is_paged ? 1 : 0;
    spec.key_ranges = key_ranges;
    spec.bias = has_bias;
    layer.run(plan_for(runtime, spec), is_paged, has_bias ? &bias : nullptr);
}

void Step::read(const Layer &layer) {
    is_current = false;
    // The plans that the last step used are kept, to be refilled.
    const auto is_unused = [](const Planned &planned) { return !planned.is_current; };
    plans.erase(std::remove_if(plans.begin(), plans.end(), is_unused), plans.end());
    for (Planned &planned : plans) {
        planned.is_current = false;
    }

    check(heedful_batch_clear(batch.get()));
    if (layer.rows) {
        push_listed_cells(layer);
    } else {
        push_streams(layer);
    }
    find_ranges(layer);
    has_bias = layer.mask && key_ranges == 0;
    if (has_bias) {
        widen_bias(layer);
    }
    source = source_of(layer);
    is_current = true;
}

void Step::push_streams(const Layer &layer) {
    is_paged = false;
    for (size_t stream = 0; stream < layer.streams(); stream++) {
        heedful_sequence sequence = sequence_of(layer, stream);
        sequence.seq_len = layer.keys();
        sequence.key_row = stream;
        sequence.has_key_place = true;
        check(heedful_batch_push(batch.get(), &sequence));
    }
}

// A list of cells is a block table with one key to a page, unless each list is just one run.
void Step::push_listed_cells(const Layer &layer) {
    std::vector<std::vector<int32_t>> lists;
    for (size_t stream = 0; stream < layer.streams(); stream++) {
        lists.push_back(listed_cells(layer, stream));
    }
    is_paged = std::any_of(lists.begin(), lists.end(), has_gaps);
    for (size_t stream = 0; stream < layer.streams(); stream++) {
        const std::vector<int32_t> &cells = lists[stream];
        heedful_sequence sequence = sequence_of(layer, stream);
        sequence.seq_len = cells.size();
        if (is_paged) {
            sequence.pages = cells.data();
            sequence.page_count = cells.size();
        } else if (!cells.empty()) {
            sequence.key_start = cells.front();
            sequence.has_key_place = true;
        }
        check(heedful_batch_push(batch.get(), &sequence));
    }
}

void Step::find_ranges(const Layer &layer) {
    key_ranges = 0;
    const ggml_tensor *mask = layer.mask;
    if (!mask || layer.has_bias_for_each_head() ||
        (mask->ne[3] != 1 && size_t(mask->ne[3]) != layer.streams())) {
        return;
    }
    auto view = defaults<heedful_tensor>();
    view.data = mask->data;
    view.dtype = HEEDFUL_F16;
    view.rank = 3;
    view.shape[0] = layer.streams();
    view.shape[1] = layer.tokens();
    view.shape[2] = layer.keys();
    view.strides[0] = mask->ne[3] == 1 ? 0 : mask->nb[3] / sizeof(ggml_fp16_t);
    view.strides[1] = mask->nb[1] / sizeof(ggml_fp16_t);
    view.strides[2] = 1;
    check(heedful_batch_set_key_ranges_from_mask(batch.get(), &view, most_ranges, &key_ranges));
    // The count is part of the spec, so it is rounded up to make few specs.
    if (key_ranges > 0) {
        key_ranges = power_of_two_at_most(2 * key_ranges - 1);
    }
}

void Step::widen_bias(const Layer &layer) {
    const ggml_tensor *mask = layer.mask;
    const size_t streams = mask->ne[3] == 1 ? 1 : layer.streams(), tokens = layer.tokens();
    const size_t heads = layer.has_bias_for_each_head() ? layer.heads() : 1, keys = layer.keys();
    bias_values.resize(streams * tokens * heads * keys);
    for (size_t index = 0; index < streams * tokens * heads; index++) {
        const size_t stream = index / heads / tokens, token = index / heads % tokens;
        const size_t head = index % heads;
        const char *halves = static_cast<const char *>(mask->data) + token * mask->nb[1] +
                             head % mask->ne[2] * mask->nb[2] + stream % mask->ne[3] * mask->nb[3];
        float *row = bias_values.data() + index * keys;
        ggml_fp16_to_fp32_row(reinterpret_cast<const ggml_fp16_t *>(halves), row, keys);
        const float factor = slope(layer.max_bias, head, heads);
        std::transform(row, row + keys, row, [factor](float value) { return factor * value; });
    }
    bias.data = bias_values.data();
    bias.dtype = HEEDFUL_F32;
    bias.rank = 4;
    bias.shape[0] = streams;
    bias.shape[1] = tokens;
    bias.shape[2] = heads;
    bias.shape[3] = keys;
}

heedful_plan *Step::plan_for(const heedful_runtime *runtime, const heedful_spec &spec) {
    const auto kept = std::find_if(plans.begin(), plans.end(), [&](const Planned &planned) {
        return planned.runtime == runtime && fields(planned.spec) == fields(spec);
    });
    if (kept != plans.end()) {
        if (kept->is_current || heedful_plan_refill(kept->plan.get(), batch.get()) == HEEDFUL_OK) {
            kept->is_current = true;
            return kept->plan.get();
        }
        // The batch has outgrown the plan. Any other fault is met again below.
        plans.erase(kept);
    }
    const auto attention = create<heedful_attention>(heedful_attention_create, runtime, &spec);
    auto plan =
        create<heedful_plan>(heedful_plan_create, attention.get(), batch.get(), nullptr, nullptr);
    plans.push_back({runtime, spec, std::move(plan), true});
    return plans.back().plan.get();
}

} // namespace ggml_heedful
