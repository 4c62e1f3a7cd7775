//! One attention call, with its tensors on the host.

mod check;
mod random;
mod rearrange;

use std::collections::BTreeSet;

use heedful::{Batch, KvLayout, Mask, Sequence};

use crate::{Check, HostTensor, Staging};

/// Everything that one attention call takes, and perhaps what it should give.
///
/// The fields are those of a case file. Each use of a case first checks that they agree.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct Case {
    /// `[tokens, q_heads, head_dim]`, sequence after sequence.
    pub q: HostTensor,
    /// `[keys, kv_heads, head_dim]`, sequence after sequence, or a cache as [`paged`](Self::paged)
    /// says.
    pub k: HostTensor,
    /// Like `k`, with `v_head_dim`.
    pub v: HostTensor,
    /// The layout of `k` and `v`, if they are paged caches.
    pub paged: Option<KvLayout>,
    /// The batch.
    pub sequences: Vec<CaseSequence>,
    /// The keys that each query sees by position.
    pub mask: Mask,
    /// The factor on `q . k`, if it is not `1 / sqrt(head_dim)`.
    pub scale: Option<f32>,
    /// The factor on K.
    pub k_scale: f32,
    /// The factor on V.
    pub v_scale: f32,
    /// The cap on scores.
    pub softcap: Option<f32>,
    /// `[q_heads]` in f32.
    pub sinks: Option<HostTensor>,
    /// `[q_heads]` in f32.
    pub alibi_slopes: Option<HostTensor>,
    /// `[tokens, q_heads or 1, at least the longest seq_len]` in bool; a file calls it `mask`.
    pub mask_tensor: Option<HostTensor>,
    /// Shaped like `mask_tensor`, in f32.
    pub bias: Option<HostTensor>,
    /// The elements of `[tokens, q_heads, v_head_dim]`.
    pub expected_out: Option<Vec<f64>>,
    /// The elements of `[tokens, q_heads]`.
    pub expected_lse: Option<Vec<f64>>,
    /// How the call is put on the device, if not packed and contiguous.
    pub staging: BTreeSet<Staging>,
    /// What [`verify`](Self::verify) requires besides the expected values.
    pub check: Option<Check>,
}

/// One sequence of a [`Case`].
#[derive(Debug, Clone, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct CaseSequence {
    /// Its new tokens.
    pub query_len: usize,
    /// Its keys, the new ones included.
    pub seq_len: usize,
    /// The position of its first query, unless its last query stands at its last key.
    pub q_offset: Option<i64>,
    /// The position of its first stored key.
    pub k_offset: i64,
    /// Its row of the block table, in a paged case.
    pub pages: Vec<i64>,
}

impl CaseSequence {
    /// A sequence with default offsets and no pages.
    pub fn new(query_len: usize, seq_len: usize) -> Self {
        Self { query_len, seq_len, ..Self::default() }
    }

    /// Gives it a row of the block table.
    #[must_use]
    pub fn with_pages(self, pages: impl IntoIterator<Item: Into<i64>>) -> Self {
        Self { pages: pages.into_iter().map(Into::into).collect(), ..self }
    }

    pub(crate) fn to_sequence(&self) -> Sequence {
        let sequence = Sequence::new(self.query_len, self.seq_len).k_offset(self.k_offset);
        self.q_offset.map_or(sequence, |position| sequence.q_offset(position))
    }
}

/// A sequence, and where it starts in packed tensors.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Placed<'a> {
    pub sequence: &'a CaseSequence,
    pub first_token: usize,
    pub first_key: usize,
}

impl Case {
    /// Plain attention with no mask and no cache. Set the other fields for anything more.
    pub fn new([q, k, v]: [HostTensor; 3], sequences: Vec<CaseSequence>) -> Self {
        Self {
            q,
            k,
            v,
            paged: None,
            sequences,
            mask: Mask::full(),
            scale: None,
            k_scale: 1.0,
            v_scale: 1.0,
            softcap: None,
            sinks: None,
            alibi_slopes: None,
            mask_tensor: None,
            bias: None,
            expected_out: None,
            expected_lse: None,
            staging: BTreeSet::new(),
            check: None,
        }
    }

    /// The sequences, packed end to end, as a plan takes them.
    pub fn batch(&self) -> Batch {
        let mut batch = Batch::new();
        for sequence in &self.sequences {
            batch.push_paged(sequence.to_sequence(), sequence.pages.iter().copied());
        }
        batch
    }

    pub(crate) fn placed(&self) -> impl Iterator<Item = Placed<'_>> {
        self.sequences.iter().scan((0, 0usize), |(token, key), sequence| {
            let placed = Placed { sequence, first_token: *token, first_key: *key };
            (*token, *key) = (*token + sequence.query_len, key.saturating_add(sequence.seq_len));
            Some(placed)
        })
    }

    /// Which row of `k` and `v` holds a key. The case is checked, and the key has a page.
    pub(crate) fn kv_row(&self, placed: Placed<'_>, key: usize, kv_head: usize) -> usize {
        let page = |page_size: usize| placed.sequence.pages[key / page_size] as usize;
        match (self.paged, self.k.shape()) {
            (Some(KvLayout::HeadMajor), &[_, kv_heads, page_size, _]) => {
                (page(page_size) * kv_heads + kv_head) * page_size + key % page_size
            }
            (_, &[_, page_size, kv_heads, _]) => {
                (page(page_size) * page_size + key % page_size) * kv_heads + kv_head
            }
            (_, shape) => (placed.first_key + key) * shape[1] + kv_head,
        }
    }
}
