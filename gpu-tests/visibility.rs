//! What a row sees, in each kernel and on each of its paths. Both devices' tests include this.

use heedful::{Backend, DType, KvFormat, Mask, Runtime, Spec};
use heedful_conformance::{Case, HostTensor};

use crate::Outcome;

/// A prefill, a decode that is split, and a few tokens.
const LENS: [(usize, usize); 3] = [(70, 70), (1, 600), (3, 40)];

pub fn a_value_reaches_just_the_rows_that_see_it<D: Backend>(runtime: &Runtime<D>) -> Outcome {
    let [half, single] = [DType::F16, DType::F32].map(|dtype| Spec::new(2, 1, 64, dtype));
    let scaled = |spec: Spec, groups| {
        spec.with_kv_dtype(DType::I8).with_kv_format(KvFormat::Scaled { groups })
    };
    for spec in [
        half.with_invariant(),
        half.with_mask().with_bias().with_key_ranges(3),
        half.with_key_lists(40, 2).with_kv_dtype(DType::F8E5M2),
        Spec::new(2, 1, 64, DType::BF16).with_kv_format(KvFormat::Q8_0).with_mask(),
        scaled(half, 2),
        scaled(single, 1).with_mask(),
    ] {
        let mask = if spec.key_ranges.is_some() { Mask::full() } else { Mask::causal() };
        let mut case = Case::random(spec, mask, &LENS, 1)?;
        let clean = case.run(runtime)?.out;
        let values = [f32::INFINITY, f32::NEG_INFINITY, f32::NAN].into_iter().cycle();
        for (key, value) in [41, 50, 63, 69, 400, 708, 709].into_iter().zip(values) {
            spoil(&mut case, key, value)?;
        }
        let case = case.with_reference()?;
        case.verify(runtime).map_err(|error| format!("{spec:?}: {error}"))?;

        let (found, clean) = (case.run(runtime)?.out.to_f32(), clean.to_f32());
        let rows = found.chunks(spec.v_head_dim).zip(clean.chunks(spec.v_head_dim));
        let (healthy, spoiled): (Vec<_>, Vec<_>) =
            rows.partition(|(row, _)| row.iter().all(|value| value.is_finite()));
        assert!(!healthy.is_empty() && !spoiled.is_empty(), "{spec:?} shows nothing");
        assert!(healthy.iter().all(|(row, clean)| row == clean), "{spec:?} changes a bit");
    }
    Ok(())
}

/// Puts `value` in a key's first scale in V, or else in its first element.
fn spoil(case: &mut Case, key: usize, value: f32) -> Outcome {
    let tensor = case.v_scales.as_mut().unwrap_or(&mut case.v);
    let dtype = if tensor.dtype() == DType::U8 { DType::F16 } else { tensor.dtype() };
    let stored = match dtype {
        // This is the high byte of an f16, and encoding would saturate.
        DType::F8E5M2 => DType::F16.encode_all(&[value]).split_off(1),
        _ => dtype.encode_all(&[value]),
    };
    let mut bytes = tensor.bytes().to_vec();
    let start = key * bytes.len() / tensor.shape()[0];
    bytes[start..][..stored.len()].copy_from_slice(&stored);
    *tensor = HostTensor::from_bytes(tensor.dtype(), tensor.shape(), bytes)?;
    Ok(())
}

pub fn a_repeated_entry_of_a_key_list_counts_once<D: Backend>(runtime: &Runtime<D>) -> Outcome {
    // More keys than one pass over the values serves, and more entries than one split.
    const KEYS: usize = 300_000;
    const ENTRIES: usize = 700;
    let mut rng = fastrand::Rng::with_seed(2);
    let spec = Spec::new(2, 2, 8, DType::F16).with_key_lists(ENTRIES, 1);
    let mut case = Case::random(spec, Mask::causal(), &[(3, KEYS)], 3)?;
    for heads in [1, 2] {
        let mut list = |index: usize| match index % 3 {
            0 => Vec::from_iter((0..ENTRIES as i32).map(|place| 421 * place)),
            1 => Vec::from_iter((0..ENTRIES as i32).map(|place| 299_000 - place.min(40))),
            _ => Vec::from_iter((0..ENTRIES).map(|_| 997 * rng.i32(-9..310))),
        };
        let lists = Vec::from_iter((0..3 * heads).map(&mut list));
        let first_only = |list: &Vec<i32>| {
            let entry = |(place, &entry)| if list[..place].contains(&entry) { -1 } else { entry };
            Vec::from_iter(list.iter().enumerate().map(entry))
        };
        let sets = Vec::from_iter(lists.iter().flat_map(first_only));
        case.key_indices = Some(HostTensor::from_i32(&[3, heads, ENTRIES], &sets)?);
        let expected = case.run(runtime)?;
        assert!(case.spot_check(&expected.out.to_f32(), 2)?.passed());
        case.key_indices = Some(HostTensor::from_i32(&[3, heads, ENTRIES], &lists.concat())?);
        assert!(case.run(runtime)? == expected, "a repeat changes a bit");
    }
    Ok(())
}
