// Linear attention: every field reaches the kernels, and a refusal changes no state.
#include "harness.h"

#define F32(first, ...) TENSOR(HEEDFUL_F32, first, __VA_ARGS__)

static heedful_state_batch *steps_of(const heedful_state_sequence *sequence) {
    heedful_state_batch *batch;
    OK(heedful_state_batch_create(&batch));
    OK(heedful_state_batch_push(batch, sequence));
    return batch;
}

static void a_prompt_is_saved_on_its_way_and_forked(const heedful_runtime *runtime) {
    // One key, at twice unit length. The state halves, and then moves half way to each value.
    float k[2][2] = {{2, 0}, {2, 0}}, v[2] = {8, 6}, beta[2] = {0.5f, 0.5f}, out[2];
    float g[2] = {logf(0.5f), logf(0.5f)}, states[3][2] = {{NAN, NAN}, {NAN, NAN}, {NAN, NAN}};
    heedful_delta_spec *spec =
        MAKE(heedful_delta_spec, .k_heads = 1, .v_heads = 1, .k_dim = 2, .v_dim = 1,
             .dtype = HEEDFUL_F32, .gate = HEEDFUL_GATE_HEAD, .beta = true, .normalize_qk = true);
    heedful_delta_inputs *inputs =
        MAKE(heedful_delta_inputs, .q = F32(k, 2, 1, 2), .k = F32(k, 2, 1, 2), .v = F32(v, 2, 1, 1),
             .g = F32(g, 2, 1), .beta = F32(beta, 2, 1), .scale = 10, .has_scale = true);
    heedful_state_save save = {.after = 1, .slot = 1};
    heedful_state_batch *batch = steps_of(MAKE(heedful_state_sequence, .tokens = 2, .saves = &save,
                                               .save_count = 1, .has_to_slot = true));
    heedful_delta_plan *plan;
    OK(heedful_delta_plan_create(runtime, spec, batch, NULL, &plan));
    OK(heedful_delta_plan_run(plan, inputs, F32(out, 2, 1, 1), F32(states, 3, 1, 2, 1)));
    CLOSE(out[0], 40.0);
    CLOSE(out[1], 40.0);
    CLOSE(states[1][0], 4.0);
    EXPECT(states[0][1] == 0 && isnan(states[2][0]));

    // The second token again, from the save, gives the same bits.
    OK(heedful_state_batch_clear(batch));
    OK(heedful_state_batch_push(
        batch, MAKE(heedful_state_sequence, .tokens = 1, .from_slot = 1, .has_from_slot = true,
                    .to_slot = 2, .has_to_slot = true, .start = 1, .has_place = true)));
    OK(heedful_delta_plan_refill(plan, batch));
    REFUSED(heedful_delta_plan_run(plan, inputs, F32(out, 2, 1, 1), F32(states, 2, 1, 2, 1)),
            "writes state slot 2, but states has 2 slots");
    REFUSED(heedful_delta_plan_run(plan, inputs, F32(out, 2, 1, 1), NULL), "states was not given");
    REFUSED(heedful_delta_plan_run(plan, inputs, F32(v, 2, 1, 1), F32(states, 3, 1, 2, 1)),
            "out is written, but shares memory with v");
    EXPECT(isnan(states[2][0]));
    OK(heedful_delta_plan_run(plan, inputs, F32(out, 2, 1, 1), F32(states, 3, 1, 2, 1)));
    EXPECT(memcmp(states[2], states[0], sizeof states[0]) == 0);

    OK(heedful_state_batch_push(batch,
                                MAKE(heedful_state_sequence, .to_slot = 2, .has_to_slot = true)));
    REFUSED(heedful_delta_plan_refill(plan, batch), "state slot 2 is repeated");
    REFUSED(heedful_state_batch_push(batch, MAKE(heedful_state_sequence, .from_slot = 1)),
            "has_from_slot is false");
    heedful_delta_plan_destroy(plan);
    spec->gate = 3;
    REFUSED(heedful_delta_plan_create(runtime, spec, batch, NULL, &plan), "spec->gate is 3");
    heedful_state_batch_destroy(batch);
}

static void heads_and_states_can_lie_as_in_ggml(const heedful_runtime *runtime) {
    float k[2][2] = {{1, 2}, {3, 4}}, v[4][2] = {{1, 0}, {1, 0}, {1, 0}, {1, 0}};
    float out[4][2], states[4][2][2];
    heedful_state_batch *batch =
        steps_of(MAKE(heedful_state_sequence, .tokens = 1, .has_to_slot = true));
    heedful_delta_plan *plan;
    OK(heedful_delta_plan_create(runtime,
                                 MAKE(heedful_delta_spec, .k_heads = 2, .v_heads = 4, .k_dim = 2,
                                      .dtype = HEEDFUL_F32, .tiled_heads = true,
                                      .value_major = true),
                                 batch, NULL, &plan));
    OK(heedful_delta_plan_run(plan,
                              MAKE(heedful_delta_inputs, .q = F32(k, 1, 2, 2), .k = F32(k, 1, 2, 2),
                                   .v = F32(v, 1, 4, 2)),
                              F32(out, 1, 4, 2), F32(states, 1, 4, 2, 2)));
    EXPECT(states[1][0][0] == 3 && states[1][0][1] == 4 && states[1][1][0] == 0);
    CLOSE(out[2][0], 5 / sqrt(2));
    heedful_delta_plan_destroy(plan);
    heedful_state_batch_destroy(batch);
}

static void a_convolution_goes_on_from_a_second_pool(const heedful_runtime *runtime) {
    float x[2] = {2, -30}, weight[2] = {10, 1}, bias = 0.5f, before = 1, after, out[2];
    heedful_state_batch *batch = steps_of(
        MAKE(heedful_state_sequence, .tokens = 2, .has_from_slot = true, .has_to_slot = true));
    heedful_conv_plan *plan;
    OK(heedful_conv_plan_create(runtime,
                                MAKE(heedful_conv_spec, .channels = 1, .width = 2,
                                     .dtype = HEEDFUL_F32, .bias = true, .silu = true),
                                batch, MAKE(heedful_bucket, .seqs = 4, .tokens = 8, .query_len = 8),
                                &plan));
    OK(heedful_conv_plan_refill(plan, batch));
    OK(heedful_conv_plan_run(plan,
                             MAKE(heedful_conv_inputs, .x = F32(x, 2, 1),
                                  .weight = F32(weight, 1, 2), .bias = F32(&bias, 1),
                                  .initial = F32(&before, 1, 1, 1)),
                             F32(out, 2, 1), F32(&after, 1, 1, 1)));
    CLOSE(out[0], 12.5 / (1 + exp(-12.5)));
    CLOSE(out[1], -9.5 / (1 + exp(9.5)));
    EXPECT(before == 1 && after == -30);
    heedful_conv_plan_destroy(plan);
    heedful_state_batch_destroy(batch);
}

int main(void) {
    heedful_runtime *runtime;
    OK(heedful_runtime_create(NULL, &runtime));
    a_prompt_is_saved_on_its_way_and_forked(runtime);
    heads_and_states_can_lie_as_in_ggml(runtime);
    a_convolution_goes_on_from_a_second_pool(runtime);
    heedful_runtime_destroy(runtime);
}
