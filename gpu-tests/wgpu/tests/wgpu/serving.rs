//! Warm-up, its self-check, and what a step may cost after it.

use heedful::{
    Attention, Batch, Bucket, DType, DeviceTensor, Error, KvCache, KvLayout, Mask, Runtime,
    Sequence, Spec, WarmUp,
    bucket::BucketSet,
    hal::wgpu::Wgpu,
    model::{Layer, Model},
};
use heedful_benches::{
    replay::{self, Buckets, Options},
    trace::Request,
};

use crate::{Outcome, devices, watched::Watched};

fn spec() -> Spec {
    Spec::new(2, 1, 16, DType::F32)
}

pub fn programs_never_follow_layers_and_follow_buckets_only_if_static() -> Outcome {
    let programs = |is_static, layers: usize, buckets: &[Bucket]| -> Outcome<u64> {
        let model = Model::new(vec![Layer::new(spec(), Mask::causal()); layers])?;
        let buckets = Buckets::Listed(buckets.into());
        let options =
            Options { buckets, max_batch_tokens: 37, self_check: false, ..Options::default() };
        let requests = [Request::new(50, 3), Request::new(9, 4)];
        let runtime =
            devices::runtime(Wgpu::builder().with_env()?.static_shapes(is_static).build()?);
        let report = replay::run(&runtime, &model, &requests, &options, |_| ())?;
        assert_eq!(report.compiles_after_warm_up, 0);
        Ok(report.programs_compiled)
    };
    let one_more = [Bucket::new(1, 16, 16, 64)];
    let for_one_layer = programs(true, 1, &[])?;
    assert_eq!(programs(true, 32, &[])?, for_one_layer);
    assert!(programs(true, 1, &one_more)? > for_one_layer);
    assert_eq!(programs(false, 1, &one_more)?, programs(false, 1, &[])?);
    Ok(())
}

pub fn a_run_only_queues_launches() -> Outcome {
    let runtime = devices::runtime(Watched::new(devices::best()?, |word| word));
    let (device, attention) = (runtime.device(), Attention::new(&runtime, spec().paged(16))?);
    let mut batch = Batch::new();
    batch.push_paged(Sequence::new(1, 20), [0, 1]);
    batch.push_paged(Sequence::new(3, 3), [2]);
    let (mut plan, append) =
        (attention.plan(&batch, Mask::causal())?, attention.plan_append(&[19, 32, 33, 34])?);
    let mut cache = KvCache::new(&attention, 3, KvLayout::TokenMajor)?;
    let zeros = |heads| DeviceTensor::zeros(device, DType::F32, &[4, heads, 16]);
    let (q, kv, mut out) = (zeros(2)?, zeros(1)?, zeros(2)?);

    let before = device.other_calls();
    cache.append(&append, kv.view(), kv.view())?;
    plan.run(cache.inputs(q.view())?, out.view_mut())?;
    assert_eq!(device.other_calls(), before);
    Ok(())
}

/// The message of the self-check that a device with `fault` fails.
fn failed_self_check(fault: fn(u32) -> u32) -> Outcome<String> {
    let runtime = Runtime::new(Watched::new(devices::best()?, fault));
    let buckets = BucketSet::builder(Bucket::new(1, 1, 1, 16)).build()?;
    match runtime.warm_up([spec().paged(16)], &buckets, WarmUp::new()) {
        Err(Error::SelfCheck(message)) if runtime.stats().misses == 0 => Ok(message),
        other => Err(format!("the warm-up gave {other:?} and {:?}", runtime.stats()).into()),
    }
}

pub fn the_self_check_catches_a_driver_that_cuts_loops_short() -> Outcome {
    let message = failed_self_check(|word| if word == 70_000 { 65_535 } else { word })?;
    assert!(message.contains("after a loop of 70000 turns"), "{message}");
    Ok(())
}

pub fn the_self_check_catches_wrong_attention() -> Outcome {
    let scale_is_off = |word| if word == 0.25f32.to_bits() { 0.251f32.to_bits() } else { word };
    let message = failed_self_check(scale_is_off)?;
    assert!(message.contains("attention's out["), "{message}");
    Ok(())
}
