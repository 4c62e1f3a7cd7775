//! Tests of the CUDA device and its kernels, on a GPU or on the emulator.
//!
//! Without either they show as ignored, unless `HEEDFUL_REQUIRE_DEVICES` is set.

mod attention;
mod cost;
mod device;
mod edited;
mod emulator;
mod faults;
mod formats;
mod graphs;
#[path = "../../../linear.rs"]
mod linear;
mod long_sums;
mod machine_code;
#[path = "../../../main_loop.rs"]
mod main_loop;
mod primitives;
mod programs;
mod recurrent;
mod serving;
mod timing;
#[path = "../../../trials.rs"]
mod trials;
#[path = "../../../visibility.rs"]
mod visibility;

use std::{env, process::ExitCode};

use heedful::{
    Runtime,
    hal::{Device, DeviceError, DeviceKind, cuda::Cuda},
};
use libtest_mimic::Arguments;
use trials::{Outcome, trials};

fn main() -> ExitCode {
    if let Ok(job) = env::var(machine_code::JOB) {
        machine_code::run_job(&job).expect("the job failed");
        return ExitCode::SUCCESS;
    }
    if let Some(path) = env::var_os(timing::WORKLOADS) {
        timing::time_all(path.as_ref()).expect("a workload failed");
        return ExitCode::SUCCESS;
    }
    let on_a_gpu = trials![|| Cuda::new().map(|_| None);
        attention::{
            the_suite_passes,
            tensor_cores_serve_heads_of_every_size,
            neither_layout_nor_bucket_nor_batch_mates_change_a_bit,
            static_shapes_change_no_bit,
            every_tile_candidate_is_right,
            a_group_wider_than_a_tile_is_split_and_joined,
            extreme_biases_and_softcaps_keep_their_meaning,
            weights_below_the_range_of_f16_keep_their_share,
            append_rounds_every_bf16_as_the_host_does,
            a_vast_bucket_gives_the_same_bits_or_a_clear_error,
            pages_past_4_gib_are_reached,
            a_value_reaches_just_the_rows_that_see_it,
            a_repeated_entry_of_a_key_list_counts_once,
        },
        formats::{
            every_format_is_read_and_appended,
            scales_far_outside_f16_and_sharp_scores_stay_exact,
        },
        long_sums::{
            a_long_tail_beside_one_high_score_counts_in_f32,
            tensor_cores_do_not_drift_over_a_long_prompt,
            scores_that_keep_rising_are_rescaled,
            an_invariant_row_has_its_bits_across_spans,
        },
        device::{
            a_vector_add_runs_on_owned_and_borrowed_streams,
            writes_of_any_size_and_copies_arrive,
            bad_requests_are_errors,
            a_flag_that_a_kernel_raises_fails_the_next_wait,
            a_second_start_never_compiles_unless_an_entry_is_damaged,
            misaligned_borrowed_memory_is_refused,
        },
        graphs::{
            a_captured_step_replays_with_new_lengths_and_pages,
            a_graph_and_a_change_of_tiles_do_not_disturb_each_other,
            a_step_fits_in_the_callers_capture_so_it_never_waits_or_allocates,
            a_failed_capture_leaves_the_device_usable,
        },
        primitives::{
            matrix_loads_follow_the_isa,
            matrix_products_follow_the_isa,
            products_are_cut_and_those_of_zeros_change_nothing,
            every_byte_is_widened_and_copied_exactly,
            conversions_shuffles_and_exp2_follow_the_isa,
        },
        recurrent::{
            heads_and_widths_of_every_size_agree_with_the_cpu,
            a_captured_layer_replays_with_another_batch,
        },
        serving::{
            a_replay_compiles_for_buckets_and_never_after_warm_up,
            the_self_check_passes_a_sound_compiler_and_catches_a_faulty_one,
        },
    ];
    let on_the_emulator = trials![unless_emulated;
        faults::{a_kernel_without_a_barrier_or_a_wait_fails},
        device::{
            work_moves_to_another_stream_and_stays_in_order,
            a_stream_may_be_destroyed_once_it_is_left,
            the_default_stream_counts_as_captured_with_a_blocking_one,
        },
        graphs::{a_refill_and_its_step_never_wait_for_the_stream},
        cost::{
            a_few_tokens_on_many_keys_are_split,
            masks_biases_and_ranges_skip_the_tiles_that_they_hide,
            a_key_list_costs_its_entries_whatever_they_hold,
            a_shared_prefix_is_read_once_and_keeps_each_sequences_bits,
        },
        machine_code::{
            every_family_compiles_for_sm_80,
            every_family_compiles_for_sm_120,
            the_main_loops_are_short_on_sm_90,
            linear_attention_keeps_its_state_in_registers,
            the_nvrtc_that_fits_the_driver_is_found_among_pythons_packages,
            the_driver_wins_over_the_toolkits_stub,
            an_old_gpu_is_refused_and_a_future_one_gets_ptx,
        },
    ];
    let deviceless = trials![|| Ok(None); programs::{
        every_head_size_has_tiles_that_fit_the_smallest_gpu,
        two_blocks_fit_a_consumer_gpu,
        large_heads_and_quantized_caches_take_tensor_cores,
        buckets_share_programs_unless_shapes_are_static,
    }];
    let all = [on_a_gpu, on_the_emulator, deviceless].into_iter().flatten().collect();
    libtest_mimic::run(&Arguments::from_args(), all).exit_code()
}

fn unless_emulated() -> Result<Option<&'static str>, DeviceError> {
    let is_emulated = Cuda::new()?.info().kind == DeviceKind::Emulated;
    Ok((!is_emulated).then_some("it needs scripts/with-devices"))
}

/// Without the self-check, which would compile and launch more than a test asks for.
fn runtime() -> Outcome<Runtime<Cuda>> {
    Ok(Runtime::new(Cuda::new()?).with_self_check(false))
}
