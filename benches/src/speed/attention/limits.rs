//! What a workload must be to be timed, and the memory that it takes.

use std::sync::Arc;

use heedful::{
    Batch, Error, KeyRanges, KvTypes, Mask, Result, Sequence, Spec, bail, ensure,
    limits::{check_range, check_spec},
};

use super::work::{AttentionWork, Ranges};
use crate::{
    key_bytes,
    speed::sizes::{self, MAX_TENSOR_BYTES},
};

/// A page's id is held several times over, which counts when pages are tiny.
const TABLE_BYTES_PER_PAGE: u128 = 32;
const MAX_PAGES: u128 = 1 << 28;
/// Several times a causal prompt of 128k tokens on 64 heads, which takes a CPU many minutes.
const MAX_SCORES: u128 = 2_000_000_000_000;
/// A checked row's K and V are copied, and then widened for the reference.
const CHECK_BYTES_PER_ELEMENT: u128 = 20;

impl AttentionWork {
    /// Checks the fields, fills in the defaults, and works out the key ranges.
    pub fn completed(mut self) -> Result<Self> {
        check_spec(&self.spec())?;
        self.plan_mask().check()?;
        sizes::check(self.layers, &self.seqs)?;

        let ranges = self.key_ranges.as_ref().map(|it| self.ranges_of(it).map(Arc::new));
        self.ranges =
            ranges.transpose().map_err(|why| Error::Invalid(format!("key_ranges: {why}")))?;
        let most = self.ranges.as_ref().map(|ranges| ranges.most_per_query());
        self.ranges_per_query = self.ranges_per_query.or(most);
        let spec = self.spec();
        (self.v_head_dim, self.kv_dtype) = (Some(spec.v_head_dim), Some(KvTypes::of(&spec)));
        check_spec(&spec)?;
        self.check_values()?;
        self.check_shared_prefix()?;

        check_range("the size of the tensors in bytes", self.tensor_bytes(), 0..=MAX_TENSOR_BYTES)?;
        check_range("the number of pages", self.table_len(), 0..=MAX_PAGES)?;
        let scores = self.most_pairs() * (self.q_heads * self.layers) as u128;
        check_range("the number of scores in a step", scores, 0..=MAX_SCORES)?;
        Ok(self)
    }

    fn check_values(&self) -> Result<()> {
        for (field, number) in [("scale", self.scale), ("softcap", self.softcap)] {
            let number = number.unwrap_or(1.0);
            ensure!(
                number.is_normal() && number > 0.0,
                "{field} is {number}, but must be a positive number"
            );
        }
        let (Spec { head_dim, v_head_dim, .. }, KvTypes { k, v }) =
            (self.spec(), KvTypes::of(&self.spec()));
        ensure!(
            !self.latent || (v_head_dim <= head_dim && k == v),
            "latent makes V a part of K, but V is {v_head_dim} of {v} and K is {head_dim} of {k}"
        );
        Ok(())
    }

    fn check_shared_prefix(&self) -> Result<()> {
        let (prefix, spec) = (self.shared_prefix, self.spec());
        let context = self.placed().map(|seq| seq.keys.saturating_sub(seq.tokens)).min();
        let by_position = ![Mask::causal(), Mask::full()].contains(&self.plan_mask())
            || (spec.alibi || spec.sinks || spec.mask || spec.bias)
            || (spec.key_ranges.is_some() || spec.key_lists.is_some());
        let rule = match (spec.page_size, context.unwrap_or(0)) {
            _ if prefix == 0 && self.by_hand => "by_hand needs one".into(),
            _ if prefix == 0 => return Ok(()),
            (None, _) => "only a cache shares keys: give a page_size".into(),
            (Some(size), _) if !prefix.is_multiple_of(size) => {
                format!("must be a multiple of page_size, which is {size}")
            }
            (_, context) if prefix > context => {
                format!("a sequence has only {context} keys before its new tokens")
            }
            _ if self.by_hand && by_position => {
                "by_hand takes no window, chunk, sinks, alibi, mask, bias, ranges or lists".into()
            }
            _ => return Ok(()),
        };
        bail!("shared_prefix is {prefix}, but {rule}")
    }

    /// The ranges of each token as they are listed, or those of a pattern that every sequence follows.
    fn ranges_of(&self, pattern: &Ranges) -> Result<KeyRanges> {
        let batch = Batch::from_iter(self.placed().map(|seq| Sequence::new(seq.tokens, seq.keys)));
        let as_ranges =
            |ends: &[[usize; 2]]| Vec::from_iter(ends.iter().map(|&[start, end]| start..end));
        match pattern {
            Ranges::Listed(listed) => {
                let (given, tokens, mut ranges) = (listed.len(), self.tokens(), KeyRanges::new());
                ensure!(
                    given == tokens,
                    "there are {given} entries, but seqs has {tokens} new tokens"
                );
                listed.iter().for_each(|of_token| ranges.push(as_ranges(of_token)));
                Ok(ranges)
            }
            Ranges::Window { first, window } => {
                KeyRanges::first_keys_and_window(&batch, first.unwrap_or(0), *window)
            }
            Ranges::Spans { spans } => {
                KeyRanges::from_spans(&batch, &vec![&as_ranges(spans); self.seqs.len()])
            }
            Ranges::Tree { parents } => {
                let by_position = self.alibi || self.window_left.or(self.chunk).is_some();
                ensure!(!by_position, "parents take no window_left, chunk or alibi");
                for (seq, &[tokens, _]) in self.seqs.iter().enumerate() {
                    ensure!(
                        tokens == parents.len(),
                        "parents has {} entries, but seqs[{seq}] has {tokens} new tokens",
                        parents.len()
                    );
                }
                KeyRanges::from_parents(&batch, &parents.repeat(self.seqs.len()))
            }
        }
    }

    /// The entries of the block table, of which there are none without a cache.
    fn table_len(&self) -> u128 {
        self.page_size.map_or(0, |_| self.table_entries() as u128)
    }

    /// The memory of one layer's Q, K, V and output.
    pub fn layer_bytes(&self) -> u128 {
        let slots = self.pages() as u128 * self.page_size() as u128;
        self.query_bytes() + slots * key_bytes(&self.spec(), self.latent) as u128
    }

    /// The device's memory for a step. Layers share one mask tensor, one bias and their key lists.
    pub fn tensor_bytes(&self) -> u128 {
        self.layers as u128 * self.layer_bytes() + self.shared_bytes()
    }

    /// The host's memory for making a step's inputs and checking its output.
    pub fn host_bytes(&self) -> u128 {
        let Spec { head_dim, v_head_dim, .. } = self.spec();
        let row =
            self.within_mask().map(|keys| keys.len()).max().unwrap_or(0) * (head_dim + v_head_dim);
        self.shared_bytes()
            + self.table_len() * TABLE_BYTES_PER_PAGE
            + row as u128 * CHECK_BYTES_PER_ELEMENT
    }

    fn shared_bytes(&self) -> u128 {
        self.tokens() as u128 * self.most_keys() as u128 * self.bytes_per_pair() + self.list_bytes()
    }
}
