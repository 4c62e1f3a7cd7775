//! The flash calls against Heedful's f64 reference.

use candle_core::{DType, Device, Result, Tensor, Var};
use heedful::{KvLayout, Mask};
use heedful_candle::*;
use heedful_conformance::{Case, CaseSequence, HostTensor, compare_out};

const CPU: &Device = &Device::Cpu;
const SCALE: f32 = 0.3;
const LENS: [(usize, usize); 4] = [(5, 5), (1, 19), (0, 3), (7, 12)];

fn random(shape: &[usize], seed: u64) -> Tensor {
    let values = HostTensor::random(heedful::DType::F32, shape, seed).unwrap().to_f32();
    Tensor::from_vec(values, shape, CPU).unwrap()
}

fn values(tensor: &Tensor) -> Vec<f32> {
    tensor.to_dtype(DType::F32).unwrap().flatten_all().unwrap().to_vec1().unwrap()
}

fn host(tensor: &Tensor) -> HostTensor {
    HostTensor::from_f32(heedful::DType::F32, tensor.dims(), &values(tensor)).unwrap()
}

fn case(qkv: [&Tensor; 3], lens: &[(usize, usize)], mask: Mask) -> Case {
    let sequences = lens.iter().map(|&(tokens, keys)| CaseSequence::new(tokens, keys));
    let mut case = Case::new(qkv.map(host), sequences.collect());
    (case.mask, case.scale) = (mask, Some(SCALE));
    case
}

fn padded_case([q, k, v]: [&Tensor; 3], mask: Mask) -> Case {
    let lens = vec![(q.dims()[1], k.dims()[1]); q.dims()[0]];
    case([q, k, v].map(|tensor| tensor.flatten_to(1).unwrap()).each_ref(), &lens, mask)
}

#[track_caller]
fn assert_answers(out: Result<Tensor>, case: &Case) {
    let out = out.unwrap();
    let dtype = out.dtype().as_str().parse().unwrap();
    let comparison = compare_out(dtype, &values(&out), &case.reference().unwrap().out);
    assert!(comparison.passed(), "{comparison:?}");
}

#[track_caller]
fn assert_refused(out: Result<Tensor>, message: &str) {
    let error = out.unwrap_err().to_string();
    assert!(error.contains(message), "{error}");
}

fn cumulative(lens: impl IntoIterator<Item = usize>) -> Tensor {
    let ends = lens.into_iter().scan(0, |end, len| {
        *end += len as u32;
        Some(*end)
    });
    Tensor::from_iter([0].into_iter().chain(ends), CPU).unwrap()
}

fn seqlens() -> [Tensor; 2] {
    [cumulative(LENS.map(|lens| lens.0)), cumulative(LENS.map(|lens| lens.1))]
}

fn padded_qkv() -> [Tensor; 3] {
    [random(&[2, 6, 4, 16], 1), random(&[2, 11, 2, 16], 2), random(&[2, 11, 2, 8], 3)]
}

fn with_extras(mut case: Case, slopes: Option<&Tensor>, softcap: Option<f32>) -> Case {
    (case.alibi_slopes, case.softcap) = (slopes.map(host), softcap);
    case
}

#[test]
fn padded_calls_mean_what_flash_attention_does() {
    let [q, k, v] = &padded_qkv();
    let slopes = &Tensor::new(&[0.5f32, 0.25, 0.1, 0.0], CPU).unwrap();
    let case = |mask, slopes, softcap| with_extras(padded_case([q, k, v], mask), slopes, softcap);
    let (left, right, window) =
        (Some(3), Some(2), Mask::full().with_window_left(3).with_window_right(2));

    assert_answers(flash_attn(q, k, v, SCALE, false), &case(Mask::full(), None, None));
    assert_answers(flash_attn(q, k, v, SCALE, true), &case(Mask::causal(), None, None));
    assert_answers(flash_attn_windowed(q, k, v, SCALE, left, right), &case(window, None, None));
    let out = flash_attn_windowed(q, k, v, SCALE, left, Some(0));
    assert_answers(out, &case(Mask::sliding_window(4), None, None));
    let out = flash_attn_alibi(q, k, v, slopes, SCALE, true);
    assert_answers(out, &case(Mask::causal(), Some(slopes), None));
    let out = flash_attn_alibi_windowed(q, k, v, slopes, SCALE, left, right);
    assert_answers(out, &case(window, Some(slopes), None));
    let out = flash_attn_alibi_windowed_softcap(q, k, v, Some(slopes), SCALE, left, right, 1.5);
    assert_answers(out, &case(window, Some(slopes), Some(1.5)));
    let out = flash_attn_alibi_windowed_softcap(q, k, v, None, SCALE, None, None, 0.0);
    assert_answers(out, &case(Mask::full(), None, None));
}

#[test]
fn varlen_calls_mean_what_flash_attention_does() {
    let (q, k, v) = (&random(&[13, 4, 16], 1), &random(&[39, 2, 16], 2), &random(&[39, 2, 16], 3));
    let ([lq, lk], slopes) = (&seqlens(), &Tensor::new(&[0.5f32, 0.25, 0.1, 0.0], CPU).unwrap());
    let case = |mask, slopes, softcap| with_extras(case([q, k, v], &LENS, mask), slopes, softcap);
    let (left, right, window) =
        (Some(3), Some(2), Mask::full().with_window_left(3).with_window_right(2));

    let out = flash_attn_varlen(q, k, v, lq, lk, 7, 19, SCALE, true);
    assert_answers(out, &case(Mask::causal(), None, None));
    let out = flash_attn_varlen_windowed(q, k, v, lq, lk, 7, 19, SCALE, left, right);
    assert_answers(out, &case(window, None, None));
    let out = flash_attn_varlen_alibi(q, k, v, slopes, lq, lk, 7, 19, SCALE, false);
    assert_answers(out, &case(Mask::full(), Some(slopes), None));
    let out = flash_attn_varlen_alibi_windowed(q, k, v, slopes, lq, lk, 7, 19, SCALE, left, right);
    assert_answers(out, &case(window, Some(slopes), None));
    let out = flash_attn_varlen_alibi_windowed_softcap(
        q, k, v, None, lq, lk, 7, 19, SCALE, left, right, 1.5,
    );
    assert_answers(out, &case(window, None, Some(1.5)));
}

const TABLE: [[i32; 4]; 4] = [[8, -1, -1, -1], [3, 0, 7, 5], [-1; 4], [1, 6, 2, -1]];

fn paged(table: [[i32; 4]; 4], ranges: Option<&Tensor>, dtype: DType) -> (Result<Tensor>, Case) {
    let q = random(&[13, 4, 16], 1);
    let [k, v] = [2, 3].map(|seed| random(&[9, 5, 2, 16], seed).to_dtype(dtype).unwrap());
    let mut case = with_extras(case([&q, &k, &v], &LENS, Mask::causal()), None, Some(2.0));
    case.paged = Some(KvLayout::TokenMajor);
    for (sequence, pages) in case.sequences.iter_mut().zip(table) {
        sequence.pages = pages.map(i64::from).into();
    }
    let ([lq, lk], table) = (&seqlens(), &Tensor::new(&table, CPU).unwrap());
    let out = flash_attn_varlen_paged_windowed(
        &q,
        &k,
        &v,
        lq,
        lk,
        table,
        ranges,
        7,
        19,
        SCALE,
        None,
        Some(0),
        5,
        Some(2.0),
    );
    (out, case)
}

#[test]
fn paged_call_takes_any_page_size_and_cache_type() {
    for dtype in [DType::F32, DType::BF16, DType::F8E4M3] {
        let (out, case) = paged(TABLE, None, dtype);
        assert_answers(out, &case);
    }
}

#[test]
fn prefix_ranges_see_themselves_whatever_the_mask() {
    let ranges = [[[1, 4], [0, 0]], [[0, 0]; 2], [[0, 0]; 2], [[3, 7], [9, 99]]];
    let (out, mut case) = paged(TABLE, Some(&Tensor::new(&ranges, CPU).unwrap()), DType::F32);
    let mut visible = Vec::new();
    for ((tokens, keys), ranges) in LENS.into_iter().zip(ranges) {
        for p in (keys - tokens) as i32..keys as i32 {
            let shared =
                |j| ranges.iter().any(|&[a, b]| (a..b).contains(&p) && (a..b).contains(&j));
            visible.extend((0..19).map(|j| u8::from(j <= p || shared(j))));
        }
    }
    case.mask = Mask::full();
    case.mask_tensor = HostTensor::from_bytes(heedful::DType::Bool, &[13, 1, 19], visible).ok();
    assert_answers(out, &case);
}

#[test]
fn strides_and_offsets_are_honoured_in_every_type() -> Result<()> {
    for dtype in [DType::F32, DType::F16, DType::BF16] {
        let fused = random(&[3, 8, 12, 16], 4).to_dtype(dtype)?.narrow(0, 1, 2)?;
        let q = fused.narrow(1, 0, 4)?.narrow(2, 3, 9)?.transpose(1, 2)?;
        let k = fused.narrow(1, 4, 2)?.transpose(1, 2)?;
        let v = random(&[2, 16, 2, 12], 5).to_dtype(dtype)?.transpose(1, 3)?;
        let case = padded_case([&q, &k, &v], Mask::causal());
        assert_answers(flash_attn(&q, &k, &v, SCALE, true), &case);
    }
    Ok(())
}

#[test]
fn a_lent_tensor_keeps_its_strides() -> Result<()> {
    let tensor = random(&[4, 6, 8], 1).narrow(1, 2, 3)?.transpose(0, 1)?;
    assert_eq!(cpu::Lent::new(&tensor).view()?.strides(), [8, 48, 1]);
    Ok(())
}

#[test]
fn a_page_outside_the_cache_is_named() {
    let mut table = TABLE;
    table[1][2] = 9;
    assert_refused(paged(table, None, DType::F32).0, "block_table[1][2] is 9");
}

#[test]
fn bad_shapes_and_lengths_are_errors() -> Result<()> {
    let [q, k, v] = &padded_qkv();
    assert_refused(flash_attn(&q.get(0)?, k, v, SCALE, true), "q has shape [6, 4, 16]");
    assert_refused(flash_attn(&q.narrow(0, 0, 1)?, k, v, SCALE, true), "k has a batch of 2");
    assert_refused(flash_attn(&q.to_dtype(DType::F64)?, k, v, SCALE, true), "F64");

    let (q, k, v, lens) = (&q.get(0)?, &k.get(0)?, &v.get(0)?, &cumulative([3, 3]));
    let varlen = |lk: &Tensor| flash_attn_varlen(q, k, v, lens, lk, 3, 3, SCALE, true);
    assert_refused(varlen(&Tensor::new(&[0u32, 5, 4], CPU)?), "seqlens_k[2] is 4");
    assert_refused(varlen(&cumulative([5, 7])), "ends at token 12, but k has 11");
    assert_refused(varlen(&cumulative([5])), "seqlens_k has 1 sequences");
    Ok(())
}

#[test]
fn asking_for_a_gradient_is_an_error() -> Result<()> {
    let [q, k, v] = &padded_qkv();
    let out = flash_attn(Var::from_tensor(q)?.as_tensor(), k, v, SCALE, true)?;
    assert!(out.sum_all()?.backward().is_err());
    Ok(())
}
