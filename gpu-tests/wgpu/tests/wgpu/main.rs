//! Tests of the wgpu device and the WGSL kernels.
//!
//! With no usable adapter they show as ignored, unless `HEEDFUL_REQUIRE_DEVICES` is set.

mod append;
mod attention;
mod device;
mod devices;
mod large;
#[path = "../../../linear.rs"]
mod linear;
mod machine_code;
#[path = "../../../main_loop.rs"]
mod main_loop;
mod matrices;
mod radv;
mod recurrent;
mod serving;
mod sparse;
mod submits;
mod translation;
#[path = "../../../trials.rs"]
mod trials;
#[path = "../../../visibility.rs"]
mod visibility;
mod watched;

use std::{env, process::ExitCode, sync::LazyLock};

use heedful::hal::{Device, DeviceError, wgpu::Wgpu};
use libtest_mimic::Arguments;
use trials::{Outcome, devices_are_required, trials};

fn main() -> ExitCode {
    if env::var_os(radv::CHILD).is_some() {
        radv::build_pipeline().expect("the pipeline was not built");
        return ExitCode::SUCCESS;
    }
    let mut trials = trials![with_an_adapter;
        append::{
            elements_round_exactly_as_on_the_cpu,
            quantizing_gives_the_bytes_that_the_cpu_does,
        },
        attention::{
            the_suite_passes,
            the_suite_passes_in_part_without_matrices,
            the_suite_passes_with_static_shapes_on_the_least_device,
            subgroups_and_f16_change_no_bit,
            every_tile_candidate_is_right,
            subnormal_values_and_scales_count,
            the_largest_heads_fit_default_limits,
            the_most_negative_bias_and_a_huge_softcap_keep_their_meaning,
            light_keys_still_count_beside_a_heavy_one,
            light_states_still_count_and_infinite_ones_are_empty,
        },
        device::{
            a_vector_add_runs,
            copies_take_any_offset_and_length_across_buffers,
            copies_within_memory_take_any_offset_and_length_across_buffers,
            bad_requests_are_errors,
            a_lost_device_is_an_error,
            attention_runs_within_one_buffer_of_the_callers,
            a_callers_buffer_may_end_within_a_vector,
        },
        large::{
            the_suite_passes_with_small_bindings_and_buffers,
            staging_changes_no_bit,
            a_cache_may_be_larger_than_a_default_buffer,
            offsets_past_4_gib_do_not_wrap,
            a_grid_may_pass_65535_workgroups,
        },
        recurrent::{
            the_suite_passes,
            heads_and_widths_of_every_size_agree_with_the_cpu,
            small_bindings_change_no_bit,
            the_output_may_share_a_buffer_with_an_input,
            a_step_is_one_launch_unless_a_watchdog_would_end_it,
        },
        serving::{
            programs_never_follow_layers_and_follow_buckets_only_if_static,
            a_run_only_queues_launches,
            the_self_check_catches_a_driver_that_cuts_loops_short,
            the_self_check_catches_wrong_attention,
        },
        sparse::{
            nested_prefixes_are_read_once_and_change_no_bit,
            a_few_tokens_on_a_long_context_are_split,
            a_value_reaches_just_the_rows_that_see_it,
            a_repeated_entry_of_a_key_list_counts_once,
            distant_ranges_are_all_found,
            no_entry_of_a_key_list_wraps_into_the_sequence,
            an_invariant_prompt_has_the_same_bits_in_any_cut_across_splits,
        },
        submits::{
            a_layer_is_one_submit_and_so_can_a_step_be,
            a_step_can_be_recorded_among_the_callers_commands,
            an_append_waits_only_while_no_one_else_has_the_queue,
            a_recording_refuses_what_would_overtake_it,
            a_refill_is_refused_while_recorded_work_waits,
            no_dispatch_is_long_enough_for_a_watchdog,
        },
        translation::{
            every_kernel_translates_to_msl_and_hlsl,
            no_tile_exceeds_the_default_workgroup_memory,
        },
    ];
    trials
        .extend(trials![|| unless_set(translation::TINT); translation::{every_kernel_passes_tint}]);
    trials.extend(trials![|| unless_set(radv::DRIVER); machine_code::{
        prefill_takes_a_third_of_the_plain_kernels_instructions,
        decode_has_four_wide_loads_in_flight,
        no_default_kernel_spills_or_crowds_a_simd,
    }]);
    let on_matrices = trials![with_an_adapter; matrices::{
        they_are_the_default_for_16_bit_queries_and_the_last_tile_has_none,
        outliers_in_bf16_and_quantized_caches_keep_the_tolerance,
        every_option_and_an_odd_head_are_served,
        a_driver_that_multiplies_wrongly_gets_the_plain_kernel,
        tops_follow_scores_that_fall_and_rise,
    }];
    // The stand-in has matrices, so under it their absence is a failure.
    let has_matrices = || devices::best().is_ok_and(|device| device.limits().matrices.is_some());
    let is_ignored = !devices_are_required() && !has_matrices();
    trials.extend(on_matrices.into_iter().map(|trial| trial.with_ignored_flag(is_ignored)));
    libtest_mimic::run(&Arguments::from_args(), trials).exit_code()
}

fn with_an_adapter() -> Result<Option<&'static str>, DeviceError> {
    static ADAPTER: LazyLock<Result<(), DeviceError>> = LazyLock::new(|| Wgpu::new().map(drop));
    ADAPTER.clone().map(|()| None)
}

fn unless_set(variable: &str) -> Result<Option<&'static str>, DeviceError> {
    Ok(env::var_os(variable).is_none().then_some("it needs scripts/check-wgpu"))
}
