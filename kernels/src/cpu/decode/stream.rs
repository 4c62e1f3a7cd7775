//! Streams a leaf of K or of V through a microkernel, a group of keys at a time.

use std::ops::Range;

use super::{
    group::{Ahead, GROUP_KEYS, Group, Quads, Rows},
    microkernel::{Microkernel, select},
    widened::{Widened, passes},
};
use crate::cpu::{
    blocking::{MAX_PASSES, PASS_ROWS},
    format::{BLOCK_LEN, Offsets, Pairs, Stored, padded_vectors, with_format},
    leaf::{LEAF_KEYS, Slots, span},
    lookahead::{KEYS_TO_A_STEP, LINE_BYTES, Queue, prefetch_row},
    rows,
    simd::{Simd, prefetch},
    workspace::Workspace,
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
    /// Once it has been widened into L1.
    Widened,
}

impl<S: Simd> Reader<S> {
    pub fn new<const VALUES: bool>(tensor: &Stored<'_>, head_rows: usize) -> Self {
        // Each pass widens again, which with 16 registers costs more for a byte than a store does.
        let is_dear = S::REGISTERS < 32 && tensor.dtype.size() == 1;
        let most_rows = if is_dear { PASS_ROWS } else { MAX_PASSES * PASS_ROWS };
        if S::READS_IN_REGISTERS
            && tensor.dim >= BLOCK_LEN
            && head_rows <= most_rows
            && let Some(direct) = with_format!(tensor, F => select::<S, F, VALUES>(head_rows))
        {
            return Self::InRegisters(direct);
        }
        Self::Widened
    }
}

pub struct Stream<'a, S: Simd> {
    heads: Range<usize>,
    head_rows: usize,
    /// One head of one group.
    widened: &'a mut [[S::Vector; 2]],
}

impl<'a, S: Simd> Stream<'a, S> {
    pub fn new(
        workspace: &mut Workspace<'a>,
        heads: Range<usize>,
        head_rows: usize,
        dim: usize,
    ) -> Self {
        Self {
            heads,
            head_rows,
            widened: workspace.take(GROUP_KEYS * padded_vectors::<S>(dim) / 2),
        }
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
    pub fn read<const VALUES: bool>(
        &mut self,
        simd: S,
        reader: Reader<S>,
        side: Side<'_>,
        then: Option<Side<'_>>,
        mut rows: Rows<'_, S>,
    ) {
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
                head_rows: self.head_rows,
                first_slot: group * GROUP_KEYS + 4 * quads.start,
                quads: &side.quads(group)[quads],
                ahead: self.look_ahead(next_side.tensor, next_side.quads(next_group)),
            };
            let rows = rows.from(0);
            match reader {
                // SAFETY: the keys are those of a leaf's table, which has been checked.
                Reader::InRegisters(microkernel) => unsafe { microkernel(simd, &group, rows) },
                Reader::Widened => self.read_widened::<VALUES>(simd, &group, rows),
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
        let (head_stride, row_bytes) = (rows.layout.byte_strides[2], rows.layout.row_bytes);
        Ahead { start: rows.bytes.as_ptr().addr(), head_stride, row_bytes, quads }
    }

    fn read_widened<const VALUES: bool>(
        &mut self,
        simd: S,
        group: &Group<'_>,
        mut rows: Rows<'_, S>,
    ) {
        let &Group { tensor, ahead, first_slot, head_rows, .. } = group;
        let (keys, dim) = (group.quads.as_flattened(), tensor.dim);
        let steps = keys.len() / KEYS_TO_A_STEP
            + passes::<S>(head_rows) * Widened::<S>::steps::<VALUES>(keys.len(), dim);
        let mut waiting = [[0; 2]; GROUP_KEYS];
        for (index, head) in group.heads.clone().enumerate() {
            let (mut queue, start) =
                (Queue::new(&mut waiting), ahead.start + head * ahead.head_stride);
            queue.extend(
                ahead.quads.as_flattened().iter().map(|key| start + key[0]),
                ahead.row_bytes,
            );
            let mut lookahead = queue.paced(steps);

            let key_stride = padded_vectors::<S>(dim) / 2;
            let to = Pairs { pairs: self.widened, key_stride, pair_stride: 1 };
            tensor.widen_while(simd, keys, head, to, &mut lookahead);
            let vectors = self.widened.as_flattened();
            let widened = Widened { vectors, keys: keys.len(), dim, first_slot };
            let rows = rows.from(index * head_rows);
            simd.enter(
                #[inline(always)]
                move || match VALUES {
                    true => widened.add_values(simd, rows, head_rows, &mut lookahead),
                    false => widened.score(simd, rows, head_rows, &mut lookahead),
                },
            );
        }
    }
}
