//! The layers and sequences that every workload has.

use heedful::{
    Bucket, Error, Result,
    limits::{MAX_KEYS, MAX_SEQS, MAX_TOKENS},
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
    within("layers", layers as u128, 1, MAX_LAYERS as u128)?;
    within("the length of seqs", seqs.len() as u128, 1, MAX_SEQS as u128)?;
    for (index, &[tokens, keys]) in seqs.iter().enumerate() {
        let field = format!("seqs[{index}][0], the new tokens,");
        within(&field, tokens as u128, 0, MAX_TOKENS as u128)?;
        within(&format!("seqs[{index}][1], the keys,"), keys as u128, 0, MAX_KEYS as u128)?;
    }
    within("the sum of new tokens in seqs", shape(seqs).tokens as u128, 1, MAX_TOKENS as u128)
}

pub fn within(field: &str, value: u128, min: u128, max: u128) -> Result<()> {
    if (min..=max).contains(&value) {
        return Ok(());
    }
    Err(Error::Invalid(format!("{field} is {value}, but must be from {min} to {max}")))
}

pub fn one() -> usize {
    1
}
