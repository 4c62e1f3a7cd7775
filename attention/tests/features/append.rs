//! Scales and padding in appends.

use heedful::*;

use crate::{assert_refused, attention};

const NEW: [f32; 4] = [127.0, -1.0, 254.0, 4.0];
const CACHE: [usize; 4] = [1, 2, 2, 2];

/// Appends one token of two heads to slot 1, and gives that slot's elements.
fn append(
    with_scales: impl for<'a> FnOnce(AppendTensors<'a>, &'a mut [f32]) -> Result<AppendTensors<'a>>,
    scales: &mut [f32],
) -> Result<[i8; 4]> {
    let spec = Spec::new(2, 2, 2, DType::F32).paged(2).with_kv_dtype(DType::I8);
    let plan = attention(spec.with_kv_format(KvFormat::Scaled { groups: 1 }))?.plan_append(&[1])?;
    let mut cache = [[0i8; 4]; 2];
    let new = Tensor::from_slice(&NEW, &[1, 2, 2])?;
    let tensors = AppendTensors::new(new, TensorMut::from_slice(cache.as_flattened_mut(), &CACHE)?);
    plan.write(with_scales(tensors, scales)?, None)?;
    Ok(cache[1])
}

fn writable(scales: &mut [f32], shape: [usize; 4]) -> Result<[i8; 4]> {
    append(|tensors, scales| Ok(tensors.scales(TensorMut::from_slice(scales, &shape)?)), scales)
}

fn read_only(scales: &mut [f32], shape: [usize; 4]) -> Result<[i8; 4]> {
    append(|tensors, scales| Ok(tensors.given_scales(Tensor::from_slice(scales, &shape)?)), scales)
}

#[test]
fn a_scale_for_each_token_is_computed_for_each_head_or_over_all() {
    let mut scales = [9.0; 4];
    assert_eq!(writable(&mut scales, [1, 2, 2, 1]), Ok([127, -1, 127, 2]));
    assert_eq!(scales, [9.0, 9.0, 1.0, 2.0]);
    let mut scales = [9.0; 2];
    assert_eq!(writable(&mut scales, [1, 2, 1, 1]), Ok([64, 0, 127, 2]));
    assert_eq!(scales, [9.0, 2.0]);
}

#[test]
fn a_scale_that_tokens_share_is_only_read() {
    let mut scales = [0.5, 4.0];
    assert_eq!(writable(&mut scales, [1, 1, 2, 1]), Ok([127, -2, 64, 1]));
    assert_eq!(read_only(&mut scales, [1, 1, 2, 1]), Ok([127, -2, 64, 1]));
    assert_eq!(scales, [0.5, 4.0]);
}

#[test]
fn scales_that_are_missing_misshapen_or_not_writable_are_refused() {
    assert_refused(append(|tensors, _| Ok(tensors), &mut []), "k_scales is not given");
    assert_refused(writable(&mut [1.0; 3], [1, 3, 1, 1]), "page_size = 2 or 1");
    assert_refused(read_only(&mut [1.0; 2], [1, 2, 1, 1]), "but is read-only");
}

#[test]
fn bad_values_leave_the_keys_unwritten() -> Result<()> {
    let plan = attention(Spec::new(2, 2, 2, DType::F32).paged(2))?.plan_append(&[1])?;
    let new = Tensor::from_slice(&NEW, &[1, 2, 2])?;
    let (mut k_cache, mut v_cache) = ([0.0; 8], [0.0; 8]);
    let keys = AppendTensors::new(new, TensorMut::from_slice(&mut k_cache, &CACHE)?);
    let values = AppendTensors::new(new, TensorMut::from_slice(&mut v_cache, &CACHE)?);
    assert_refused(plan.write(keys, values.scale(0.0)), "v_scale is 0");
    assert_eq!(k_cache, [0.0; 8]);
    Ok(())
}

#[test]
fn only_the_padding_pages_slots_may_repeat_and_they_are_skipped() {
    let attention = attention(Spec::new(1, 1, 1, DType::F32).paged(2)).unwrap();
    assert_refused(attention.plan_append(&[2, 2, 4, 3]), "slot_mapping[0] and slot_mapping[1]");
    let mut plan = attention.plan_append_with_padding(&[2, 2, 4, 3], 1).unwrap();
    let mut cache = [0.0; 6];
    let mut write = |plan: &AppendPlan<Cpu>| {
        let new = Tensor::from_slice(&[1.0, 2.0, 3.0, 4.0], &[4, 1, 1])?;
        plan.write(AppendTensors::new(new, TensorMut::from_slice(&mut cache, &[3, 2, 1, 1])?), None)
    };
    write(&plan).unwrap();
    plan.refill(&[0, 3, 3, -1]).unwrap();
    write(&plan).unwrap();
    assert_eq!(cache, [1.0, 0.0, 0.0, 0.0, 3.0, 0.0]);
    assert_refused(plan.refill(&[2, 2, 4, 4]), "slot_mapping[2] and slot_mapping[3] are both 4");
}
