//! Offsets past 32 bits. The buffers are mapped lazily, so only the pages in use take memory.

#![cfg(target_pointer_width = "64")]

use heedful::{
    AppendTensors, Attention, Batch, DType, Device, DeviceTensor, Inputs, KvLayout, Mask, Result,
    Runtime, Sequence, Spec, Tensor, TensorMut,
    hal::{View, ViewMut},
};
use heedful_conformance::{Case, compare_out};

const FOUR_GIB: usize = 1 << 32;

/// Appends a sequence to a cache's last pages, and attends to it as decode and as prefill.
fn last_pages_serve(spec: Spec, pages: usize, layout: KvLayout) -> Result<()> {
    let (runtime, page_size, keys) = (Runtime::cpu()?, spec.page_size.unwrap(), 40usize);
    let (attention, device) = (Attention::new(&runtime, spec)?, runtime.device());
    let table: Vec<_> = (0..pages as i64).rev().take(keys.div_ceil(page_size)).collect();
    let slot = |key: usize| table[key / page_size] * page_size as i64 + (key % page_size) as i64;
    let append = attention.plan_append(&(0..keys).map(slot).collect::<Vec<_>>())?;
    let page_bytes = page_size * spec.kv_heads * spec.head_dim * spec.dtype.size();
    let shape = match layout {
        KvLayout::HeadMajor => [pages, spec.kv_heads, page_size, spec.head_dim],
        _ => [pages, page_size, spec.kv_heads, spec.head_dim],
    };
    let mut memory = device.alloc(pages * page_bytes)?;

    for tokens in [1, keys] {
        let mut unpaged = spec;
        unpaged.page_size = None;
        let mut case = Case::random(unpaged, Mask::causal(), &[(tokens, keys)], 0)?;
        // One cache serves as both, which halves the address space needed.
        case.v = case.k.clone();
        let (q, k) = (case.q.upload(device)?, case.k.upload(device)?);
        let cache = TensorMut::new(ViewMut::new(&mut *memory), spec.dtype, &shape)?;
        append.write(AppendTensors::new(k.view(), layout.as_token_major(cache)?), None)?;
        // An append and a read that wrapped alike would agree, so look at the memory itself.
        let first_key = &case.k.bytes()[..spec.head_dim * spec.dtype.size()];
        assert!(memory[(pages - 1) * page_bytes..].starts_with(first_key));

        let cache = layout.as_token_major(Tensor::new(View::new(&*memory), spec.dtype, &shape)?)?;
        let inputs = Inputs::new(q.view(), cache, cache);
        let mut batch = Batch::new();
        batch.push_paged(Sequence::new(tokens, keys), table.iter().copied());
        let mut out = DeviceTensor::zeros(device, spec.dtype, case.q.shape())?;
        attention.plan(&batch, case.mask)?.run(inputs, out.view_mut())?;
        let comparison = compare_out(spec.dtype, &out.to_f32(device)?, &case.reference()?.out);
        assert!(comparison.passed(), "{comparison}");
    }
    Ok(())
}

#[test]
fn a_cache_beyond_4_gib_is_written_and_read() -> Result<()> {
    let spec = Spec::new(4, 2, 64, DType::F16).paged(16);
    let pages = FOUR_GIB / (16 * 2 * 64 * 2) + 2;
    last_pages_serve(spec, pages, KvLayout::TokenMajor)?;
    last_pages_serve(spec, pages, KvLayout::HeadMajor)
}

#[test]
fn the_largest_page_id_is_written_and_read() -> Result<()> {
    last_pages_serve(Spec::new(4, 1, 1, DType::F16).paged(1), 1 << 31, KvLayout::TokenMajor)
}

#[test]
fn padded_rows_beyond_4_gib_are_read_and_written() -> Result<()> {
    let (runtime, spec, len) = (Runtime::cpu()?, Spec::new(2, 2, 8, DType::F32), 20);
    let mut case = Case::random(spec, Mask::causal(), &[(len, len)], 0)?;
    (case.k, case.v) = (case.q.clone(), case.q.clone());
    let (bytes, second_row) = (case.q.bytes().len(), FOUR_GIB + 4096);
    let alloc = || runtime.device().alloc(second_row + bytes);
    let (mut inputs, mut outputs) = (alloc()?, alloc()?);
    inputs[second_row..].copy_from_slice(case.q.bytes());

    let (shape, strides) = ([2, len, 2, 8], [second_row / 4, 16, 8, 1]);
    let qkv = Tensor::strided(View::new(&*inputs), spec.dtype, &shape, &strides)?;
    let out = TensorMut::strided(ViewMut::new(&mut *outputs), spec.dtype, &shape, &strides)?;
    let batch = Batch::from_iter([Sequence::new(len, len).queries_at(1, 0).keys_at(1, 0)]);
    Attention::new(&runtime, spec)?
        .plan(&batch, case.mask)?
        .run(Inputs::new(qkv, qkv, qkv), out)?;
    let out = spec.dtype.decode_all(&outputs[second_row..]);
    let comparison = compare_out(spec.dtype, &out, &case.reference()?.out);
    assert!(comparison.passed(), "{comparison}");
    Ok(())
}
