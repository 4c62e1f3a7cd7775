//! Serves a request trace as an engine would: continuous batching, chunked prefill, a paged cache.
//!
//! Attention runs for real, on generated tensors. The rest of the model is only priced.
//!
//! ```
//! use heedful::Runtime;
//! use heedful_benches::{replay::{self, Options}, trace::Request};
//!
//! let options = Options { max_batch_tokens: 100, ..Options::default() };
//! let requests = [Request::new(150, 4), Request::new(20, 9)];
//! let model = replay::builtin_model()?;
//! let report = replay::run(&Runtime::cpu()?, &model, &requests, &options, |_| ())?;
//! assert_eq!((report.prompt_tokens, report.compiles_after_warm_up), (170, 0));
//! # Ok::<(), heedful::Error>(())
//! ```

mod buckets;
mod builtin;
mod engine;
mod fit;
mod latency;
mod layers;
mod linear;
mod memory;
mod options;
mod pass;
mod plot;
mod prefixes;
mod report;
mod schedule;
mod slots;
mod tensors;

use heedful::{Backend, LateCompile, Result, Runtime, WarmUp, model::Model};

pub use self::{
    builtin::{builtin_model, builtin_trace},
    fit::{Grid, Traffic},
    latency::{Latency, Times},
    options::{Buckets, Options},
    plot::ladder_svg,
    report::Report,
};
use self::{engine::Engine, schedule::Schedule};
use crate::trace::Request;

/// How far a replay has come.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Progress {
    /// Whether it counts programs that are compiled, rather than steps that are served.
    pub warming_up: bool,
    /// How many are done.
    pub done: usize,
    /// How many there are.
    pub total: usize,
}

/// Checks the model against the device, warms up, and serves `requests` in order.
///
/// Whatever cannot work is refused before the first step. An output that differs from the
/// reference is a [`SelfCheck`](heedful::Error::SelfCheck) error. Afterwards `runtime` is warm,
/// and logs a warning for each new program.
pub fn run<D: Backend>(
    runtime: &Runtime<D>,
    model: &Model,
    requests: &[Request],
    options: &Options,
    mut on_progress: impl FnMut(Progress),
) -> Result<Report> {
    let model = options.served(model)?;
    let schedule = Schedule::new(&model, requests, options)?;
    model.check(runtime, schedule.limits)?;
    model.linear().map_or(Ok(()), |layers| layers.check(runtime))?;

    let buckets = buckets::choose(&model, &schedule, options)?;
    let mut report = Report::survey(&schedule, buckets, options.prefill)?;
    let latency = || Latency::of(&schedule, &report.bucket_set, options.prefill);
    report.latency = schedule.is_timed().then(latency).transpose()?;
    let memory = memory::allot(&model, &schedule.demand, &report, options)?;

    let (device, before) = (runtime.device(), runtime.stats());
    let (late_before, mut disk_hits_before) = (runtime.compiles_after_warm_up(), 0);
    let warm_up = WarmUp::new().late_compile(LateCompile::Warn).on_progress(|done, total| {
        if done == 0 {
            // The self-check is over. Its programs are not the replay's, so neither are its hits.
            disk_hits_before = device.disk_hits();
        }
        on_progress(Progress { warming_up: true, done, total });
    });
    let warm_up = warm_up.self_check(options.self_check && !options.dry_run);
    runtime.warm_up(model.specs(), &report.bucket_set, warm_up)?;

    let mut engine = Engine::new(runtime, &model, &schedule.prefixes, &memory, &report, options)?;
    for (step, done) in schedule.steps().zip(1..) {
        engine.serve(&step, &mut report)?;
        on_progress(Progress { warming_up: false, done, total: report.steps });
    }

    let after = runtime.stats();
    report.programs_compiled = after.misses - before.misses;
    report.compile_time = after.compile_time - before.compile_time;
    report.disk_hits = device.disk_hits() - disk_hits_before;
    report.compiles_after_warm_up = runtime.compiles_after_warm_up() - late_before;
    (report.peak_pages, report.peak_states) = engine.peaks();
    report.caches =
        if model.is_encoder() { 0 } else { memory.kinds.iter().map(|kind| kind.sets).sum() };
    Ok(report)
}
