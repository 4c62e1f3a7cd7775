//! Decodes a batch whose sequences share a prefix, reading that prefix once instead of once each.
//!
//! All the batch's queries attend to the prefix as if they were one sequence. Each then attends to
//! its own suffix, and `merge_states` joins the two results by their `lse`.

use heedful::{
    Attention, Batch, DType, DeviceTensor, KvCache, KvLayout, Mask, Outputs, Result, Runtime,
    Sequence, Spec,
};

const SEQS: usize = 16;
const PAGE_SIZE: usize = 16;
const PREFIX_PAGES: usize = 64;
const PREFIX_LEN: usize = PREFIX_PAGES * PAGE_SIZE;

fn main() -> Result<()> {
    let runtime = Runtime::cpu()?;
    let device = runtime.device();
    let spec = Spec::new(8, 2, 64, DType::F32).paged(PAGE_SIZE);
    let attention = Attention::new(&runtime, spec)?;

    let mut rng = fastrand::Rng::with_seed(0);
    let mut random = |tokens, heads| {
        let values = std::iter::repeat_with(|| 4.0 * rng.f32() - 2.0);
        let values: Vec<_> = values.take(tokens * heads * spec.head_dim).collect();
        DeviceTensor::from_f32(device, spec.dtype, &[tokens, heads, spec.head_dim], &values)
    };

    // The prefix fills the first pages, and each sequence has one more page for its suffix.
    let prefix_pages = 0..PREFIX_PAGES as i32;
    let suffix_page = |seq: usize| (PREFIX_PAGES + seq) as i32;
    let suffix_len = |seq: usize| 1 + seq % PAGE_SIZE;
    let slots: Vec<_> = (0..((PREFIX_PAGES + SEQS) * PAGE_SIZE) as i64).collect();
    let (k, v) = (random(slots.len(), spec.kv_heads)?, random(slots.len(), spec.kv_heads)?);
    let mut cache = KvCache::new(&attention, PREFIX_PAGES + SEQS, KvLayout::TokenMajor)?;
    cache.append(&attention.plan_append(&slots)?, k.view(), v.view())?;
    let q = random(SEQS, spec.q_heads)?;
    let inputs = cache.inputs(q.view())?;

    let (mut prefix, mut suffixes, mut whole) = (Batch::new(), Batch::new(), Batch::new());
    prefix.push_paged(Sequence::new(SEQS, PREFIX_LEN), prefix_pages.clone());
    for seq in 0..SEQS {
        suffixes.push_paged(Sequence::new(1, suffix_len(seq)), [suffix_page(seq)]);
        let pages = prefix_pages.clone().chain([suffix_page(seq)]);
        whole.push_paged(Sequence::new(1, PREFIX_LEN + suffix_len(seq)), pages);
    }

    // Two partial results. Every query comes after all of the prefix, so that part needs no mask.
    let shape = [2, SEQS, spec.q_heads, spec.v_head_dim];
    let mut outs = DeviceTensor::zeros(device, spec.dtype, &shape)?;
    let mut lses = DeviceTensor::zeros(device, DType::F32, &shape[..3])?;
    for (state, batch, mask) in [(0, &prefix, Mask::full()), (1, &suffixes, Mask::causal())] {
        let (out, lse) = (outs.view_mut().select(0, state)?, lses.view_mut().select(0, state)?);
        attention.plan(batch, mask)?.run(inputs, Outputs::new(out).lse(lse))?;
    }
    let mut merged = DeviceTensor::zeros(device, spec.dtype, &shape[1..])?;
    attention.plan_merge(SEQS)?.merge_states(outs.view(), lses.view(), merged.view_mut())?;

    let mut plain = DeviceTensor::zeros(device, spec.dtype, &shape[1..])?;
    attention.plan(&whole, Mask::causal())?.run(inputs, plain.view_mut())?;
    let pairs = merged.to_f32(device)?.into_iter().zip(plain.to_f32(device)?);
    let difference = pairs.map(|(a, b)| (a - b).abs()).max_by(f32::total_cmp).unwrap_or(0.0);
    assert!(difference < 1e-5, "the merged result is {difference} from the plain one");

    let (shared, separate) = (prefix.shape().keys + suffixes.shape().keys, whole.shape().keys);
    println!("read {shared} keys instead of {separate}; the results differ by {difference:.1e}");
    Ok(())
}
