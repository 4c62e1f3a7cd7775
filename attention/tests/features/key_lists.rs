//! The shapes that key lists may have.

use heedful::{limits::MAX_LISTED_KEYS, *};

use crate::{assert_near, assert_refused, attention};

/// One query over eight keys whose values are their indices, in two heads.
fn mean_of_listed(
    spec: Spec,
    indices: &[i32],
    shape: &[usize],
    index_block: usize,
) -> Result<[f32; 2]> {
    let values = Vec::from_iter((0..16).map(|i| (i / 2) as f32));
    let (q, kv) =
        (Tensor::from_slice(&[0.0; 2], &[1, 2, 1])?, Tensor::from_slice(&values, &[8, 2, 1])?);
    let inputs = Inputs::new(q, kv, kv)
        .key_indices(Tensor::from_slice(indices, shape)?)
        .index_block(index_block);
    let mut plan =
        attention(spec)?.plan(&Batch::from_iter([Sequence::new(1, 8)]), Mask::causal())?;
    let mut out = [0.0; 2];
    plan.run(inputs, TensorMut::from_slice(&mut out, &[1, 2, 1])?)?;
    Ok(out)
}

fn spec() -> Spec {
    Spec::new(2, 2, 1, DType::F32)
}

#[test]
fn a_list_serves_one_head_or_all_and_may_be_shorter_than_the_specs() {
    let mean = |indices: &[i32], shape| {
        mean_of_listed(spec().with_key_lists(4, 2), indices, shape, 2).unwrap()
    };
    assert_near(&mean(&[3, -1, 0, i32::MAX], &[1, 1, 4]), &[3.5, 3.5], 1e-6);
    assert_near(&mean(&[1, 2], &[1, 2, 1]), &[2.5, 4.5], 1e-6);
    assert_near(&mean(&[], &[1, 1, 0]), &[0.0, 0.0], 0.0);
}

#[test]
fn a_list_that_does_not_fit_the_spec_is_refused_by_name() {
    let lists = spec().with_key_lists(2, 1);
    assert_refused(
        mean_of_listed(spec(), &[0], &[1, 1, 1], 1),
        "the spec lacks Spec::with_key_lists",
    );
    assert_refused(mean_of_listed(lists, &[0; 3], &[1, 1, 3], 1), "entries <= 2]");
    assert_refused(mean_of_listed(lists, &[0; 3], &[1, 3, 1], 1), "kv_heads = 2 or 1");
    assert_refused(mean_of_listed(lists, &[0; 2], &[2, 1, 1], 1), "tokens = 1");
    assert_refused(
        mean_of_listed(lists, &[0], &[1, 1, 1], 4),
        "index_block is 4, but the spec's is 1",
    );
    assert_refused(attention(spec().with_key_lists(1, 0)), "index_block is 0");
    assert_refused(attention(spec().with_key_lists(MAX_LISTED_KEYS / 64 + 1, 64)), "key_indices");
}
