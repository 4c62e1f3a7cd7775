//! Tests of the CUDA device and its kernels, on a GPU or on the emulator.
//!
//! Without either they show as ignored, unless `HEEDFUL_REQUIRE_DEVICES` is set.

mod attention;
mod device;
mod edited;
mod faults;
mod graphs;
mod machine_code;
mod primitives;
mod serving;

use std::{env, process::ExitCode};

use heedful::{
    Runtime,
    hal::{Device, DeviceError, DeviceKind, cuda::Cuda},
};
use libtest_mimic::{Arguments, Completion, Failed, Trial};

type Outcome<T = ()> = Result<T, Failed>;
type Test = fn() -> Outcome;
/// Why a test cannot run here, if it cannot.
type Obstacle = Option<&'static str>;

/// Lists tests of one module with their names.
macro_rules! named {
    ($module:ident: $($test:ident),+ $(,)?) => {
        [$((concat!(stringify!($module), "::", stringify!($test)), $module::$test as fn() -> _)),+]
    };
}

fn main() -> ExitCode {
    if let Ok(job) = env::var(machine_code::JOB) {
        machine_code::run_job(&job).expect("the job failed");
        return ExitCode::SUCCESS;
    }
    let mut trials = Vec::new();
    let mut add = |tests: &[(&str, Test)], obstacle: fn(&Cuda) -> Obstacle| {
        trials.extend(tests.iter().map(|&(name, test)| trial(name, test, obstacle)));
    };
    let none = |_: &Cuda| None;
    add(
        &named![attention:
            the_suite_passes,
            half_precision_heads_of_64_128_and_256_take_tensor_cores,
            neither_layout_nor_bucket_nor_batch_mates_change_a_bit,
            every_tile_candidate_is_right,
            a_group_wider_than_a_tile_is_split_and_joined,
            extreme_biases_and_softcaps_keep_their_meaning,
            weights_below_the_range_of_f16_keep_their_share,
            append_rounds_every_bf16_as_the_host_does,
            a_vast_bucket_gives_the_same_bits_or_a_clear_error,
            pages_past_4_gib_are_reached,
        ],
        none,
    );
    add(
        &named![device:
            a_vector_add_runs_on_owned_and_borrowed_streams,
            bad_requests_are_errors,
            a_second_start_never_compiles_unless_an_entry_is_damaged,
            misaligned_borrowed_memory_is_refused,
        ],
        none,
    );
    add(
        &named![graphs:
            a_captured_step_replays_with_new_lengths_and_pages,
            a_graph_and_a_change_of_tiles_do_not_disturb_each_other,
            a_step_fits_in_the_callers_capture_so_it_never_waits_or_allocates,
            a_failed_capture_leaves_the_device_usable,
        ],
        none,
    );
    add(
        &named![primitives:
            matrix_loads_follow_the_isa,
            matrix_products_follow_the_isa,
            conversions_shuffles_and_exp2_follow_the_isa,
        ],
        none,
    );
    add(
        &named![serving:
            a_replay_compiles_for_buckets_and_never_after_warm_up,
            the_self_check_passes_a_sound_compiler_and_catches_a_faulty_one,
        ],
        none,
    );
    add(&named![attention: the_outside_cases_pass], |_| {
        env::var_os("HEEDFUL_CASES").is_none().then_some("HEEDFUL_CASES names no folder")
    });
    let needs_emulator = |cuda: &Cuda| {
        (cuda.info().kind != DeviceKind::Emulated).then_some("it needs scripts/with-devices")
    };
    add(&named![faults: a_kernel_without_a_barrier_or_a_wait_fails], needs_emulator);
    add(
        &named![machine_code:
            every_family_compiles_for_sm_80,
            every_family_compiles_for_sm_90,
            every_family_compiles_for_sm_120,
            every_head_size_has_tiles_that_fit_the_smallest_gpu,
            an_old_gpu_is_refused_and_a_future_one_gets_ptx,
        ],
        needs_emulator,
    );
    libtest_mimic::run(&Arguments::from_args(), trials).exit_code()
}

fn trial(name: &str, test: Test, obstacle: fn(&Cuda) -> Obstacle) -> Trial {
    Trial::ignorable_test(name, move || match Cuda::new().map(|cuda| obstacle(&cuda)) {
        Ok(None) => test().map(|()| Completion::Completed),
        Ok(Some(reason)) => Ok(Completion::ignored_with(reason)),
        Err(error @ (DeviceError::Missing(_) | DeviceError::Unsupported(_)))
            if env::var_os("HEEDFUL_REQUIRE_DEVICES").is_none() =>
        {
            Ok(Completion::ignored_with(error))
        }
        Err(error) => Err(error.into()),
    })
}

fn runtime() -> Outcome<Runtime<Cuda>> {
    Ok(Runtime::new(Cuda::new()?))
}
