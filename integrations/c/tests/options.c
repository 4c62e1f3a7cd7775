// Every field of the C API reaches the kernels, with its own meaning.
//
// V is the identity, so a query's output is its row of weights, and a hidden key's weight is 0.

#include "harness.h"

enum { TOKENS = 3, KEYS = 8 };

#define SPEC(...)                                                                                  \
    MAKE(heedful_spec, .q_heads = 1, .kv_heads = 1, .head_dim = 1, .v_head_dim = KEYS,             \
         .dtype = HEEDFUL_F32, __VA_ARGS__)
#define INPUTS(...)                                                                                \
    MAKE(heedful_inputs, .q = TENSOR(HEEDFUL_F32, queries, TOKENS, 1, 1),                          \
         .k = TENSOR(HEEDFUL_F32, keys, KEYS, 1, 1),                                               \
         .v = TENSOR(HEEDFUL_F32, identity, KEYS, 1, KEYS), __VA_ARGS__)
#define PLAIN_SPEC SPEC(.page_size = 0)
#define PLAIN_INPUTS INPUTS(.softcap = 0)
#define BATCH(...)                                                                                 \
    batch_of(MAKE(heedful_sequence, .query_len = TOKENS, .seq_len = KEYS, __VA_ARGS__))
#define PLAIN_BATCH BATCH(.k_offset = 0)

static heedful_runtime *runtime;
static const float queries[TOKENS] = {1, 1, 1}, keys[KEYS] = {0, 1, 2, 3, 4, 5, 6, 7};
static float identity[KEYS][KEYS], weights[TOKENS][KEYS], lse[TOKENS];

static void run(const heedful_spec *spec, heedful_batch *batch, const heedful_mask *mask,
                const heedful_inputs *inputs) {
    attend(runtime, spec, batch, mask, inputs, TENSOR(HEEDFUL_F32, weights, TOKENS, 1, KEYS),
           TENSOR(HEEDFUL_F32, lse, TOKENS, 1));
}

// Whether the picture has an x for just the keys that each query saw.
static bool saw(const char *picture) {
    for (int token = 0; token < TOKENS; token++) {
        for (int key = 0; key < KEYS; key++) {
            if ((weights[token][key] > 0) != (picture[token * (KEYS + 1) + key] == 'x')) {
                return false;
            }
        }
    }
    return true;
}

static double last_querys_score(int key) { return log(weights[TOKENS - 1][key]) + lse[TOKENS - 1]; }

static void masks_hide_keys_by_position(void) {
    run(PLAIN_SPEC, PLAIN_BATCH, NULL, PLAIN_INPUTS);
    EXPECT(saw("xxxxxxxx xxxxxxxx xxxxxxxx"));
    const heedful_mask *causal = MAKE(heedful_mask, .causal = true);
    run(PLAIN_SPEC, PLAIN_BATCH, causal, PLAIN_INPUTS);
    EXPECT(saw("xxxxxx.. xxxxxxx. xxxxxxxx"));
    run(PLAIN_SPEC, BATCH(.has_q_offset = true), causal, PLAIN_INPUTS);
    EXPECT(saw("x....... xx...... xxx....."));
    const heedful_mask *window = MAKE(heedful_mask, .has_window_left = true, .window_left = 2,
                                      .has_window_right = true, .window_right = 0);
    run(PLAIN_SPEC, PLAIN_BATCH, window, PLAIN_INPUTS);
    EXPECT(saw("...xxx.. ....xxx. .....xxx"));
    run(PLAIN_SPEC, BATCH(.k_offset = 2), MAKE(heedful_mask, .chunk = 4), PLAIN_INPUTS);
    EXPECT(saw("..xxxx.. ......xx ......xx"));
}

static void a_sequence_lies_where_it_is_placed(void) {
    memset(weights, 0, sizeof weights);
    const heedful_sequence *placed = MAKE(heedful_sequence, .query_len = 1, .seq_len = 3,
                                          .has_query_place = true, .query_start = 1,
                                          .has_key_place = true, .key_start = 4);
    run(PLAIN_SPEC, batch_of(placed), NULL, PLAIN_INPUTS);
    EXPECT(saw("........ ....xxx. ........"));
}

static void each_maker_of_key_ranges_shows_its_keys(void) {
    const heedful_spec *spec = SPEC(.key_ranges = 2);
    heedful_batch *batch = PLAIN_BATCH;
    const int32_t bounds[TOKENS][2][2] = {{{6, 99}, {0, 1}}, {{2, 4}, {3, 5}}, {{0, 0}, {0, 0}}};
    OK(heedful_batch_set_key_ranges(batch, &bounds[0][0][0], TOKENS, 2));
    run(spec, batch, NULL, PLAIN_INPUTS);
    EXPECT(saw("x.....xx ..xxx... ........"));

    const bool dense[TOKENS][KEYS] = {{1, 1, 0, 1}, {0, 1}, {0, 0, 0, 0, 0, 0, 1, 1}};
    const heedful_tensor *mask = TENSOR(HEEDFUL_BOOL, dense, TOKENS, KEYS);
    size_t per_query;
    OK(heedful_batch_set_key_ranges_from_mask(batch = PLAIN_BATCH, mask, 1, &per_query));
    EXPECT(per_query == 0);
    OK(heedful_batch_set_key_ranges_from_mask(batch, mask, 9, &per_query));
    EXPECT(per_query == 2);
    run(spec, batch, NULL, PLAIN_INPUTS);
    EXPECT(saw("xx.x.... .x...... ......xx"));

    OK(heedful_batch_set_spans(batch = PLAIN_BATCH, (size_t[]){0, 4, 7}, 1));
    run(spec, batch, NULL, PLAIN_INPUTS);
    EXPECT(saw("xxxxxxx. xxxxxxx. xxxxxxxx"));
    OK(heedful_batch_set_causal_for(batch = PLAIN_BATCH, (bool[]){true}, 1));
    run(spec, batch, NULL, PLAIN_INPUTS);
    EXPECT(saw("xxxxxx.. xxxxxxx. xxxxxxxx"));
    OK(heedful_batch_set_first_keys_and_window(batch = PLAIN_BATCH, 1, 2));
    run(spec, batch, NULL, PLAIN_INPUTS);
    EXPECT(saw("x...xx.. x....xx. x.....xx"));
    OK(heedful_batch_set_parents(batch = PLAIN_BATCH, (int32_t[]){-1, 0, 0}, TOKENS));
    run(spec, batch, NULL, PLAIN_INPUTS);
    EXPECT(saw("xxxxxx.. xxxxxxx. xxxxxx.x"));
}

static void tensors_choose_keys(void) {
    const int32_t lists[TOKENS][2] = {{3, 0}, {1, -1}, {99, 2}};
    run(SPEC(.key_indices = 2, .index_block = 2), PLAIN_BATCH, NULL,
        INPUTS(.key_indices = TENSOR(HEEDFUL_I32, lists, TOKENS, 1, 2)));
    EXPECT(saw("xx....xx ..xx.... ....xx.."));
    const bool shown[KEYS] = {0, 1, 1, 0, 1};
    run(SPEC(.mask = true), PLAIN_BATCH, NULL,
        INPUTS(.mask = TENSOR(HEEDFUL_BOOL, shown, 1, 1, KEYS)));
    EXPECT(saw(".xx.x... .xx.x... .xx.x..."));
}

static void scores_follow_the_formula(void) {
    const float bias[KEYS] = {0, 0, 0.25f}, slope = 0.125f, sink = 3;
    run(SPEC(.softcap = true, .alibi_slopes = true, .bias = true, .invariant = true), PLAIN_BATCH,
        NULL,
        INPUTS(.has_scale = true, .scale = 0.5f, .k_scale = 3, .softcap = 4,
               .alibi_slopes = TENSOR(HEEDFUL_F32, &slope, 1),
               .bias = TENSOR(HEEDFUL_F32, bias, 1, 1, KEYS)));
    CLOSE(last_querys_score(2), 4 * tanh(0.5 * 3 * 2 / 4) - 5 * slope + 0.25);

    run(SPEC(.sinks = true), PLAIN_BATCH, NULL,
        INPUTS(.has_scale = true, .v_scale = 2, .sinks = TENSOR(HEEDFUL_F32, &sink, 1)));
    CLOSE(weights[0][0], 2 / (KEYS + exp(sink)));
}

static void merged_halves_equal_the_whole(void) {
    float outs[2][TOKENS][KEYS], lses[2][TOKENS];
    for (size_t half = 0; half < 2; half++) {
        const heedful_sequence *sequence =
            MAKE(heedful_sequence, .query_len = TOKENS, .seq_len = KEYS / 2, .has_key_place = true,
                 .key_start = half * KEYS / 2);
        run(PLAIN_SPEC, batch_of(sequence), NULL, PLAIN_INPUTS);
        memcpy(outs[half], weights, sizeof weights);
        memcpy(lses[half], lse, sizeof lse);
    }
    heedful_attention *attention = attention_of(runtime, PLAIN_SPEC);
    heedful_merge_plan *merge;
    OK(heedful_merge_plan_create(attention, TOKENS, &merge));
    OK(heedful_merge_states(merge, TENSOR(HEEDFUL_F32, outs, 2, TOKENS, 1, KEYS),
                            TENSOR(HEEDFUL_F32, lses, 2, TOKENS, 1),
                            TENSOR(HEEDFUL_F32, weights, TOKENS, 1, KEYS),
                            TENSOR(HEEDFUL_F32, lse, TOKENS, 1)));
    CLOSE(lse[0], log((exp(KEYS) - 1) / (exp(1) - 1)));
    for (int key = 0; key < KEYS; key++) {
        CLOSE(last_querys_score(key), keys[key]);
    }
    heedful_merge_plan_destroy(merge);
    heedful_attention_destroy(attention);
}

int main(void) {
    for (int key = 0; key < KEYS; key++) {
        identity[key][key] = 1;
    }
    OK(heedful_runtime_create(NULL, &runtime));
    masks_hide_keys_by_position();
    a_sequence_lies_where_it_is_placed();
    each_maker_of_key_ranges_shows_its_keys();
    tensors_choose_keys();
    scores_follow_the_formula();
    merged_halves_equal_the_whole();
    heedful_runtime_destroy(runtime);
    return 0;
}
