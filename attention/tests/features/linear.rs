//! What `heedful` checks and promises of linear attention, whatever the kernels.

use heedful::{
    AnySpec, Bucket, Cpu, DType, DeviceTensor, Error, Result, Runtime, Spec, Tensor, TensorMut,
    WarmUp, bucket::BucketSet, dynamic::AnyDevice, linear::*,
};

use crate::assert_refused;

const SLOTS: usize = 4;

/// With keys and queries of 1, a state of one number is the sum of its values.
fn summing() -> DeltaSpec {
    DeltaSpec { gate: Gate::None, beta: false, ..DeltaSpec::new(1, 1, 1, 1, DType::F32) }
}

fn plan(batch: &StateBatch) -> Result<DeltaPlan<Cpu>> {
    DeltaRule::new(&Runtime::new(Cpu::builder().threads(1).build()?), summing())?.plan(batch)
}

fn batch<const N: usize>(sequences: [StateSequence; N]) -> StateBatch {
    StateBatch::from_iter(sequences)
}

/// Runs three tokens, whose values are 1, 2 and 4, and gives their outputs.
fn run(
    plan: &mut DeltaPlan<Cpu>,
    states: &mut [f32; SLOTS],
    edit: impl for<'a> FnOnce(DeltaInputs<'a>) -> DeltaInputs<'a>,
) -> Result<[f32; 3]> {
    let (ones, v) = (Tensor::from_slice(&[1.0; 3], &[3, 1, 1])?, [1.0, 2.0, 4.0]);
    let mut out = [0.0; 3];
    plan.run(
        edit(DeltaInputs::new(ones, ones, Tensor::from_slice(&v, &[3, 1, 1])?)),
        TensorMut::from_slice(&mut out, &[3, 1, 1])?,
        TensorMut::from_slice(states, &[SLOTS, 1, 1, 1])?,
    )?;
    Ok(out)
}

#[test]
fn a_rejected_draft_is_undone_by_going_on_from_a_save() -> Result<()> {
    let (mut states, mut drafts) = ([10.0, 0.0, 0.0, 0.0], StateBatch::new());
    drafts.push_saving(StateSequence::fork(3, 0, 3), [(1, 1), (2, 2)]);
    let mut plan = plan(&drafts)?;
    assert_eq!(run(&mut plan, &mut states, |it| it)?, [11.0, 13.0, 17.0]);
    assert_eq!(states, [10.0, 11.0, 13.0, 17.0]);

    plan.refill(&batch([StateSequence::fork(1, 1, 0)]))?;
    assert_eq!(run(&mut plan, &mut states, |it| it)?, [12.0, 0.0, 0.0]);
    assert_eq!(states, [12.0, 11.0, 13.0, 17.0]);
    Ok(())
}

#[test]
fn forks_share_a_slot_and_a_fresh_sequence_reads_none() -> Result<()> {
    let sequences =
        [StateSequence::fork(1, 0, 1), StateSequence::fork(1, 0, 2), StateSequence::fresh(1, 3)];
    let mut states = [10.0, f32::NAN, f32::NAN, f32::NAN];
    run(&mut plan(&batch(sequences))?, &mut states, |it| it)?;
    assert_eq!(states, [10.0, 11.0, 12.0, 4.0]);
    Ok(())
}

#[test]
fn a_second_pool_lets_beams_swap_their_states() -> Result<()> {
    let mut plan = plan(&batch([StateSequence::fork(1, 1, 0), StateSequence::fork(2, 0, 1)]))?;
    let (before, mut states) = (Tensor::from_slice(&[10.0, 20.0], &[2, 1, 1, 1])?, [0.0; SLOTS]);
    run(&mut plan, &mut states, |it| DeltaInputs { initial: Some(before), ..it })?;
    assert_eq!(states, [21.0, 16.0, 0.0, 0.0]);
    Ok(())
}

#[test]
fn a_bad_batch_is_refused_by_name_and_a_plan_keeps_the_one_before() -> Result<()> {
    let new = StateSequence::new;
    let saving = |saves: &[_]| {
        let mut batch = StateBatch::new();
        batch.push_saving(new(3, 0), saves.iter().copied());
        batch
    };
    let mut good = plan(&batch([new(2, 0), new(1, 1)]))?;
    for (bad, why) in [
        (batch([new(1, 2), new(1, 2)]), "state slot 2 is repeated"),
        (saving(&[(1, 0)]), "state slot 0 is repeated"),
        (saving(&[(0, 1)]), "saves its state after 0 tokens"),
        (saving(&[(4, 1)]), "saves its state after 4 tokens"),
        (saving(&[(2, 1), (2, 2)]), "its saves must rise"),
        (batch([new(1, usize::MAX)]), "a pool has at most"),
        (batch([new(usize::MAX, 0), new(1, 1)]), "the number of tokens is"),
        (batch([new(2, 0), new(1, 1).at(0, 1)]), "both have token 1 of row 0"),
        (batch([new(2, 0).at(0, usize::MAX)]), "sequence 0 has 2 tokens from"),
    ] {
        assert_refused(plan(&bad), why);
        assert_refused(good.refill(&bad), why);
    }
    assert_refused(good.refill(&batch([new(100, 0)])), "but the bucket is");
    assert_eq!(run(&mut good, &mut [0.0; SLOTS], |it| it)?, [1.0, 3.0, 4.0]);
    Ok(())
}

#[test]
fn a_layer_that_is_refused_changes_no_state() -> Result<()> {
    type Edit = for<'a> fn(DeltaInputs<'a>) -> DeltaInputs<'a>;
    let (new, fork) = (StateSequence::new, StateSequence::fork);
    let refusals: [(_, Edit, _); 9] = [
        (fork(1, 4, 1), |it| it, "sequence 1 starts from state slot 4, but states has 4 slots"),
        (fork(1, 1, 4), |it| it, "sequence 1 writes state slot 4, but states has 4 slots"),
        (fork(1, 0, 1), |it| it, "sequence 0 writes it in the same step"),
        (new(2, 1), |it| it, "q has shape [3, 1, 1], but must be"),
        (
            new(1, 1),
            |it| DeltaInputs { beta: Some(it.v), ..it },
            "beta was given, but the spec has none",
        ),
        (new(1, 1), |it| DeltaInputs { g: Some(it.v), ..it }, "g was given, but the spec has none"),
        (new(1, 1), |it| DeltaInputs { scale: Some(f32::NAN), ..it }, "scale is NaN"),
        (new(1, 1), |it| DeltaInputs { initial: Some(it.v), ..it }, "initial has"),
        (
            new(1, 1),
            |it| DeltaInputs { v: it.v.narrow(0, 0..2).unwrap(), ..it },
            "v has shape [2, 1, 1]",
        ),
    ];
    for (second, edit, why) in refusals {
        let mut states = [5.0; SLOTS];
        assert_refused(run(&mut plan(&batch([new(2, 0), second]))?, &mut states, edit), why);
        assert_eq!(states, [5.0; SLOTS], "{why}");
    }
    Ok(())
}

#[test]
fn a_bad_spec_is_refused_by_name() {
    for (spec, why) in [
        (DeltaSpec { k_heads: 0, ..summing() }, "k_heads is 0"),
        (DeltaSpec { k_heads: 2, v_heads: 3, ..summing() }, "must be a multiple of k_heads"),
        (DeltaSpec { k_dim: 257, ..summing() }, "k_dim is 257, but must be from 1 to 256"),
        (DeltaSpec { v_dim: 0, ..summing() }, "v_dim is 0"),
        (DeltaSpec { dtype: DType::I8, ..summing() }, "dtype is i8"),
    ] {
        assert_refused(check_spec(&spec), why);
    }
    assert_refused(check_spec(&ConvSpec::new(8, 0, DType::F32)), "width is 0");
    assert_refused(check_spec(&ConvSpec::new(0, 4, DType::F32)), "channels is 0");
}

#[test]
fn nothing_compiles_after_a_hybrid_models_warm_up() -> Result<()> {
    let runtime = Runtime::new(AnyDevice::new(Cpu::builder().threads(1).build()?));
    let (conv, buckets) =
        (ConvSpec::new(3, 4, DType::F32), BucketSet::builder(Bucket::new(4, 64, 64, 64)).build()?);
    let layers: [AnySpec; 3] =
        [conv.into(), summing().into(), Spec::new(2, 1, 8, DType::F32).into()];
    runtime.warm_up(layers.repeat(8), &buckets, WarmUp::new())?;
    let compiled = runtime.stats().misses;

    let device = runtime.device();
    for tokens in [1, 5, 64] {
        let step = batch([StateSequence::stateless(tokens)]);
        CausalConv::new(&runtime, conv)?.with_buckets(&buckets)?.plan(&step)?;
        let mut plan = DeltaRule::new(&runtime, summing())?.with_buckets(&buckets)?.plan(&step)?;
        let x = DeviceTensor::from_f32(device, DType::F32, &[tokens, 1, 1], &vec![1.0; tokens])?;
        let mut out = DeviceTensor::zeros(device, DType::F32, &[tokens, 1, 1])?;
        plan.run(DeltaInputs::new(x.view(), x.view(), x.view()), out.view_mut(), None)?;
        assert_eq!(out.to_f32(device)?[tokens - 1], tokens as f32);
    }
    assert_eq!((runtime.stats().misses, runtime.compiles_after_warm_up()), (compiled, 0));

    let late =
        DeltaRule::new(&runtime, DeltaSpec { k_dim: 2, ..summing() })?.plan(&StateBatch::new());
    assert!(matches!(late, Err(Error::CompileAfterWarmUp(why)) if why.contains("spec.k_dim is 2")));
    Ok(())
}
