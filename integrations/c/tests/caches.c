// Every type and format of cache gives back what was appended to it.

#include "harness.h"

enum { DIM = 32, PAGES = 3, GROUPS = 2, PADDING_PAGE = 2 };

struct storage {
    heedful_dtype dtype;
    heedful_kv_format format;
    size_t head_elements, head_bytes;
    // The most that rounding moves a value whose magnitude is at most 1.
    double error;
};

// A cache's page is one token of one head. A single key has all the weight, so `out` is its value.
static void a_value_survives_append_and_copy(const heedful_runtime *runtime, struct storage stored) {
    const bool scaled = stored.format == HEEDFUL_FORMAT_SCALED;
    const size_t groups = scaled ? GROUPS : 0;
    const heedful_spec *spec =
        MAKE(heedful_spec, .q_heads = 1, .kv_heads = 1, .head_dim = DIM, .dtype = HEEDFUL_F32,
             .k_dtype = stored.dtype, .v_dtype = stored.dtype, .k_format = stored.format,
             .v_format = stored.format, .k_scale_groups = groups, .v_scale_groups = groups,
             .page_size = 1);
    float new_values[2][DIM], query[DIM] = {1}, out[DIM], lse;
    for (int i = 0; i < DIM; i++) {
        new_values[0][i] = new_values[1][i] = cosf((float)i);
    }
    // On the heap and of the exact size, so that AddressSanitizer knows their ends.
    unsigned char *k_bytes = calloc(PAGES, stored.head_bytes);
    unsigned char *v_bytes = calloc(PAGES, stored.head_bytes);
    float k_factors[PAGES][GROUPS] = {{0}}, v_factors[PAGES][GROUPS] = {{0}};
    const heedful_tensor *tokens = TENSOR(HEEDFUL_F32, new_values, 2, 1, DIM);
    const heedful_tensor *k = TENSOR(stored.dtype, k_bytes, PAGES, 1, 1, stored.head_elements);
    const heedful_tensor *v = TENSOR(stored.dtype, v_bytes, PAGES, 1, 1, stored.head_elements);
    const heedful_tensor *k_scales = TENSOR(HEEDFUL_F32, k_factors, PAGES, 1, 1, GROUPS);
    const heedful_tensor *v_scales = TENSOR(HEEDFUL_F32, v_factors, PAGES, 1, 1, GROUPS);
    if (!scaled) {
        k_scales = v_scales = NULL;
    }

    heedful_attention *attention = attention_of(runtime, spec);
    heedful_append_plan *plan;
    OK(heedful_append_plan_create(attention, (int64_t[]){-1, -1}, 2, PADDING_PAGE, &plan));
    OK(heedful_append_plan_refill(plan, (int64_t[]){0, PADDING_PAGE}, 2));
    OK(heedful_append_keys(plan, MAKE(heedful_append, .new_tokens = tokens, .cache = k,
                                      .scales = k_scales, .scale = 2)));
    OK(heedful_append_values(
        plan, MAKE(heedful_append, .new_tokens = tokens, .cache = v, .scales = v_scales)));
    heedful_append_plan_destroy(plan);
    heedful_attention_destroy(attention);
    for (size_t i = 0; i < stored.head_bytes; i++) {
        EXPECT(v_bytes[PADDING_PAGE * stored.head_bytes + i] == 0);
    }

    const heedful_tensor *paged[] = {k, v, k_scales, v_scales};
    for (int i = 0; i < (scaled ? 4 : 2); i++) {
        OK(heedful_copy_pages(runtime, paged[i], (size_t[]){0, 1}, 1));
    }
    heedful_batch *batch = batch_of(MAKE(heedful_sequence, .query_len = 1, .seq_len = 1,
                                         .pages = (int32_t[]){1}, .page_count = 1));
    attend(runtime, spec, batch, NULL,
           MAKE(heedful_inputs, .q = TENSOR(HEEDFUL_F32, query, 1, 1, DIM), .k = k, .v = v,
                .k_scales = k_scales, .v_scales = v_scales, .k_scale = 2),
           TENSOR(HEEDFUL_F32, out, 1, 1, DIM), TENSOR(HEEDFUL_F32, &lse, 1, 1));
    EXPECT(fabs(lse * sqrt(DIM) - new_values[0][0]) <= stored.error);
    for (int i = 0; i < DIM; i++) {
        EXPECT(fabs(out[i] - new_values[0][i]) <= stored.error);
    }
    free(k_bytes);
    free(v_bytes);
}

// vLLM keeps each head's scale after its elements.
static void scales_may_interleave_with_their_cache(const heedful_runtime *runtime) {
    struct {
        int8_t key[4];
        float scale;
    } slots[2] = {{{0}, 0}, {{0}, 0}};
    heedful_attention *attention = attention_of(
        runtime, MAKE(heedful_spec, .q_heads = 1, .kv_heads = 1, .head_dim = 4, .dtype = HEEDFUL_F32,
                      .k_dtype = HEEDFUL_I8, .k_format = HEEDFUL_FORMAT_SCALED, .page_size = 2));
    heedful_append_plan *plan;
    OK(heedful_append_plan_create(attention, (int64_t[]){1, 0}, 2, HEEDFUL_NO_PAGE, &plan));
    float keys[2][4] = {{254, 2, 0, 0}, {-127, 3, 0, 0}};
    heedful_tensor *scales = MAKE(heedful_tensor, .data = slots, .dtype = HEEDFUL_F32, .rank = 4,
                                  .shape = {1, 2, 1, 1}, .strides = {4, 2, 1, 1});
    const heedful_append *append =
        MAKE(heedful_append, .new_tokens = TENSOR(HEEDFUL_F32, keys, 2, 1, 4), .scales = scales,
             .cache = MAKE(heedful_tensor, .data = slots, .dtype = HEEDFUL_I8, .rank = 4,
                           .shape = {1, 2, 1, 4}, .strides = {16, 8, 4, 1}));
    EXPECT(heedful_append_keys(plan, append) == HEEDFUL_INVALID && slots[0].key[0] == 0);
    scales->offset = sizeof slots[0].key;
    OK(heedful_append_keys(plan, append));
    EXPECT(slots[0].key[1] == 3 && fabsf(slots[0].scale - 1) < 1e-6f);
    EXPECT(slots[1].key[1] == 1 && fabsf(slots[1].scale - 2) < 1e-6f);
    heedful_append_plan_destroy(plan);
    heedful_attention_destroy(attention);
}

int main(void) {
    const struct storage kinds[] = {
        {HEEDFUL_F32, HEEDFUL_FORMAT_ELEMENTS, DIM, 4 * DIM, 1e-6},
        {HEEDFUL_F16, HEEDFUL_FORMAT_ELEMENTS, DIM, 2 * DIM, 1.0 / 2048},
        {HEEDFUL_BF16, HEEDFUL_FORMAT_ELEMENTS, DIM, 2 * DIM, 1.0 / 256},
        {HEEDFUL_F8E4M3, HEEDFUL_FORMAT_ELEMENTS, DIM, DIM, 1.0 / 32},
        {HEEDFUL_F8E5M2, HEEDFUL_FORMAT_ELEMENTS, DIM, DIM, 1.0 / 16},
        {HEEDFUL_I8, HEEDFUL_FORMAT_SCALED, DIM, DIM, 1.0 / 127},
        {HEEDFUL_U8, HEEDFUL_FORMAT_Q8_0, 34, 34, 1.0 / 127},
        {HEEDFUL_U8, HEEDFUL_FORMAT_Q4_0, 18, 18, 1.0 / 8},
        {HEEDFUL_U8, HEEDFUL_FORMAT_Q4_1, 20, 20, 1.0 / 14},
        {HEEDFUL_U8, HEEDFUL_FORMAT_Q5_0, 22, 22, 1.0 / 16},
        {HEEDFUL_U8, HEEDFUL_FORMAT_Q5_1, 24, 24, 1.0 / 30},
        {HEEDFUL_U8, HEEDFUL_FORMAT_IQ4_NL, 18, 18, 1.0 / 7},
    };
    heedful_runtime *runtime;
    OK(heedful_runtime_create(MAKE(heedful_runtime_options, .threads = 1), &runtime));
    for (size_t i = 0; i < sizeof kinds / sizeof *kinds; i++) {
        a_value_survives_append_and_copy(runtime, kinds[i]);
    }
    scales_may_interleave_with_their_cache(runtime);
    heedful_runtime_destroy(runtime);
    return 0;
}
