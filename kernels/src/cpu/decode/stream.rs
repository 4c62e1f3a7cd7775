//! Streams a leaf of K or of V through a microkernel, a group of keys at a time.

use std::{array::from_fn, ops::Range};

use super::microkernel::{GROUP_KEYS, Group, Microkernel, Rows, select};
use crate::{
    DType, KvFormat,
    cpu::{
        element::F32,
        format::{Offsets, Pairs, Stored, padded_vectors, with_format},
        leaf::{LEAF_KEYS, Slots, span},
        lookahead::LINE_BYTES,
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

impl<'a> Side<'a> {
    /// The groups that have a slot which is seen, each with its quads from the first such to the last.
    fn groups(self) -> impl Iterator<Item = (usize, Range<usize>)> {
        (0..LEAF_KEYS / GROUP_KEYS).filter_map(move |group| {
            let seen = Slots::from((self.seen >> (group * GROUP_KEYS)) as u16);
            (seen != 0).then(|| (group, span(seen, 4)))
        })
    }

    fn keys(self, group: usize) -> &'a [Offsets; GROUP_KEYS] {
        &self.table.as_chunks().0[group]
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
    pub fn new<const VALUES: bool>(tensor: &Stored<'_>, pass_rows: usize) -> Self {
        if S::READS_IN_REGISTERS
            && let Some(direct) = with_format!(tensor, F => select::<S, F, VALUES>(pass_rows))
        {
            return Self::InRegisters(direct);
        }
        Self::Widened(select::<S, F32, VALUES>(pass_rows))
    }
}

pub struct Stream<'a, S: Simd> {
    heads: Range<usize>,
    /// The address of each row of the group that follows the one being read.
    ahead: &'a mut [[usize; GROUP_KEYS]],
    /// One head of one group.
    widened: &'a mut [[S::Vector; 2]],
}

impl<'a, S: Simd> Stream<'a, S> {
    pub fn new(workspace: &mut Workspace<'a>, heads: Range<usize>, dim: usize) -> Self {
        let widened = workspace.take(GROUP_KEYS * padded_vectors::<S>(dim) / 2);
        Self { ahead: workspace.take(heads.len()), heads, widened }
    }

    /// Reads `side` for `rows`. Its last group prefetches the first of `then`.
    #[inline(always)]
    pub fn read(
        &mut self,
        simd: S,
        reader: Reader<S>,
        side: Side<'_>,
        then: Option<Side<'_>>,
        rows: Rows<'_, S>,
    ) {
        let Rows { vectors, stride, scores, score_stride, passes } = rows;
        let mut groups = side.groups().peekable();
        while let Some((group, quads)) = groups.next() {
            let following = groups.peek().map(|(next, _)| (side, *next));
            let following = following.or_else(|| Some((then?, then?.groups().next()?.0)));
            let (next_side, next_group) = following.unwrap_or((side, group));
            self.look_ahead(next_side.tensor, next_side.keys(next_group));

            let group = Group {
                tensor: side.tensor,
                heads: self.heads.clone(),
                first_slot: group * GROUP_KEYS + 4 * quads.start,
                quads: &side.keys(group).as_chunks().0[quads],
                ahead: self.ahead.as_flattened().as_chunks().0,
            };
            let rows = Rows { vectors, stride, scores, score_stride, passes };
            match reader {
                Reader::InRegisters(microkernel) => microkernel(simd, &group, rows),
                Reader::Widened(microkernel) => {
                    read_widened(simd, microkernel, &group, rows, self.widened)
                }
            }
        }
    }

    /// Lists the rows of `keys` in the order that memory has them, and prefetches their scales.
    #[inline(always)]
    fn look_ahead(&mut self, tensor: &Stored<'_>, keys: &[Offsets; GROUP_KEYS]) {
        let first = |rows: rows::Rows<'_>| {
            rows.bytes.as_ptr().addr() + rows.layout.offset([0, 0, self.heads.start])
        };
        let (start, [_, key_stride, head_stride]) =
            (first(tensor.rows), tensor.rows.layout.byte_strides);
        if head_stride < key_stride && self.heads.len() > 1 {
            for (key, rows) in
                keys.iter().zip(self.ahead.as_flattened_mut().chunks_exact_mut(self.heads.len()))
            {
                let mut row = start + key[0];
                for to in rows {
                    (*to, row) = (row, row + head_stride);
                }
            }
        } else {
            for (head, rows) in self.ahead.iter_mut().enumerate() {
                *rows = from_fn(|key| start + head * head_stride + keys[key][0]);
            }
        }
        if !tensor.scales.bytes.is_empty() {
            let (start, stride) = (first(tensor.scales), tensor.scales.layout.byte_strides[2]);
            for head in (0..self.heads.len()).step_by((LINE_BYTES / stride.max(1)).max(1)) {
                keys.iter().for_each(|key| prefetch(start + head * stride + key[1]));
            }
        }
    }
}

fn read_widened<S: Simd>(
    simd: S,
    microkernel: Microkernel<S>,
    group: &Group<'_>,
    rows: Rows<'_, S>,
    widened: &mut [[S::Vector; 2]],
) {
    let (tensor, keys) = (*group.tensor, group.quads.as_flattened());
    let row_len = padded_vectors::<S>(tensor.dim) / 2;
    let row_bytes = row_len * size_of::<[S::Vector; 2]>();
    let offsets: [Offsets; GROUP_KEYS] = from_fn(|key| [key * row_bytes, 0]);
    let head_scores = rows.scores.len() / group.heads.len();
    let head_len = head_scores / rows.score_stride * rows.stride;
    let ahead = group.ahead.as_flattened().chunks_exact(GROUP_KEYS);
    for (index, (head, ahead)) in group.heads.clone().zip(ahead).enumerate() {
        let to = Pairs { pairs: widened, key_stride: row_len, pair_stride: 1 };
        simd.enter(
            #[inline(always)]
            move || {
                tensor.widen(simd, keys, head, to, |key| {
                    let row = ahead[key]..ahead[key] + tensor.rows.layout.row_bytes;
                    row.step_by(LINE_BYTES).for_each(prefetch);
                });
            },
        );
        let bytes = bytemuck::cast_slice(widened.as_flattened());
        let plain = |bytes, row_bytes| rows::Rows {
            bytes,
            layout: RowLayout { row_bytes, byte_strides: [0; 3] },
        };
        let dim = row_bytes / size_of::<f32>();
        let group = Group {
            tensor: &Stored::new(
                plain(bytes, row_bytes),
                plain(&[], 0),
                DType::F32,
                KvFormat::Elements,
                dim,
            ),
            heads: 0..1,
            first_slot: group.first_slot,
            quads: &offsets.as_chunks().0[..group.quads.len()],
            ahead: &[[bytes.as_ptr().addr(); 4]; GROUP_KEYS / 4],
        };
        let vectors = &mut rows.vectors[index * head_len..];
        microkernel(
            simd,
            &group,
            Rows { vectors, scores: &mut rows.scores[index * head_scores..], ..rows },
        );
    }
}
