//! What once gave a wrong result with no error now gives the right one, or is refused.

use heedful::{
    AppendTensors, Batch, DType, Inputs, KeyRanges, KvFormat, Mask, Padding, Result, Sequence,
    Spec, Tensor, TensorMut, hal::View,
};

use crate::{assert_near, assert_refused, attention, means_of, scalars};

fn spec() -> Spec {
    Spec::new(1, 1, 1, DType::F32)
}

/// Each output is the mean of the indices of the keys that its token sees.
fn mean_keys(mut batch: Batch, ranges: KeyRanges, mask: Mask) -> Result<Vec<f32>> {
    let spec = spec().with_key_ranges(ranges.most_per_query());
    batch.set_key_ranges(ranges);
    means_of(
        spec,
        &batch,
        mask,
        scalars(&Vec::from_iter((0..batch.shape().keys).map(|key| key as f32))),
    )
}

#[test]
fn spans_see_both_ways_under_the_mask_that_text_has() -> Result<()> {
    let (batch, image) = (Batch::packed([5]), [Vec::from_iter(Some(1..4))]);
    let means = |mask| mean_keys(batch.clone(), KeyRanges::from_spans(&batch, &image)?, mask);
    for causal in [Mask::full(), Mask::causal(), Mask::full().with_window_right(0)] {
        assert_near(&means(causal)?, &[0.0, 1.5, 1.5, 1.5, 2.0], 1e-6);
    }
    assert_near(&means(Mask::sliding_window(2))?, &[0.0, 1.5, 2.0, 2.5, 3.5], 1e-6);
    assert_refused(KeyRanges::from_spans(&Batch::packed([3]), &image), "one step must hold");
    Ok(())
}

#[test]
fn a_window_goes_by_a_drafts_depth_and_alibi_is_refused_on_a_branch() -> Result<()> {
    // After keys 0 to 2, key 3 has the children 4 and 5, and 5 has the child 6.
    let mut batch = Batch::from_iter([Sequence::new(4, 7)]);
    let tree = KeyRanges::from_parents(&batch, &[-1, 0, 0, 2])?;
    let means = mean_keys(batch.clone(), tree.clone(), Mask::sliding_window(3))?;
    assert_near(&means, &[2.0, 3.0, 10.0 / 3.0, 14.0 / 3.0], 1e-5);
    batch.set_key_ranges(tree);
    let with_alibi = attention(spec().with_key_ranges(2).with_alibi())?;
    assert_refused(with_alibi.plan(&batch, Mask::causal()), "new token 2 is on a branch");
    Ok(())
}

#[test]
fn a_mask_that_spans_the_packed_keys_or_a_left_padded_row_is_refused() -> Result<()> {
    let run = |batch: Batch, rows: usize, tokens: usize, width: usize| {
        let x = Tensor::from_slice(&[0.0; 20][..rows * tokens], &[rows, tokens, 1, 1])?;
        let mask = Tensor::new(View::new(&[1; 16][..]), DType::Bool, &[1, 1, width])?;
        let mut out = vec![0.0; rows * tokens];
        let mut plan = attention(spec().with_mask())?.plan(&batch, Mask::full())?;
        plan.run(Inputs::new(x, x, x).mask(mask), TensorMut::from_slice(&mut out, x.shape())?)
    };
    assert_refused(run(Batch::packed([8, 6]), 1, 14, 14), "make it 8 wide");
    assert_refused(run(Batch::padded([8, 6], 10, Padding::Left), 2, 10, 10), "make it 8 wide");
    run(Batch::packed([8, 6]), 1, 14, 8)?;
    run(Batch::padded([8, 6], 10, Padding::Right), 2, 10, 10)
}

#[test]
fn i8_needs_a_scale_and_no_scale_may_be_zero() -> Result<()> {
    let plain = spec().paged(2).with_kv_dtype(DType::I8);
    let (x, stored) = (Tensor::from_slice(&[0.4], &[1, 1, 1])?, &[1, 2, 1, 1]);
    let (ones, zero) = (Tensor::from_slice(&[1i8; 2], stored)?, [0.0]);
    let zero = Tensor::from_slice(&zero, &[1, 1, 1, 1])?;
    let mut batch = Batch::new();
    batch.push_paged(Sequence::new(1, 1), [0]);
    let attend = |spec, inputs: Inputs<'_>| {
        let mut plan = attention(spec)?.plan(&batch, Mask::causal())?;
        plan.run(inputs, TensorMut::from_slice(&mut [0.0], &[1, 1, 1])?)
    };
    let inputs = Inputs::new(x, ones, ones);
    assert_refused(attend(plain, inputs.k_scale(0.5)), "v is stored in i8 with no scale");
    assert_refused(attend(plain, inputs.kv_scales(1.0, 0.0)), "v_scale is 0");
    attend(plain, inputs.kv_scales(1.0, 1.0))?;
    let scaled = plain.with_kv_format(KvFormat::Scaled { groups: 1 });
    assert_refused(attend(scaled, inputs.k_scales(zero).v_scales(zero)), "k_scales[0][0] is 0");

    let mut cache = [7i8; 2];
    let keys = AppendTensors::new(x, TensorMut::from_slice(&mut cache, stored)?);
    assert_refused(attention(plain)?.plan_append(&[0])?.write(keys, None), "state a k_scale");
    let values = AppendTensors::new(x, TensorMut::from_slice(&mut cache, stored)?);
    let append = attention(scaled)?.plan_append(&[0])?;
    assert_refused(append.write(None, values.given_scales(zero)), "v_scales[0][0] is 0");
    assert_eq!(cache, [7; 2]);
    Ok(())
}
