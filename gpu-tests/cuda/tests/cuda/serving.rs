//! Warm-up and its self-check, and a trace that is served after them.

use heedful::{
    Bucket, DType, Error, Mask, Runtime, Spec, WarmUp,
    bucket::BucketSet,
    hal::cuda::Cuda,
    model::{Layer, Model},
};
use heedful_benches::{replay, trace::Request};

use crate::{Outcome, edited::Edited, runtime};

fn spec() -> Spec {
    Spec::new(4, 2, 32, DType::BF16)
}

pub fn a_replay_compiles_for_buckets_and_never_after_warm_up() -> Outcome {
    let dir = tempfile::tempdir()?;
    let start = |layers: usize, buckets: Vec<Bucket>, static_shapes| -> Outcome<[u64; 2]> {
        let runtime = Runtime::new(
            Cuda::builder().cache_dir(dir.path()).static_shapes(static_shapes).build()?,
        );
        let options = replay::Options {
            buckets: replay::Buckets::Listed(buckets),
            max_batch_tokens: 48,
            self_check: false,
            ..replay::Options::default()
        };
        let model = Model::new(vec![Layer::new(spec(), Mask::sliding_window(40)); layers])?;
        let requests =
            [(70, 4), (5, 6), (20, 2)].map(|(prompt, output)| Request::new(prompt, output));
        let report = replay::run(&runtime, &model, &requests, &options, |_| ())?;
        assert_eq!(report.compiles_after_warm_up, 0);
        Ok([report.programs_compiled, report.disk_hits])
    };
    let [programs, _] = start(1, Vec::new(), false)?;
    // A second start finds every program on disk, and more layers or buckets need no more of them.
    let small = vec![Bucket::new(1, 16, 16, 32)];
    assert_eq!(start(32, small.clone(), false)?, [programs, programs]);
    assert!(start(1, small, true)?[0] > programs);
    Ok(())
}

pub fn the_self_check_passes_a_sound_compiler_and_catches_a_faulty_one() -> Outcome {
    let (specs, buckets) =
        ([spec().paged(16)], BucketSet::builder(Bucket::new(1, 1, 1, 16)).build()?);
    runtime()?.warm_up(specs, &buckets, WarmUp::new())?;
    let faulty = Runtime::new(Edited::replacing(".sum += score;", ".sum = score;")?);
    let verdict = faulty.warm_up(specs, &buckets, WarmUp::new());
    assert!(matches!(verdict, Err(Error::SelfCheck(_))), "{verdict:?}");
    Ok(())
}
