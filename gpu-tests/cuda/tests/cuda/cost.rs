//! The kernels read no more than they must, and spread it over enough blocks.

use heedful::{DType, Mask, Runtime, Spec, hal::cuda::Cuda};
use heedful_conformance::{Case, Check, HostTensor};

use crate::{
    Outcome,
    emulator::{Cost, cost_of},
    runtime,
};

/// The bytes of one key and its value.
const KEY_BYTES: u64 = 64;

fn spec(q_heads: usize) -> Spec {
    Spec::new(q_heads, 1, 16, DType::F16)
}

fn cost(case: Case, runtime: &Runtime<Cuda>) -> Outcome<Cost> {
    let case = case.with_reference()?;
    cost_of(|| Ok(case.verify(runtime)?))
}

pub fn a_few_tokens_on_many_keys_are_split() -> Outcome {
    let runtime = runtime()?;
    for (tokens, least) in [(1, 32), (4, 32), (5, 32), (8, 32), (9, 8), (32, 4)] {
        let case = Case::random(spec(4), Mask::causal(), &[(tokens, 8192)], 1)?;
        let blocks = cost(case, &runtime)?.busy_blocks;
        assert!(blocks >= least, "{tokens} tokens have {blocks} blocks for a KV head");
    }
    Ok(())
}

pub fn masks_biases_and_ranges_skip_the_tiles_that_they_hide() -> Outcome {
    const KEYS: usize = 2400;
    let runtime = runtime()?;
    // A tile of prefill and a decode, which see the same three runs of keys.
    let (lens, shown) = ([(40, KEYS), (1, KEYS)], [0..10, 1100..1300, KEYS - 3..KEYS]);
    let is_shown = |i: usize| shown.iter().any(|keys| keys.contains(&(i % KEYS)));
    let plain = Case::random(spec(2), Mask::full(), &lens, 2)?;
    let (mut masked, mut biased, mut ranged) = (plain.clone(), plain.clone(), plain.clone());
    let bias = |i| if is_shown(i) { 0.5 } else { f32::NEG_INFINITY };
    let bounds = shown.clone().map(|keys| [keys.start as i32, keys.end as i32]);
    masked.mask_tensor =
        Some(HostTensor::from_fn(DType::Bool, &[41, 1, KEYS], |i| is_shown(i).into())?);
    biased.bias = Some(HostTensor::from_fn(DType::F32, &[41, 2, KEYS], bias)?);
    ranged.key_ranges = Some(HostTensor::from_i32(&[41, 3, 2], &bounds.as_flattened().repeat(41))?);

    let all = cost(plain, &runtime)?.copied_bytes;
    for (name, case) in [("mask", masked), ("bias", biased), ("ranges", ranged)] {
        let read = cost(case, &runtime)?.copied_bytes;
        assert!(read < all / 4, "with the {name}, {read} of {all} bytes are read");
    }
    Ok(())
}

pub fn a_key_list_costs_its_entries_whatever_they_hold() -> Outcome {
    let mut case = Case::random(spec(4).paged(16), Mask::causal(), &[(2, 5000)], 3)?;
    // The second token's block is cut short by its position, and the first sees none of it.
    let list = [i32::MIN, 7, -1, i32::MAX, 1666, 1667, i32::MAX / 3, 1 << 30, 900];
    case.key_indices = Some(HostTensor::from_i32(&[2, 1, list.len()], &list.repeat(2))?);
    case.index_block = 3;
    assert!(cost(case, &runtime()?)?.copied_bytes < 2 * 32 * KEY_BYTES);
    Ok(())
}

pub fn a_shared_prefix_is_read_once_and_keeps_each_sequences_bits() -> Outcome {
    let runtime = runtime()?;
    for spec in [spec(2).paged(16), spec(2).paged(16).with_invariant()] {
        let lens = [(1, 2100), (2, 2200), (1, 2049), (3, 2300), (20, 2200), (30, 2300)];
        let mut case = Case::random(spec, Mask::causal(), &lens, 4)?;
        let apart = cost(case.clone(), &runtime)?.copied_bytes;
        let prefix = case.sequences[0].pages[..128].to_vec();
        case.sequences.iter_mut().for_each(|each| each.pages[..128].copy_from_slice(&prefix));
        // The first four fit one tile.
        let saved = apart - cost(case.clone(), &runtime)?.copied_bytes;
        assert!(saved >= 3 * 2048 * KEY_BYTES, "{spec:?} saves {saved} bytes");
        case.check = Some(Check::BatchMates);
        case.with_reference()?.verify(&runtime)?;
    }
    Ok(())
}
