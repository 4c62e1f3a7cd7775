//! One attention call, with its tensors on the host.

mod check;
mod check_stored;
mod rearrange;
mod sparse;
mod stored;

use std::collections::BTreeSet;

use heedful::{Batch, Bucket, KeyRanges, KvFormat, KvLayout, Mask, Result, Sequence};
pub(crate) use rearrange::Piece;
pub(crate) use stored::{Address, Side, unquantized};

use crate::{Check, HostTensor, Staging};

/// Everything that one attention call takes, and perhaps what it should give.
///
/// The fields are those of a case file. Each use of a case first checks that they agree.
#[derive(Debug, Clone, PartialEq)]
pub struct Case {
    /// `[tokens, q_heads, head_dim]`, sequence after sequence.
    pub q: HostTensor,
    /// `[keys, kv_heads, head_dim]`, sequence after sequence, or a cache as [`paged`](Self::paged)
    /// says.
    pub k: HostTensor,
    /// Like `k`, with `v_head_dim`.
    pub v: HostTensor,
    /// A block format, if `k` holds the bytes of blocks. Scales need no format besides.
    pub k_format: KvFormat,
    /// Like `k_format`, for `v`.
    pub v_format: KvFormat,
    /// Shaped like `k`, in f32, with a last axis of groups. Any other axis may have size 1.
    pub k_scales: Option<HostTensor>,
    /// Like `k_scales`, for `v`.
    pub v_scales: Option<HostTensor>,
    /// The layout of `k` and `v`, if they are paged caches.
    pub paged: Option<KvLayout>,
    /// The batch.
    pub sequences: Vec<CaseSequence>,
    /// The keys that each query sees by position.
    pub mask: Mask,
    /// `[tokens, ranges, 2]` in i32: each query's half-open ranges of keys.
    pub key_ranges: Option<HostTensor>,
    /// `[tokens, kv_heads or 1, entries]` in i32: each query's list of keys, or of blocks of keys.
    pub key_indices: Option<HostTensor>,
    /// The keys that one entry of `key_indices` stands for.
    pub index_block: usize,
    /// Whether a row must have the same bits however its prompt is cut.
    pub invariant: bool,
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
            k_format: KvFormat::Elements,
            v_format: KvFormat::Elements,
            k_scales: None,
            v_scales: None,
            paged: None,
            sequences,
            mask: Mask::full(),
            key_ranges: None,
            key_indices: None,
            index_block: 1,
            invariant: false,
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
    ///
    /// Key ranges that [`spec`](Self::spec) would refuse are left out, so that a plan refuses too.
    pub fn batch(&self) -> Batch {
        let mut batch = Batch::new();
        for sequence in &self.sequences {
            batch.push_paged(sequence.to_sequence(), sequence.pages.iter().copied());
        }
        if let Ok(Some(ranges)) =
            self.check_key_ranges().and_then(|_| self.ranges_of(self.placed()))
        {
            batch.set_key_ranges(ranges);
        }
        batch
    }

    /// The smallest bucket that holds the batch.
    pub(crate) fn shape(&self) -> Bucket {
        self.sequences.iter().map(CaseSequence::to_sequence).collect::<Batch>().shape()
    }

    pub(crate) fn longest_seq_len(&self) -> usize {
        self.sequences.iter().map(|sequence| sequence.seq_len).max().unwrap_or(0)
    }

    /// The key ranges of these sequences' queries, if the case has key ranges.
    pub(crate) fn ranges_of<'a>(
        &self,
        sequences: impl Iterator<Item = Placed<'a>>,
    ) -> Result<Option<KeyRanges>> {
        let Some(ranges) = &self.key_ranges else { return Ok(None) };
        let tokens = sequences.flat_map(|p| (p.first_token..).take(p.sequence.query_len));
        let ranges = ranges.gather(&tokens.collect::<Vec<_>>())?;
        let bounds: Vec<_> = (0..ranges.rows()).flat_map(|row| ranges.indices(row)).collect();
        KeyRanges::from_array(&bounds, ranges.shape()[0], ranges.shape()[1]).map(Some)
    }

    pub(crate) fn placed(&self) -> impl Iterator<Item = Placed<'_>> {
        self.sequences.iter().scan((0, 0usize), |(token, key), sequence| {
            let placed = Placed { sequence, first_token: *token, first_key: *key };
            (*token, *key) = (*token + sequence.query_len, key.saturating_add(sequence.seq_len));
            Some(placed)
        })
    }
}
