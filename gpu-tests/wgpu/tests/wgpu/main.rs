//! Tests of the wgpu device and the WGSL kernels.
//!
//! With no usable adapter they show as ignored, unless `HEEDFUL_REQUIRE_DEVICES` is set.

mod attention;
mod device;
mod devices;
mod large;
mod serving;
mod translation;
mod watched;

use std::{env, process::ExitCode, sync::LazyLock};

use heedful::hal::{DeviceError, wgpu::Wgpu};
use libtest_mimic::{Arguments, Completion, Failed, Trial};

type Outcome<T = ()> = Result<T, Failed>;

/// Makes a trial of each function that is named.
macro_rules! trials {
    ($($module:ident::{$($test:ident),+ $(,)?}),+ $(,)?) => {
        vec![$($(trial(concat!(stringify!($module), "::", stringify!($test)), $module::$test)),+),+]
    };
}

fn main() -> ExitCode {
    let mut trials = trials![
        attention::{
            the_suite_passes,
            the_suite_passes_on_the_baseline_under_default_limits,
            subgroups_and_f16_change_no_bit,
            every_tile_candidate_is_right,
            the_largest_heads_fit_default_limits,
            the_most_negative_bias_and_a_huge_softcap_keep_their_meaning,
            append_rounds_exactly_as_the_cpu_does,
        },
        device::{
            a_vector_add_runs_with_and_without_immediates,
            copies_take_any_offset_and_length_across_buffers,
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
        serving::{
            programs_follow_buckets_and_not_layers,
            a_run_only_queues_launches,
            the_self_check_catches_a_driver_that_cuts_loops_short,
            the_self_check_catches_wrong_attention,
        },
        translation::{
            every_kernel_translates_to_msl_and_hlsl,
            no_tile_exceeds_the_default_workgroup_memory,
        },
    ];
    let name = "attention::the_cases_in_heedful_cases_pass";
    trials.push(match env::var_os("HEEDFUL_CASES") {
        Some(folder) => trial(name, move || attention::cases_pass(folder.as_ref())),
        None => {
            Trial::ignorable_test(name, || Ok(Completion::ignored_with("HEEDFUL_CASES is not set")))
        }
    });
    libtest_mimic::run(&Arguments::from_args(), trials).exit_code()
}

fn trial(name: &str, test: impl FnOnce() -> Outcome + Send + 'static) -> Trial {
    static ADAPTER: LazyLock<Result<(), DeviceError>> = LazyLock::new(|| Wgpu::new().map(drop));
    Trial::ignorable_test(name, || match &*ADAPTER {
        Ok(()) => test().map(|()| Completion::Completed),
        Err(DeviceError::Missing(reason)) if env::var_os("HEEDFUL_REQUIRE_DEVICES").is_none() => {
            Ok(Completion::ignored_with(reason))
        }
        Err(error) => Err(error.into()),
    })
}
