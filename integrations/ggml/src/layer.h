// One FLASH_ATTN_EXT node, in Heedful's terms.
//
// ggml lists axes innermost first: Q is [dim, tokens, heads, streams], and K and V are
// [dim, cells, kv_heads, streams]. Heedful takes any strides, so nothing is copied.
#pragma once

#include <ggml.h>
#include <heedful.h>

namespace ggml_heedful {

struct Layer {
    explicit Layer(const ggml_tensor &node);

    // Throws the reason unless a spec can say all that the node asks for. The library has limits
    // of its own.
    void check_understood() const;

    // The heads, types and options, without those that depend on what the mask holds.
    heedful_spec spec() const;

    // Runs a plan of that spec. `paged` makes each cell a page, and `bias` may be null.
    void run(heedful_plan *plan, bool paged, const heedful_tensor *bias) const;

    size_t tokens() const { return q->ne[1]; }
    size_t heads() const { return q->ne[2]; }
    size_t streams() const { return q->ne[3]; }
    size_t keys() const { return rows ? rows->ne[0] : k->ne[1]; }

    // Whether heads differ in what the mask adds to their scores.
    bool has_bias_for_each_head() const { return mask && (max_bias > 0 || mask->ne[2] > 1); }

    const ggml_tensor *node, *q, *k, *v;
    // [keys, tokens, heads, streams] in f16, added to the scores. The last two axes repeat.
    const ggml_tensor *mask;
    const ggml_tensor *sinks;
    // [keys, streams]: the cell of each key, in a cache that the streams share. Negative is none.
    const ggml_tensor *rows;
    float scale, max_bias, softcap;
};

} // namespace ggml_heedful
