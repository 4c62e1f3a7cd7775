//! The reference against answers that can be worked out on paper.

use heedful::{DType, KvFormat, Mask, Spec};
use heedful_conformance::{Case, CaseSequence, HostTensor};

use crate::tensor;

/// Q is 0 and `V[j] = j`, so each row is the mean of the indices that it sees.
fn probe(tokens: usize, keys: usize, mask: Mask) -> Case {
    let indices = HostTensor::from_fn(DType::F32, &[keys, 1, 1], |key| key as f32).unwrap();
    let q = tensor(&[tokens, 1, 1], &vec![0.0; tokens]);
    let mut case = Case::new([q, indices.clone(), indices], vec![CaseSequence::new(tokens, keys)]);
    case.mask = mask;
    case
}

#[track_caller]
fn assert_near(actual: &[f64], expected: &[f64]) {
    let near = |(a, e): (&f64, &f64)| a == e || (a - e).abs() < 1e-12;
    let all_near = actual.len() == expected.len() && actual.iter().zip(expected).all(near);
    assert!(all_near, "{actual:?} is not {expected:?}");
}

#[test]
fn each_mask_shows_the_keys_that_its_rule_names() {
    for (mask, means) in [
        (Mask::full(), [3.5, 3.5, 3.5]),
        (Mask::causal(), [2.5, 3.0, 3.5]),
        (Mask::sliding_window(4), [3.5, 4.5, 5.5]),
        (Mask::full().with_window_left(2).with_window_right(1), [4.5, 5.5, 6.0]),
        (Mask::causal().with_chunk(3), [4.0, 6.0, 6.5]),
    ] {
        assert_near(&probe(3, 8, mask).reference().unwrap().out, &means);
    }
}

#[test]
fn chunks_are_cut_by_floor_at_negative_positions() {
    let mut case = probe(1, 6, Mask::full().with_chunk(4));
    (case.sequences[0].k_offset, case.sequences[0].q_offset) = (-3, Some(-1));
    assert_near(&case.reference().unwrap().out, &[1.0]);
}

#[test]
fn a_row_with_no_key_gives_zero_and_the_sink_or_minus_infinity() {
    let mut case = probe(3, 2, Mask::causal());
    assert_near(&case.reference().unwrap().lse, &[f64::NEG_INFINITY, 0.0, 2f64.ln()]);
    case.sinks = Some(tensor(&[1], &[0.0]));
    let reference = case.reference().unwrap();
    assert_near(&reference.lse, &[0.0, 2f64.ln(), 3f64.ln()]);
    assert_near(&reference.out, &[0.0, 0.0, 1.0 / 3.0]);
}

#[test]
fn a_score_is_scaled_then_capped_then_sloped_then_biased() {
    let mut case = probe(1, 3, Mask::full());
    case.q = tensor(&[1, 1, 1], &[3.0]);
    (case.scale, case.k_scale, case.v_scale, case.softcap) = (Some(0.5), 4.0, 7.0, Some(2.0));
    case.alibi_slopes = Some(tensor(&[1], &[0.25]));
    case.bias = Some(tensor(&[1, 1, 3], &[f32::NEG_INFINITY, 5.0, 0.0]));
    case.mask_tensor =
        Some(HostTensor::from_bytes(DType::Bool, &[1, 1, 3], vec![1, 1, 0]).unwrap());
    let reference = case.reference().unwrap();
    assert_near(&reference.lse, &[2.0 * 3f64.tanh() - 0.25 + 5.0]);
    assert_near(&reference.out, &[7.0]);
}

#[test]
fn a_bias_that_swallows_every_score_gives_the_mean() {
    let mut case = probe(1, 4, Mask::full());
    case.bias = Some(tensor(&[1, 1, 4], &[f32::MIN; 4]));
    assert_near(&case.reference().unwrap().out, &[1.5]);
}

#[test]
fn a_key_passes_if_any_range_holds_it_and_the_mask_shows_it() {
    let mut case = probe(3, 8, Mask::causal());
    let ranges = [[4, 99, 0, 1], [3, 3, 6, 2], [1, 4, 2, 3]];
    case.key_ranges = Some(HostTensor::from_i32(&[3, 2, 2], ranges.as_flattened()).unwrap());
    assert_near(&case.reference().unwrap().out, &[3.0, 0.0, 2.0]);
}

#[test]
fn a_list_names_blocks_and_entries_outside_the_sequence_name_nothing() {
    let mut case = probe(2, 8, Mask::causal());
    case.key_indices = Some(HostTensor::from_i32(&[2, 1, 3], &[2, -1, 0, 3, 2, i32::MAX]).unwrap());
    case.index_block = 3;
    assert_near(&case.reference().unwrap().out, &[2.25, 6.5]);
}

#[test]
fn blocks_and_scales_give_their_exact_values() {
    let mut case = probe(1, 1, Mask::full());
    // `d` is 0.5 in both blocks.
    let block = |quants: &[u8]| {
        let bytes = [&[0x00, 0x38], quants].concat();
        HostTensor::from_bytes(DType::U8, &[1, 1, bytes.len()], bytes).unwrap()
    };
    (case.v, case.v_format) = (block(&[0xFD; 32]), KvFormat::Q8_0);
    assert_near(&case.reference().unwrap().out, &[-1.5; 32]);
    (case.v, case.v_format) = (block(&[0xB1; 16]), KvFormat::Q4_0);
    assert_near(&case.reference().unwrap().out, [[-3.5; 16], [1.5; 16]].as_flattened());

    case.v = HostTensor::from_f32(DType::I8, &[1, 1, 4], &[1.0, -2.0, 3.0, -4.0]).unwrap();
    (case.v_format, case.v_scale) = (KvFormat::Elements, 3.0);
    case.v_scales = Some(tensor(&[1, 1, 2], &[0.5, 2.0]));
    assert_near(&case.reference().unwrap().out, &[1.5, -3.0, 18.0, -24.0]);
}

#[test]
fn a_spot_check_finds_a_wrong_row_and_says_where() {
    let spec = Spec::new(4, 2, 8, DType::F32).paged(4);
    let case = Case::random(spec, Mask::causal(), &[(9, 20), (0, 3), (1, 7)], 1).unwrap();
    let mut out: Vec<_> = case.reference().unwrap().out.iter().map(|&x| x as f32).collect();
    assert!(case.spot_check(&out, 5).unwrap().passed());
    let index = out.len() - 3;
    out[index] += 0.01;
    let comparison = case.spot_check(&out, 5).unwrap();
    assert_eq!((comparison.passed(), comparison.index), (false, index));
    assert!(case.reference_rows(&[(10, 0)]).is_err());
}
