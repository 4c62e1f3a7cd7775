//! What holds of the CPU's linear attention.

use heedful::{
    DType, Result, SimdLevel,
    linear::{ConvSpec, DeltaSpec, Gate, HeadMap, StateOrder},
};
use heedful_conformance::{
    AnyCase, HostTensor, Suite,
    linear::{DeltaTensors, LinearCase, LinearTensors},
};

use crate::cpu;

pub fn linear_attention_passes_the_suite(level: SimdLevel) -> Result<()> {
    let suite = Suite::new().only("linear attention").cases(40).cases_per_spec(8).seed(1);
    let report = suite.run(&cpu(level, 2)?)?;
    assert!(report.conforms(), "{report}");
    Ok(())
}

/// With more threads than heads, each takes some of a head's columns.
pub fn a_states_bits_do_not_depend_on_the_thread_count(level: SimdLevel) -> Result<()> {
    let delta = DeltaSpec::new(1, 1, 200, 250, DType::F32);
    let kda = DeltaSpec { gate: Gate::Channel, state_order: StateOrder::ValueMajor, ..delta };
    let specs =
        [delta.into(), kda.into(), heedful::AnySpec::from(ConvSpec::new(3000, 4, DType::F32))];
    let (one, many) = (cpu(level, 1)?, cpu(level, 7)?);
    for case in Suite::new().specs(specs).cases(6).cases_per_spec(1).cases_for(&one)? {
        let AnyCase::Linear(case) = case? else { panic!("the specs are linear") };
        assert!(case.run(&one)? == case.run(&many)?, "{case:?}");
    }
    Ok(())
}

/// Nothing is added to the state, so it decays through the range where arithmetic is slow.
pub fn a_decaying_state_never_holds_a_subnormal(level: SimdLevel) -> Result<()> {
    let filled = |shape: &[usize], value| HostTensor::from_fn(DType::F32, shape, |_| value);
    let (ones, zeros) = (filled(&[95, 1, 1], 1.0)?, filled(&[95, 1, 1], 0.0)?);
    let layer = LinearTensors::Delta(DeltaTensors {
        q: ones.clone(),
        k: ones,
        v: zeros,
        g: Some(filled(&[95, 1, 1], -1.0)?),
        beta: None,
        scale: None,
        normalize_qk: false,
        head_map: HeadMap::Grouped,
    });
    let case =
        LinearCase { state: Some(filled(&[1, 1, 1, 1], 1.0)?), ..LinearCase::new(layer, vec![95]) };
    let [out, state] = case.run(&cpu(level, 1)?)?.map(|result| result.to_f32());
    assert!(out[80] > 0.0 && state == [0.0] && !out.iter().any(|x| x.is_subnormal()), "{out:?}");
    Ok(())
}

/// A decode has kernels of its own, which work on the state where it lies.
pub fn a_decode_has_the_bits_of_a_prompts_token(level: SimdLevel) -> Result<()> {
    let plain = DeltaSpec::new(1, 2, 48, 64, DType::F32);
    let others = [DeltaSpec { gate: Gate::Channel, ..plain }, DeltaSpec { beta: false, ..plain }];
    let orders = [StateOrder::KeyMajor, StateOrder::ValueMajor];
    let specs = orders.map(|state_order| others.map(|spec| DeltaSpec { state_order, ..spec }));
    let suite =
        Suite::new().specs(specs.concat()).only("linear check: cuts").only("linear: prompt");
    let report = suite.cases(12).cases_per_spec(1).run(&cpu(level, 1)?)?;
    assert!(report.conforms(), "{report}");
    Ok(())
}
