// Bad arguments give a status and a message that names them, and write nothing.

#include "harness.h"

#define SPEC(...) MAKE(heedful_spec, .q_heads = 1, .kv_heads = 1, .head_dim = 2, __VA_ARGS__)
#define OPTIONS(...) MAKE(heedful_runtime_options, __VA_ARGS__)

static heedful_runtime *runtime;
static heedful_attention *attention;
static heedful_batch *batch;
static heedful_plan *plan;

static void every_call_refuses_null_handles(void) {
    heedful_attention *no_attention = attention;
    heedful_plan *no_plan;
    heedful_append_plan *append;
    heedful_merge_plan *merge;
    heedful_buffer *buffer;
    const char *text;
    size_t count;
    REFUSED(heedful_runtime_create(NULL, NULL), "runtime is NULL");
    REFUSED(heedful_runtime_describe(NULL, &text), "runtime is NULL");
    REFUSED(heedful_runtime_describe(runtime, NULL), "description is NULL");
    REFUSED(heedful_runtime_sync(NULL), "runtime is NULL");
    REFUSED(heedful_runtime_set_cuda_stream(NULL, NULL), "runtime is NULL");
    REFUSED(heedful_buffer_create(NULL, 1, &buffer), "runtime is NULL");
    REFUSED(heedful_buffer_write(NULL, 0, "", 1), "buffer is NULL");
    REFUSED(heedful_buffer_read(NULL, 0, &count, 1), "buffer is NULL");
    REFUSED(heedful_attention_create(NULL, SPEC(.dtype = HEEDFUL_F32), &no_attention), "runtime");
    EXPECT(no_attention == NULL);
    REFUSED(heedful_attention_create(runtime, NULL, &no_attention), "spec is NULL");
    REFUSED(heedful_batch_create(NULL), "batch is NULL");
    REFUSED(heedful_batch_push(batch, NULL), "sequence is NULL");
    REFUSED(heedful_batch_push(batch, MAKE(heedful_sequence, .page_count = 2)), "pages is NULL");
    REFUSED(heedful_batch_clear(NULL), "batch is NULL");
    REFUSED(heedful_batch_set_key_ranges(batch, NULL, 1, 1), "bounds is NULL");
    REFUSED(heedful_batch_set_key_ranges_from_mask(batch, NULL, 1, &count), "mask is NULL");
    REFUSED(heedful_batch_set_spans(batch, NULL, 1), "spans is NULL");
    REFUSED(heedful_batch_set_causal_for(batch, NULL, 1), "causal is NULL");
    REFUSED(heedful_batch_set_first_keys_and_window(NULL, 1, 1), "batch is NULL");
    REFUSED(heedful_batch_set_parents(batch, NULL, 1), "parents is NULL");
    REFUSED(heedful_plan_create(NULL, batch, NULL, NULL, &no_plan), "attention is NULL");
    REFUSED(heedful_plan_create(attention, NULL, NULL, NULL, &no_plan), "batch is NULL");
    REFUSED(heedful_plan_refill(NULL, batch), "plan is NULL");
    REFUSED(heedful_plan_run(NULL, NULL, NULL, NULL), "plan is NULL");
    REFUSED(heedful_plan_run(plan, NULL, NULL, NULL), "inputs is NULL");
    REFUSED(heedful_plan_run(plan, MAKE(heedful_inputs, .q = NULL), NULL, NULL), "q is NULL");
    REFUSED(heedful_append_plan_create(attention, NULL, 1, -1, &append), "slot_mapping is NULL");
    REFUSED(heedful_append_plan_refill(NULL, NULL, 0), "plan is NULL");
    REFUSED(heedful_append_keys(NULL, NULL), "plan is NULL");
    REFUSED(heedful_append_values(NULL, NULL), "plan is NULL");
    REFUSED(heedful_copy_pages(runtime, NULL, NULL, 0), "cache is NULL");
    REFUSED(heedful_merge_plan_create(NULL, 1, &merge), "attention is NULL");
    REFUSED(heedful_merge_states(NULL, NULL, NULL, NULL, NULL), "plan is NULL");
    heedful_plan_destroy(NULL);
}

static void a_struct_from_a_later_release_works_unless_it_asks_for_more(void) {
    struct {
        heedful_spec known;
        size_t added;
    } later = {*SPEC(.dtype = HEEDFUL_F32), 0};
    later.known.struct_size = sizeof later;
    heedful_attention *made = attention_of(runtime, &later.known);
    heedful_attention_destroy(made);
    later.added = 1;
    FAILS(heedful_attention_create(runtime, &later.known, &made), HEEDFUL_UNSUPPORTED, "a field");
    later.known.struct_size = 0;
    REFUSED(heedful_attention_create(runtime, &later.known, &made), "spec->struct_size is 0");
}

static void an_option_is_never_dropped(void) {
    heedful_runtime *no_runtime;
    const heedful_thread_pool *pool = MAKE(heedful_thread_pool, .threads = 2);
    REFUSED(heedful_runtime_create(OPTIONS(.device = "tpu"), &no_runtime), "\"tpu\"");
    FAILS(heedful_runtime_create(OPTIONS(.device = "cpu:1"), &no_runtime), HEEDFUL_NO_DEVICE, ":1");
    REFUSED(heedful_runtime_create(OPTIONS(.device = "cuda", .threads = 2), &no_runtime), "cpu");
    REFUSED(heedful_runtime_create(OPTIONS(.simd = "mmx"), &no_runtime), "mmx");
    REFUSED(heedful_runtime_create(OPTIONS(.products = "int4"), &no_runtime), "int4");
    REFUSED(heedful_runtime_create(OPTIONS(.tuning_file = "absent.json"), &no_runtime), "absent");
    REFUSED(heedful_runtime_create(OPTIONS(.thread_pool = pool), &no_runtime), "run is NULL");
    REFUSED(heedful_runtime_set_cuda_stream(runtime, NULL), "the device is cpu");

    heedful_attention *made;
    REFUSED(heedful_attention_create(runtime, SPEC(.dtype = 99), &made), "spec->dtype is 99");
    REFUSED(heedful_attention_create(runtime, SPEC(.dtype = HEEDFUL_F32, .v_format = 9), &made),
            "v_format is 9");
    REFUSED(heedful_attention_create(runtime, SPEC(.dtype = HEEDFUL_F32, .index_block = 4), &made),
            "index_block is 4");
    REFUSED(heedful_batch_push(batch, MAKE(heedful_sequence, .q_offset = 3)), "has_q_offset");
    REFUSED(heedful_batch_push(batch, MAKE(heedful_sequence, .key_row = 1)), "has_key_place");
    REFUSED(heedful_batch_set_spans(batch, (size_t[]){1, 0, 1}, 1), "spans[0][0] is 1");
    heedful_plan *no_plan;
    const heedful_mask *window = MAKE(heedful_mask, .window_left = 7);
    REFUSED(heedful_plan_create(attention, batch, window, NULL, &no_plan), "has_window_left");
}

static void a_bad_tensor_is_named_and_nothing_is_written(void) {
    float x[4] = {1, 2, 3, 4}, result[2] = {-1, -1};
    const heedful_tensor good = *TENSOR(HEEDFUL_F32, x, 1, 1, 2);
    heedful_tensor k, out = *TENSOR(HEEDFUL_F32, result, 1, 1, 2);
    const heedful_inputs *inputs = MAKE(heedful_inputs, .q = &good, .k = &k, .v = &good);
#define REFUSED_K(change, words)                                                                   \
    k = good, change;                                                                              \
    REFUSED(heedful_plan_run(plan, inputs, &out, NULL), words)
    REFUSED_K(k.data = NULL, "k->data is NULL");
    REFUSED_K(k.rank = 5, "k->rank is 5");
    REFUSED_K(k.dtype = HEEDFUL_F16, "k is f16");
    REFUSED_K(k.shape[2] = 4, "k has shape [1, 1, 4]");
    REFUSED_K(k.shape[0] = (size_t)-1, "too large to address");
    REFUSED_K(k.offset = 2, "aligned to 4 bytes");
    REFUSED_K(k.offset = (size_t)-4, "the last address");
    REFUSED_K(k.strides[2] = 2, "stride 2");
    REFUSED_K(k.data = result, "out is written, but shares memory with k");
    k = good;
    REFUSED(heedful_plan_run(plan, inputs, &out, TENSOR(HEEDFUL_F32, result + 1, 1, 1)), "lse");

    heedful_buffer *buffer;
    OK(heedful_buffer_create(runtime, 16, &buffer));
    REFUSED(heedful_buffer_write(buffer, 12, x, 8), "outside");
    REFUSED(heedful_buffer_read(buffer, (size_t)-1, result, 8), "outside");
    REFUSED_K(k.buffer = buffer, "both data and a buffer");
    REFUSED_K((k.data = NULL, k.buffer = buffer, k.offset = 12), "k: bytes 12..20");
    EXPECT(result[0] == -1 && result[1] == -1);
    out.data = NULL, out.buffer = buffer, out.offset = 8;
    REFUSED_K((k.data = NULL, k.buffer = buffer), "out is written, but shares memory with k");

    k = good;
    OK(heedful_plan_run(plan, inputs, &out, NULL));
    OK(heedful_buffer_read(buffer, 8, result, sizeof result));
    EXPECT(result[0] == 1 && result[1] == 2);
    heedful_buffer_destroy(buffer);
}

static void values_never_overwrite_keys_and_i8_needs_a_scale(void) {
    const heedful_spec *spec =
        SPEC(.dtype = HEEDFUL_F32, .k_dtype = HEEDFUL_I8, .v_dtype = HEEDFUL_I8, .page_size = 2);
    heedful_attention *paged = attention_of(runtime, spec);
    heedful_append_plan *append;
    OK(heedful_append_plan_create(paged, (int64_t[]){1}, 1, HEEDFUL_NO_PAGE, &append));
    // Each slot has its key, and then its value.
    int8_t fused[2][2][2] = {{{0}}};
    heedful_tensor cache = *MAKE(heedful_tensor, .data = fused, .dtype = HEEDFUL_I8, .rank = 4,
                                 .shape = {1, 2, 1, 2}, .strides = {8, 4, 2, 1});
    float x[2] = {1, 2};
    heedful_append *side =
        MAKE(heedful_append, .new_tokens = TENSOR(HEEDFUL_F32, x, 1, 1, 2), .cache = &cache);
    REFUSED(heedful_append_keys(append, side), "i8 with no scale");
    side->scale = 1;
    OK(heedful_append_keys(append, side));
    side->scale = 0.5f;
    REFUSED(heedful_append_values(append, side), "shares memory with the keys' cache");
    cache.offset = 2;
    OK(heedful_append_values(append, side));
    EXPECT(fused[1][0][1] == 2 && fused[1][1][1] == 4);
    heedful_append_plan_destroy(append);
    heedful_attention_destroy(paged);
}

static void a_tuning_file_of_another_device_is_refused(void) {
    heedful_runtime *no_runtime;
    const char *path = "../../attention/tests/released/tuning-0.1.json";
    REFUSED(heedful_runtime_create(OPTIONS(.tuning_file = path), &no_runtime), "has no tiles for");
}

int main(void) {
    EXPECT(strcmp(heedful_last_error(), "") == 0);
    OK(heedful_runtime_create(OPTIONS(.threads = 1), &runtime));
    attention = attention_of(runtime, SPEC(.dtype = HEEDFUL_F32));
    batch = batch_of(MAKE(heedful_sequence, .query_len = 1, .seq_len = 1));
    OK(heedful_plan_create(attention, batch, NULL, NULL, &plan));
    every_call_refuses_null_handles();
    a_struct_from_a_later_release_works_unless_it_asks_for_more();
    an_option_is_never_dropped();
    a_bad_tensor_is_named_and_nothing_is_written();
    values_never_overwrite_keys_and_i8_needs_a_scale();
    a_tuning_file_of_another_device_is_refused();
    heedful_runtime_destroy(runtime);
    heedful_attention_destroy(attention);
    heedful_batch_destroy(batch);
    heedful_plan_destroy(plan);
    return 0;
}
