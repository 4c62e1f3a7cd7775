//! Widens one head of a leaf into the strips that [`Product`](super::product::Product) streams.

use super::product::Order;
use crate::{
    Spec,
    cpu::{
        call::Call,
        format::{Offsets, Pairs, Stored, padded_vectors},
        leaf::{LEAF_KEYS, Leaf, span},
        lookahead::Lookahead,
        simd::{Simd, lanes, summed_lane},
        workspace::Workspace,
    },
};

/// A strip of V has a pair for each key, and one more so that strips fall in different sets of L1.
const VALUE_STRIP_LEN: usize = LEAF_KEYS + 1;

/// Widening this many keys takes about as long as the product takes between two prefetches.
const KEYS_TO_A_STEP: usize = 4;

pub struct Staging<'a, S: Simd> {
    /// K transposed: a strip for each two vectors of keys, with a pair for each dimension.
    keys: &'a mut [[S::Vector; 2]],
    key_strip_len: usize,
    /// A strip for each two vectors of dimensions.
    values: &'a mut [[S::Vector; 2]],
    /// One vector's worth of keys, before they are transposed.
    rows: &'a mut [[S::Vector; 2]],
}

impl<'a, S: Simd> Staging<'a, S> {
    pub fn new(workspace: &mut Workspace<'a>, spec: &Spec) -> Self {
        let key_strip_len = spec.head_dim.next_multiple_of(S::LANES);
        Self {
            keys: workspace.take(LEAF_KEYS / (2 * S::LANES) * key_strip_len),
            key_strip_len,
            values: workspace.take(padded_vectors::<S>(spec.v_head_dim) / 2 * VALUE_STRIP_LEN),
            rows: workspace.take(S::LANES * padded_vectors::<S>(spec.head_dim) / 2),
        }
    }

    pub fn keys(&self) -> (&[[S::Vector; 2]], usize) {
        (self.keys, self.key_strip_len)
    }

    pub fn values(&self) -> (&[[S::Vector; 2]], usize) {
        (self.values, VALUE_STRIP_LEN)
    }

    /// About how many steps of prefetching [`fill`](Self::fill) takes.
    pub fn steps(leaf: &Leaf<'_>) -> usize {
        2 * span(leaf.seen, KEYS_TO_A_STEP).len()
    }

    /// Stages the vectors of slots from the first that is seen to the last.
    pub fn fill(
        &mut self,
        simd: S,
        call: &Call<'_>,
        leaf: &Leaf<'_>,
        order: Order,
        ahead: &mut Lookahead<'_>,
    ) {
        let (table, row_len) = (leaf.table(), self.rows.len() / S::LANES);
        for column in span(leaf.seen, S::LANES) {
            let slots = column * S::LANES..(column + 1) * S::LANES;
            let rows = Pairs { pairs: self.rows, key_stride: row_len, pair_stride: 1 };
            widen(simd, &call.k, &table.k[slots.clone()], leaf.kv_head, rows, ahead);
            self.transpose(simd, column, order);
        }
        let columns = span(leaf.seen, S::LANES);
        let slots = columns.start * S::LANES..columns.end * S::LANES;
        let strips = Pairs {
            pairs: &mut self.values[slots.start..],
            key_stride: 1,
            pair_stride: VALUE_STRIP_LEN,
        };
        widen(simd, &call.v, &table.v[slots], leaf.kv_head, strips, ahead);
    }

    fn transpose(&mut self, simd: S, column: usize, order: Order) {
        let (rows, vectors) = (lanes(self.rows.as_flattened()), self.key_strip_len / S::LANES);
        let strip = &mut self.keys[column / 2 * self.key_strip_len..][..self.key_strip_len];
        let (row_len, half) = (rows.len() / S::LANES, column % 2);
        simd.enter(
            #[inline(always)]
            move || {
                for vector in 0..vectors {
                    for lane in (0..S::LANES / 4).map(|quad| 4 * quad) {
                        let mut square = [simd.zero(); 4];
                        for (key, quads) in square.iter_mut().enumerate() {
                            let first = key * row_len + vector * S::LANES + lane;
                            // SAFETY: these are four dimensions of each fourth of `LANES` rows.
                            *quads =
                                unsafe { simd.load_quads(rows.as_ptr().add(first), 4 * row_len) };
                        }
                        for (i, keys) in simd.transpose_quads(square).into_iter().enumerate() {
                            let step = match order {
                                Order::Plain => vector * S::LANES + lane + i,
                                Order::ByLanes => summed_lane::<S>(lane + i) * vectors + vector,
                            };
                            // SAFETY: either order is a permutation of the strip's steps.
                            unsafe { strip.get_unchecked_mut(step)[half] = keys };
                        }
                    }
                }
            },
        );
    }
}

#[inline(never)]
fn widen<S: Simd>(
    simd: S,
    tensor: &Stored<'_>,
    keys: &[Offsets],
    head: usize,
    to: Pairs<'_, S>,
    ahead: &mut Lookahead<'_>,
) {
    let mut lookahead = *ahead;
    *ahead = simd.enter(
        #[inline(always)]
        move || {
            tensor.widen(simd, keys, head, to, |key| {
                if key % KEYS_TO_A_STEP == 0 {
                    lookahead.step()
                }
            });
            lookahead
        },
    );
}
