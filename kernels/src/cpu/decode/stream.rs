//! Streams a leaf of K or of V through a microkernel, a group of keys at a time.

use std::{array::from_fn, ops::Range};

use super::microkernel::{
    Ahead, GROUP_KEYS, Group, Microkernel, Quads, Rows, SCORE_STRIDE, select,
};
use crate::{
    DType, KvFormat,
    cpu::{
        element::F32,
        format::{BLOCK_LEN, Offsets, Pairs, Stored, padded_vectors, with_format},
        leaf::{LEAF_KEYS, Slots, span},
        lookahead::{LINE_BYTES, prefetch_row},
        rows::{self, RowLayout},
        simd::{Simd, prefetch},
        workspace::Workspace,
    },
};

/// K or V at one leaf.
#[derive(Clone, Copy)]
pub struct Side<'a> {
    pub tensor: &'a Stored<'a>,
    pub table: &'a [Offsets; LEAF_KEYS],
    pub seen: Slots,
}

/// The groups of a leaf.
const GROUPS: usize = LEAF_KEYS / GROUP_KEYS;

/// How far prefetching stays ahead of reading: a core's share of bandwidth times memory's latency,
/// with room for TLB misses.
const BYTES_AHEAD: usize = 12 << 10;

/// The indices of the bits that are set, from the lowest.
fn set_bits(mut bits: u32) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let lowest = bits.trailing_zeros() as usize;
        bits &= bits.checked_sub(1)?;
        Some(lowest)
    })
}

impl<'a> Side<'a> {
    /// The slots of a group that are seen.
    fn seen_in(self, group: usize) -> Slots {
        Slots::from((self.seen >> (group * GROUP_KEYS)) as u16)
    }

    /// A bit for each group that has a slot which is seen.
    fn groups(self) -> u32 {
        (0..GROUPS).map(|group| u32::from(self.seen_in(group) != 0) << group).sum()
    }

    fn quads(self, group: usize) -> &'a Quads {
        &self.table.as_chunks().0.as_chunks().0[group]
    }
}

/// How one of K and V is read.
#[derive(Clone, Copy)]
pub enum Reader<S: Simd> {
    /// By a loop for its format.
    InRegisters(Microkernel<S>),
    /// By the loop for f32, once it has been widened into L1.
    Widened(Microkernel<S>),
}

impl<S: Simd> Reader<S> {
    pub fn new<const VALUES: bool>(tensor: &Stored<'_>, pass_rows: usize, passes: usize) -> Self {
        // Each pass would dequantize again.
        let is_cheaper_once = passes > 2 && tensor.dtype.size() == 1;
        if S::READS_IN_REGISTERS
            && tensor.dim >= BLOCK_LEN
            && !is_cheaper_once
            && let Some(direct) = with_format!(tensor, F => select::<S, F, VALUES>(pass_rows))
        {
            return Self::InRegisters(direct);
        }
        Self::Widened(select::<S, F32, VALUES>(pass_rows))
    }
}

pub struct Stream<'a, S: Simd> {
    heads: Range<usize>,
    /// One head of one group.
    widened: &'a mut [[S::Vector; 2]],
}

impl<'a, S: Simd> Stream<'a, S> {
    pub fn new(workspace: &mut Workspace<'a>, heads: Range<usize>, dim: usize) -> Self {
        Self { heads, widened: workspace.take(GROUP_KEYS * padded_vectors::<S>(dim) / 2) }
    }

    /// How many groups lie between one that is read and the one that it prefetches.
    fn groups_ahead(&self, tensor: &Stored<'_>) -> usize {
        let group_bytes = GROUP_KEYS * self.heads.len() * tensor.rows.layout.row_bytes;
        BYTES_AHEAD.div_ceil(group_bytes).min(GROUPS)
    }

    /// Prefetches the groups of a block's first leaf that no other group will.
    pub fn prime(&self, side: Side<'_>) {
        let rows::Rows { bytes, layout } = side.tensor.rows;
        for group in set_bits(side.groups()).take(self.groups_ahead(side.tensor)).skip(1) {
            for key in side.quads(group).as_flattened() {
                for head in self.heads.clone() {
                    let start = bytes.as_ptr().addr() + key[0] + layout.offset([0, 0, head]);
                    prefetch_row([start, start + layout.row_bytes]);
                }
            }
        }
    }

    /// Reads `side` for `rows`. Its last groups prefetch the first of `then`.
    pub fn read(
        &mut self,
        simd: S,
        reader: Reader<S>,
        side: Side<'_>,
        then: Option<Side<'_>>,
        rows: Rows<'_, S>,
    ) {
        let Rows { vectors, stride, scores, passes } = rows;
        if let Some(then) = then {
            // A group is often a page, whose entries in the page table are then one line of memory.
            self.touch(then.tensor, then.table.iter().step_by(GROUP_KEYS));
        }
        let (own, later) = (side.groups(), then.map_or(0, Side::groups));
        let mut ahead = set_bits(own | later << GROUPS).skip(self.groups_ahead(side.tensor));
        for group in set_bits(own) {
            let (next_side, next_group) = match (ahead.next(), then) {
                (Some(next @ GROUPS..), Some(then)) => (then, next - GROUPS),
                (next, _) => (side, next.unwrap_or(group)),
            };
            let quads = span(side.seen_in(group), 4);
            let group = Group {
                tensor: side.tensor,
                heads: self.heads.clone(),
                first_slot: group * GROUP_KEYS + 4 * quads.start,
                quads: &side.quads(group)[quads],
                ahead: self.look_ahead(next_side.tensor, next_side.quads(next_group)),
            };
            let rows = Rows { vectors, stride, scores, passes };
            match reader {
                // SAFETY: the keys are those of a leaf's table, which has been checked.
                Reader::InRegisters(microkernel) => unsafe { microkernel(simd, &group, rows) },
                Reader::Widened(microkernel) => self.read_widened(simd, microkernel, &group, rows),
            }
        }
    }

    /// Prefetches the start of each of `keys`. A prefetch that misses the TLB holds up what follows
    /// it, but in a burst such misses overlap.
    #[inline(always)]
    fn touch<'k>(&self, tensor: &Stored<'_>, keys: impl Iterator<Item = &'k Offsets>) {
        let rows::Rows { bytes, layout } = tensor.rows;
        let first = bytes.as_ptr().addr() + layout.offset([0, 0, self.heads.start]);
        keys.for_each(|key| prefetch(first + key[0]));
    }

    /// Prefetches the scales of `quads` and the start of each key, and says where their rows are.
    #[inline(always)]
    fn look_ahead<'q>(&self, tensor: &Stored<'_>, quads: &'q Quads) -> Ahead<'q> {
        let Stored { rows, scales, .. } = tensor;
        if !scales.bytes.is_empty() {
            let (start, stride) = (scales.bytes.as_ptr().addr(), scales.layout.byte_strides[2]);
            for head in self.heads.clone().step_by((LINE_BYTES / stride.max(1)).max(1)) {
                quads
                    .as_flattened()
                    .iter()
                    .for_each(|key| prefetch(start + head * stride + key[1]));
            }
        }
        self.touch(tensor, quads.as_flattened().iter());
        Ahead { start: rows.bytes.as_ptr().addr(), head_stride: rows.layout.byte_strides[2], quads }
    }

    fn read_widened(
        &mut self,
        simd: S,
        microkernel: Microkernel<S>,
        group: &Group<'_>,
        rows: Rows<'_, S>,
    ) {
        let (&Group { tensor, ahead, .. }, keys) = (group, group.quads.as_flattened());
        let row_len = padded_vectors::<S>(tensor.dim) / 2;
        let row_bytes = row_len * size_of::<[S::Vector; 2]>();
        let quads: Quads = from_fn(|quad| from_fn(|key| [(4 * quad + key) * row_bytes, 0]));
        let plain = |row_bytes| rows::Rows {
            bytes: &[],
            layout: RowLayout { row_bytes, byte_strides: [0; 3] },
        };
        let dim = tensor.dim.max(BLOCK_LEN);
        let form = Stored::new(
            plain(dim * size_of::<f32>()),
            plain(0),
            DType::F32,
            KvFormat::Elements,
            dim,
        );
        let head_rows = rows.scores.len() * S::LANES / SCORE_STRIDE / group.heads.len();

        for (index, head) in group.heads.clone().enumerate() {
            let to = Pairs { pairs: self.widened, key_stride: row_len, pair_stride: 1 };
            simd.enter(
                #[inline(always)]
                move || {
                    tensor.widen(simd, keys, head, to, |key| {
                        let start = ahead.start
                            + head * ahead.head_stride
                            + ahead.quads.as_flattened()[key][0];
                        prefetch_row([start, start + tensor.rows.layout.row_bytes]);
                    });
                },
            );
            let bytes = bytemuck::cast_slice(self.widened.as_flattened());
            let group = Group {
                tensor: &Stored { rows: rows::Rows { bytes, ..form.rows }, ..form },
                heads: 0..1,
                first_slot: group.first_slot,
                quads: &quads[..group.quads.len()],
                ahead: Ahead { start: bytes.as_ptr().addr(), head_stride: 0, quads: &quads },
            };
            let vectors = &mut rows.vectors[index * head_rows * rows.stride..];
            let scores = &mut rows.scores[index * head_rows * SCORE_STRIDE / S::LANES..];
            // SAFETY: the offsets are those of the rows that have just been widened.
            unsafe { microkernel(simd, &group, Rows { vectors, scores, ..rows }) };
        }
    }
}
