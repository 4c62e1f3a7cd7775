//! A sum over millions of keys holds the tolerance, up to the limit on a sequence's length.

use heedful::{DType, KvLayout, Mask, Result, Runtime, limits::MAX_KEYS};
use heedful_conformance::{Case, CaseSequence, HostTensor, compare_lse, compare_out};

const PAGE_SIZE: usize = 1 << 14;

/// The first key scores `peak`, and the others, whose scores have variance 1, each add less to the
/// sum than f32 could hold beside it. Together they add far more than the tolerance.
///
/// The last two of `tokens` queries see every key. A chunk's edge hides all from the others, which
/// makes the step a long prefill at the cost of two rows.
fn holds(tokens: usize, keys: usize, peak: f32) -> Result<()> {
    let shape = [2, PAGE_SIZE, 1, 1];
    let mut k = HostTensor::random(DType::F32, &shape, 1)?.to_f32();
    k[0] = peak;
    let weight = |page: &[f32]| page.iter().map(|&score| f64::from(score).exp()).sum::<f64>();
    let (first_page, other_page) = k.split_at(PAGE_SIZE);
    let sum = weight(first_page) + (keys / PAGE_SIZE - 1) as f64 * weight(other_page);
    let expected_out = 3.0 - 4.0 * weight(&[peak]) / sum;

    let k = HostTensor::from_f32(DType::F32, &shape, &k)?;
    let v = HostTensor::from_fn(DType::F32, &shape, |key| if key == 0 { -1.0 } else { 3.0 })?;
    let q = HostTensor::from_fn(DType::F32, &[tokens, 1, 1], |_| 1.0)?;

    // Every page but the first is the same one, so the cache stays small.
    let pages = (0..keys / PAGE_SIZE).map(|column| column.min(1) as i64).collect();
    let q_offset = Some(2 - tokens as i64);
    let sequence = CaseSequence { pages, q_offset, ..CaseSequence::new(tokens, keys) };
    let mut case = Case::new([q, k, v], vec![sequence]);
    (case.paged, case.mask) = (Some(KvLayout::TokenMajor), Mask::full().with_chunk(keys));

    let (results, last) = (case.run(&Runtime::cpu()?)?, tokens - 1);
    let out = compare_out(DType::F32, &results.out.to_f32()[last..], &[expected_out]);
    let lse = compare_lse(DType::F32, &results.lse.to_f32()[last..], &[sum.ln()]);
    assert!(out.passed() && lse.passed(), "{tokens} tokens on {keys} keys. out: {out}; lse: {lse}");
    Ok(())
}

#[test]
fn prefill_keeps_a_tail_that_is_small_beside_one_key() -> Result<()> {
    holds(1 << 14, 1 << 20, 22.5)?;
    holds(1 << 14, MAX_KEYS, 25.0)
}

#[test]
fn decode_keeps_a_tail_that_is_small_beside_one_key() -> Result<()> {
    holds(1, MAX_KEYS, 25.0)
}
