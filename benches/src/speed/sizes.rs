//! The layers and sequences that every workload has.

use heedful::{
    Bucket, Result,
    limits::{MAX_KEYS, MAX_SEQS, MAX_TOKENS, check_range},
    model::MAX_LAYERS,
};

/// More than any one device holds.
pub const MAX_TENSOR_BYTES: u128 = 1 << 39;

/// The smallest bucket that would hold sequences of `[new tokens, keys]`.
pub fn shape(seqs: &[[usize; 2]]) -> Bucket {
    let [tokens, keys] = [0, 1].map(|axis| seqs.iter().map(move |seq| seq[axis]));
    Bucket::new(seqs.len(), tokens.clone().sum(), tokens.max().unwrap_or(0), keys.sum())
}

pub fn check(layers: usize, seqs: &[[usize; 2]]) -> Result<()> {
    check_range("layers", layers, 1..=MAX_LAYERS)?;
    check_range("the length of seqs", seqs.len(), 1..=MAX_SEQS)?;
    for (index, &[tokens, keys]) in seqs.iter().enumerate() {
        check_range(&format!("seqs[{index}][0], the new tokens,"), tokens, 0..=MAX_TOKENS)?;
        check_range(&format!("seqs[{index}][1], the keys,"), keys, 0..=MAX_KEYS)?;
    }
    check_range("the sum of new tokens in seqs", shape(seqs).tokens, 1..=MAX_TOKENS)
}

pub fn one() -> usize {
    1
}
