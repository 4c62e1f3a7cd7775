// An engine's loop in small: a prompt, then one token at a time, on a paged q8_0 cache.
//
//   generate [DEVICE]        DEVICE is cpu, wgpu or cuda
//
// Every key is the same and token t has the value t, so the token at position p must get p / 2.

#include <heedful.h>
#include <stdio.h>
#include <stdlib.h>

enum { Q_HEADS = 4, KV_HEADS = 2, DIM = 64, PAGES = 3, PAGE_SIZE = 16, PROMPT = 30, LENGTH = 36 };
enum { Q8_0_HEAD_BYTES = DIM / 32 * 34 };

static void check(heedful_status status) {
    if (status != HEEDFUL_OK) {
        fprintf(stderr, "error: %s\n", heedful_last_error());
        exit(EXIT_FAILURE);
    }
}

// Buffers work on every device. On the CPU and on CUDA, `.data` can name your own memory instead.
static heedful_tensor new_tokens(const heedful_runtime *runtime, size_t heads) {
    heedful_tensor tensor = {
        .struct_size = sizeof tensor, .dtype = HEEDFUL_F32, .rank = 3, .shape = {0, heads, DIM}};
    check(heedful_buffer_create(runtime, PROMPT * heads * DIM * sizeof(float), &tensor.buffer));
    return tensor;
}

static heedful_tensor new_cache(const heedful_runtime *runtime) {
    heedful_tensor tensor = {.struct_size = sizeof tensor,
                             .dtype = HEEDFUL_U8,
                             .rank = 4,
                             .shape = {PAGES, PAGE_SIZE, KV_HEADS, Q8_0_HEAD_BYTES}};
    size_t bytes = PAGES * PAGE_SIZE * KV_HEADS * Q8_0_HEAD_BYTES;
    check(heedful_buffer_create(runtime, bytes, &tensor.buffer));
    return tensor;
}

int main(int argc, char **argv) {
    // Once a model.
    heedful_runtime *runtime;
    heedful_runtime_options options = {.struct_size = sizeof options,
                                       .device = argc > 1 ? argv[1] : "cpu"};
    check(heedful_runtime_create(&options, &runtime));

    heedful_attention *attention;
    heedful_spec spec = {.struct_size = sizeof spec,
                         .q_heads = Q_HEADS,
                         .kv_heads = KV_HEADS,
                         .head_dim = DIM,
                         .dtype = HEEDFUL_F32,
                         .k_format = HEEDFUL_FORMAT_Q8_0,
                         .v_format = HEEDFUL_FORMAT_Q8_0,
                         .page_size = PAGE_SIZE};
    check(heedful_attention_create(runtime, &spec, &attention));

    heedful_batch *batch;
    heedful_plan *plan;
    heedful_mask causal = {.struct_size = sizeof causal, .causal = true};
    heedful_bucket largest = {.struct_size = sizeof largest,
                              .seqs = 1,
                              .tokens = PROMPT,
                              .query_len = PROMPT,
                              .keys = LENGTH};
    check(heedful_batch_create(&batch));
    check(heedful_plan_create(attention, batch, &causal, &largest, &plan));

    heedful_tensor q = new_tokens(runtime, Q_HEADS), out = new_tokens(runtime, Q_HEADS);
    heedful_tensor k = new_tokens(runtime, KV_HEADS), v = new_tokens(runtime, KV_HEADS);
    heedful_tensor k_cache = new_cache(runtime), v_cache = new_cache(runtime);
    const int32_t pages[PAGES] = {2, 0, 1};

    int wrong = 0;
    for (size_t done = 0, tokens = PROMPT; done < LENGTH; done += tokens, tokens = 1) {
        // Once a step.
        int64_t slots[PROMPT];
        float values[PROMPT * KV_HEADS * DIM];
        for (size_t token = 0; token < tokens; token++) {
            size_t position = done + token;
            slots[token] = pages[position / PAGE_SIZE] * PAGE_SIZE + position % PAGE_SIZE;
            for (size_t i = 0; i < KV_HEADS * DIM; i++) {
                values[token * KV_HEADS * DIM + i] = (float)position;
            }
        }
        heedful_append_plan *append;
        check(heedful_append_plan_create(attention, slots, tokens, HEEDFUL_NO_PAGE, &append));
        heedful_sequence sequence = {.struct_size = sizeof sequence,
                                     .query_len = tokens,
                                     .seq_len = done + tokens,
                                     .pages = pages,
                                     .page_count = PAGES};
        check(heedful_batch_clear(batch));
        check(heedful_batch_push(batch, &sequence));
        check(heedful_plan_refill(plan, batch));
        q.shape[0] = k.shape[0] = v.shape[0] = out.shape[0] = tokens;

        // Once a layer.
        check(heedful_buffer_write(v.buffer, 0, values, tokens * KV_HEADS * DIM * sizeof(float)));
        heedful_append new_k = {.struct_size = sizeof new_k, .new_tokens = &k, .cache = &k_cache};
        heedful_append new_v = {.struct_size = sizeof new_v, .new_tokens = &v, .cache = &v_cache};
        check(heedful_append_keys(append, &new_k));
        check(heedful_append_values(append, &new_v));
        heedful_inputs layer = {.struct_size = sizeof layer, .q = &q, .k = &k_cache, .v = &v_cache};
        check(heedful_plan_run(plan, &layer, &out, NULL));
        heedful_append_plan_destroy(append);

        float result, expected = (float)(done + tokens - 1) / 2;
        size_t last_token = (tokens - 1) * Q_HEADS * DIM * sizeof(float);
        check(heedful_buffer_read(out.buffer, last_token, &result, sizeof result));
        printf("position %zu: %.2f\n", done + tokens - 1, result);
        wrong += !(result > expected - 0.02f && result < expected + 0.02f);
    }

    heedful_tensor *tensors[] = {&q, &k, &v, &out, &k_cache, &v_cache};
    for (size_t i = 0; i < sizeof tensors / sizeof *tensors; i++) {
        heedful_buffer_destroy(tensors[i]->buffer);
    }
    heedful_plan_destroy(plan);
    heedful_batch_destroy(batch);
    heedful_attention_destroy(attention);
    heedful_runtime_destroy(runtime);
    return wrong ? EXIT_FAILURE : EXIT_SUCCESS;
}
