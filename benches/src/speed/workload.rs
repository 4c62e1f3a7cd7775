//! The shape of one serving step, and the work that it takes.

use std::ops::Range;

use heedful::{
    Error, Mask, Result, Spec,
    limits::{MAX_KEYS, MAX_SEQS, MAX_TOKENS, check_spec},
    model::MAX_LAYERS,
};

/// More than any one device holds.
const MAX_TENSOR_BYTES: u128 = 1 << 39;
/// A page's id is held several times over, which counts when pages are tiny.
const TABLE_BYTES_PER_PAGE: u128 = 32;
const MAX_PAGES: u128 = 1 << 28;
/// Several times a causal prompt of 128k tokens on 64 heads, which takes a CPU many minutes.
const MAX_SCORES: u128 = 2_000_000_000_000;

/// The layers and sequences of one step, checked and of a size that can be timed.
#[derive(Debug, Clone, PartialEq)]
pub struct Workload {
    pub(super) name: String,
    pub(super) spec: Spec,
    pub(super) mask: Mask,
    pub(super) scale: Option<f32>,
    pub(super) softcap: f32,
    pub(super) layers: usize,
    pub(super) seqs: Vec<Lengths>,
}

/// One sequence. Its last new token stands at the position of its last key.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) struct Lengths {
    pub tokens: usize,
    pub keys: usize,
}

impl Lengths {
    pub fn position(&self, token: usize) -> i64 {
        self.keys as i64 - self.tokens as i64 + token as i64
    }

    pub fn visible_keys(&self, mask: &Mask, token: usize) -> Range<usize> {
        let positions = mask.visible_positions(self.position(token));
        let index = |position: i64| position.clamp(0, self.keys as i64) as usize;
        index(positions.start)..index(positions.end)
    }

    /// How many keys at least one token sees.
    fn keys_read(&self, mask: &Mask) -> usize {
        let Some(last) = self.tokens.checked_sub(1) else { return 0 };
        self.visible_keys(mask, last).end - self.visible_keys(mask, 0).start
    }
}

impl Workload {
    /// `layers` layers of one kind, on sequences given as `[new tokens, keys]`.
    ///
    /// Each feature that `spec` turns on gets plausible values.
    pub fn new(
        name: &str,
        spec: Spec,
        mask: Mask,
        layers: usize,
        seqs: &[[usize; 2]],
    ) -> Result<Self> {
        check_spec(&spec)?;
        mask.check()?;
        within("layers", layers as u128, 1, MAX_LAYERS as u128)?;
        within("the length of seqs", seqs.len() as u128, 1, MAX_SEQS as u128)?;
        for (index, &[tokens, keys]) in seqs.iter().enumerate() {
            within(
                &format!("seqs[{index}][0], the new tokens,"),
                tokens as u128,
                0,
                MAX_TOKENS as u128,
            )?;
            within(&format!("seqs[{index}][1], the keys,"), keys as u128, 0, MAX_KEYS as u128)?;
        }
        let seqs = seqs.iter().map(|&[tokens, keys]| Lengths { tokens, keys }).collect();
        let workload =
            Self { name: name.into(), spec, mask, scale: None, softcap: 50.0, layers, seqs };
        within("the sum of new tokens in seqs", workload.tokens() as u128, 1, MAX_TOKENS as u128)?;
        within("the size of the tensors in bytes", workload.tensor_bytes(), 0, MAX_TENSOR_BYTES)?;
        within("the number of pages", workload.table_len(), 0, MAX_PAGES)?;
        let scores = workload.pairs() * (spec.q_heads * layers) as u128;
        within("the number of scores in a step", scores, 0, MAX_SCORES)?;
        Ok(workload)
    }

    /// The name that reports and `--only` use.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The kind of layer.
    pub fn spec(&self) -> Spec {
        self.spec
    }

    /// How many layers a step runs.
    pub fn layers(&self) -> usize {
        self.layers
    }

    /// The useful floating-point operations of one layer: both products, over visible keys alone.
    pub fn operations(&self) -> u64 {
        let Spec { q_heads, head_dim, v_head_dim, .. } = self.spec;
        self.pairs() as u64 * (2 * q_heads * (head_dim + v_head_dim)) as u64
    }

    /// The bytes that one layer must touch once: Q, the output, and whatever is visible.
    pub fn bytes(&self) -> u64 {
        let keys: usize = self.seqs.iter().map(|seq| seq.keys_read(&self.mask)).sum();
        let per_pair = self.pairs() * self.bytes_per_pair();
        (self.query_bytes() + keys as u128 * self.bytes_per_key() + per_pair) as u64
    }

    pub(super) fn tokens(&self) -> usize {
        self.seqs.iter().map(|seq| seq.tokens).sum()
    }

    pub(super) fn most_keys(&self) -> usize {
        self.seqs.iter().map(|seq| seq.keys).max().unwrap_or(0)
    }

    /// Keys in a page. Without a cache, each key counts as a page of its own.
    pub(super) fn page_size(&self) -> usize {
        self.spec.page_size.unwrap_or(1)
    }

    pub(super) fn pages(&self) -> usize {
        self.seqs.iter().map(|seq| seq.keys.div_ceil(self.page_size())).sum()
    }

    /// The entries of the block table, of which there are none without a cache.
    pub(super) fn table_len(&self) -> u128 {
        self.spec.page_size.map_or(0, |_| self.pages() as u128)
    }

    /// The memory of a step. Layers share one mask tensor and one bias.
    pub(super) fn tensor_bytes(&self) -> u128 {
        let slots = self.pages() as u128 * self.page_size() as u128;
        let layer = self.query_bytes() + slots * self.bytes_per_key();
        let per_pair = self.tokens() as u128 * self.most_keys() as u128 * self.bytes_per_pair();
        self.layers as u128 * layer + per_pair + self.table_len() * TABLE_BYTES_PER_PAGE
    }

    fn pairs(&self) -> u128 {
        let of_sequence = |seq: &Lengths| -> usize {
            (0..seq.tokens).map(|token| seq.visible_keys(&self.mask, token).len()).sum()
        };
        self.seqs.iter().map(|seq| of_sequence(seq) as u128).sum()
    }

    fn query_bytes(&self) -> u128 {
        let Spec { q_heads, head_dim, v_head_dim, dtype, .. } = self.spec;
        self.tokens() as u128 * (q_heads * (head_dim + v_head_dim) * dtype.size()) as u128
    }

    fn bytes_per_key(&self) -> u128 {
        let Spec { kv_heads, head_dim, v_head_dim, k_dtype, v_dtype, .. } = self.spec;
        (kv_heads * (head_dim * k_dtype.size() + v_head_dim * v_dtype.size())) as u128
    }

    fn bytes_per_pair(&self) -> u128 {
        u128::from(self.spec.mask) + 4 * u128::from(self.spec.bias)
    }
}

fn within(field: &str, value: u128, min: u128, max: u128) -> Result<()> {
    if (min..=max).contains(&value) {
        return Ok(());
    }
    Err(Error::Invalid(format!("{field} is {value}, but must be from {min} to {max}")))
}

#[cfg(test)]
mod tests {
    use heedful::DType;

    use super::*;

    fn work(spec: Spec, mask: Mask, seqs: &[[usize; 2]]) -> (u64, u64) {
        let workload = Workload::new("w", spec, mask, 3, seqs).unwrap();
        (workload.operations(), workload.bytes())
    }

    #[test]
    fn only_visible_keys_count_as_work() {
        let spec = Spec::new(4, 2, 8, DType::F16).paged(16);
        let (per_pair, per_token, per_key) = (4 * 4 * 8, 2 * 4 * 8 * 2, 2 * 2 * 8 * 2);
        let expected = |pairs: u64, tokens: u64, keys: u64| {
            (pairs * per_pair, tokens * per_token + keys * per_key)
        };
        assert_eq!(work(spec, Mask::causal(), &[[4, 4], [0, 9]]), expected(10, 4, 4));
        assert_eq!(work(spec, Mask::full(), &[[2, 5]]), expected(10, 2, 5));
        assert_eq!(work(spec, Mask::sliding_window(3), &[[2, 100]]), expected(6, 2, 4));
        assert_eq!(work(spec, Mask::causal().with_chunk(4), &[[3, 10]]), expected(7, 3, 6));
        assert_eq!(work(spec, Mask::causal(), &[[5, 2]]), expected(3, 5, 2));
    }

    #[test]
    fn a_narrower_cache_and_value_head_shrink_the_work() {
        let spec = Spec::new(1, 1, 8, DType::F32).with_v_head_dim(4).with_kv_dtype(DType::F8E4M3);
        assert_eq!(work(spec, Mask::full(), &[[1, 10]]), (2 * 10 * 12, 12 * 4 + 10 * 12));
    }
}
