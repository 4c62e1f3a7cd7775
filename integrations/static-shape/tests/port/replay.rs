//! Serving on the device, with compiles counted by its own compiler rather than by Heedful's cache.

use heedful::{
    DType, Error, Mask, Result, Runtime, Spec,
    backend::Phase,
    bucket::Ladder,
    model::{Layer, Model},
    prefill::Layout,
};
use heedful_benches::{
    replay::{self, Buckets, Options, Report},
    trace::Request,
};
use heedful_static_shape::StaticShape;

fn model(masks: &[Mask], layers: usize) -> Model {
    let layer = |&mask| Layer::new(Spec::new(2, 1, 8, DType::F32), mask);
    Model::new(masks.iter().map(layer).cycle().take(layers)).unwrap()
}

/// Prompts of up to 150 tokens.
fn requests() -> Vec<Request> {
    (1..=12).map(|i| Request::new(1 + i * 53 % 150, 1 + i % 5)).collect()
}

fn options(max_batch_tokens: usize) -> Options {
    // The self-check compiles programs of its own, which are no part of serving.
    Options { max_batch_tokens, dense: true, self_check: false, ..Options::default() }
}

fn with_ladder(step: usize) -> Options {
    let mut options = options(256);
    options.buckets = Buckets::Ladder(Ladder::linear(step, step, 256).unwrap());
    options
}

/// The report, and the pairs that the device was paid for.
fn serve(device: StaticShape, model: &Model, options: &Options) -> Result<(Report, u64)> {
    let runtime = Runtime::new(device);
    let report = replay::run(&runtime, model, &requests(), options, |_| ())?;
    assert_eq!(runtime.device().compiles(), report.programs_compiled);
    assert_eq!(report.compiles_after_warm_up, 0);
    assert!(report.spot_checks > 0);
    Ok((report, runtime.device().pairs_paid()))
}

fn programs(model: &Model, options: &Options) -> u64 {
    serve(StaticShape::new(), model, options).unwrap().0.programs_compiled
}

#[test]
fn thirty_two_layers_compile_as_many_programs_as_one() {
    let count = |masks, layers| programs(&model(masks, layers), &options(128));
    let (causal, mixed) = ([Mask::causal()], [Mask::sliding_window(20), Mask::causal()]);
    assert_eq!(count(&causal, 32), count(&causal, 1));
    // Masks are data, so layers that differ in nothing else share programs too.
    assert_eq!(count(&mixed, 32), count(&mixed, 2));
}

#[test]
fn nothing_compiles_after_warm_up_whatever_the_budget() {
    let prompt_tokens: usize = requests().iter().map(|request| request.prompt_tokens).sum();
    for budget in [1, 7, 97, 129, 1001] {
        for prefill in [None, Some(Layout::Merged), Some(Layout::Padded)] {
            let mut options = options(budget);
            options.prefill = prefill;
            let model = model(&[Mask::causal(), Mask::causal().with_chunk(24)], 2);
            let (report, _) = serve(StaticShape::new(), &model, &options).unwrap();
            assert_eq!(report.prompt_tokens, prompt_tokens as u64, "{budget} {prefill:?}");
        }
    }
}

#[test]
fn the_self_check_passes_on_a_device_that_lacks_windows() {
    let device = StaticShape::new().without_windows(Phase::Prefill).without_windows(Phase::Decode);
    let (model, options) = (model(&[Mask::causal()], 1), Options::default());
    let report = replay::run(&Runtime::new(device), &model, &requests(), &options, |_| ()).unwrap();
    assert_eq!((report.requests, report.compiles_after_warm_up), (requests().len(), 0));
}

#[test]
fn an_encoder_is_served_with_no_cache() {
    let local = Mask::full().with_window_left(8).with_window_right(8);
    let model = model(&[Mask::full(), local], 2);
    let (report, _) = serve(StaticShape::new(), &model, &options(200)).unwrap();
    assert_eq!((report.caches, report.decode_tokens), (0, 0));
}

#[test]
fn more_buckets_mean_more_programs_and_less_padding() {
    let model = model(&[Mask::causal()], 1);
    let run = |step| serve(StaticShape::new(), &model, &with_ladder(step)).unwrap();
    let [(coarse, coarse_pairs), (fine, fine_pairs)] = [256, 16].map(run);
    assert!(fine.bucket_set.buckets().len() > coarse.bucket_set.buckets().len());
    assert!(fine.programs_compiled > coarse.programs_compiled);
    assert!(fine.padding() < coarse.padding() && fine_pairs < coarse_pairs);
}

#[test]
fn a_device_without_windows_serves_only_what_never_reaches_one() {
    let lacking = || StaticShape::new().without_windows(Phase::Decode);
    let longest = requests().iter().map(|r| r.prompt_tokens + r.output_tokens).max().unwrap();
    serve(lacking(), &model(&[Mask::sliding_window(longest)], 1), &options(64)).unwrap();

    let (runtime, narrow) = (Runtime::new(lacking()), model(&[Mask::sliding_window(100)], 1));
    let refusal = replay::run(&runtime, &narrow, &requests(), &options(64), |_| ());
    assert!(matches!(refusal, Err(Error::Unsupported(why)) if why.contains("at most 100")));
    assert_eq!(runtime.device().compiles(), 0);
}
