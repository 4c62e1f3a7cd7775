//! Widens one head of a leaf into the strips that a panel is multiplied by.

use std::ops::Range;

use super::multiply::{Order, Strips};
use crate::{
    Spec,
    cpu::{
        call::Call,
        format::{Pairs, overlap, overlap_key, padded_vectors},
        leaf::{LEAF_KEYS, Leaf, Slots, span},
        lookahead::{KEYS_TO_A_STEP, Lookahead},
        product::{
            Product,
            pack::{self, Bound},
        },
        simd::{Simd, lanes, lanes_mut, summed_lane},
        workspace::Workspace,
    },
};

/// A strip of V has a pair for each key, and one more so that strips fall in different sets of L1.
const VALUE_STRIP_LEN: usize = LEAF_KEYS + 1;

pub struct Staging<'a, S: Simd> {
    /// K transposed: a strip for each two vectors of keys, with a pair for each dimension.
    keys: &'a mut [[S::Vector; 2]],
    key_strip_len: usize,
    /// A strip for each two vectors of dimensions.
    values: &'a mut [[S::Vector; 2]],
    /// Up to two vectors' worth of keys, before they are transposed or packed.
    rows: &'a mut [[S::Vector; 2]],
    /// What an integer stands for, in each key's row of K and of V.
    key_units: &'a mut [S::Vector],
    value_units: &'a mut [S::Vector],
}

/// The vectors of slots from the first that is seen to the last, in whole pairs if `P` takes pairs.
#[inline(always)]
pub fn columns<S: Simd, P: Product<S>>(seen: Slots) -> Range<usize> {
    let whole = span(seen, P::DEPTH * S::LANES);
    whole.start * P::DEPTH..whole.end * P::DEPTH
}

/// The vectors of a staged query or key that are multiplied.
#[inline(always)]
pub fn key_vectors<S: Simd, P: Product<S>>(dim: usize, order: Order) -> usize {
    match order {
        Order::Plain => dim.div_ceil(P::DEPTH * S::LANES),
        Order::ByLanes => (dim + overlap(dim)).div_ceil(S::LANES),
    }
}

impl<'a, S: Simd> Staging<'a, S> {
    pub fn new(workspace: &mut Workspace<'a>, spec: &Spec) -> Self {
        let key_strip_len = padded_vectors::<S>(spec.head_dim) * S::LANES;
        Self {
            keys: workspace.take(LEAF_KEYS / (2 * S::LANES) * key_strip_len),
            key_strip_len,
            values: workspace.take(padded_vectors::<S>(spec.v_head_dim) / 2 * VALUE_STRIP_LEN),
            rows: workspace
                .take(S::LANES * padded_vectors::<S>(spec.head_dim.max(spec.v_head_dim))),
            key_units: workspace.take(LEAF_KEYS / S::LANES),
            value_units: workspace.take(LEAF_KEYS / S::LANES),
        }
    }

    pub fn keys(&self) -> Strips<'_, S> {
        Strips { pairs: self.keys, stride: self.key_strip_len, units: Some(self.key_units) }
    }

    pub fn values(&self) -> Strips<'_, S> {
        Strips { pairs: self.values, stride: VALUE_STRIP_LEN, units: None }
    }

    pub fn value_units(&self) -> &[S::Vector] {
        self.value_units
    }

    /// About how many steps of prefetching [`fill`](Self::fill) takes.
    pub fn steps(leaf: &Leaf<'_>) -> usize {
        2 * span(leaf.seen, KEYS_TO_A_STEP).len()
    }

    /// Stages the [`columns`] that are seen.
    pub fn fill<P: Product<S>>(
        &mut self,
        simd: S,
        product: P,
        (call, order): (&Call<'_>, Order),
        leaf: &Leaf<'_>,
        ahead: &mut Lookahead<'_>,
    ) {
        let (table, columns) = (leaf.table(), columns::<S, P>(leaf.seen));
        let row_len = padded_vectors::<S>(call.k.dim) / 2;
        for column in columns.clone() {
            let slots = column * S::LANES..(column + 1) * S::LANES;
            let rows = Pairs { pairs: self.rows, key_stride: row_len, pair_stride: 1 };
            call.k.widen_while(simd, &table.k[slots], leaf.kv_head, rows, ahead);
            if const { P::DEPTH > 1 } {
                self.pack_keys(simd, product, column, row_len);
            } else if order == Order::ByLanes {
                for row in self.rows.chunks_exact_mut(row_len).take(S::LANES) {
                    overlap_key(lanes_mut(row.as_flattened_mut()), call.k.dim);
                }
            }
            self.transpose(simd, column, [row_len, key_vectors::<S, P>(call.k.dim, order)], order);
        }

        let slots = columns.start * S::LANES..columns.end * S::LANES;
        if const { P::DEPTH == 1 } {
            let pairs = &mut self.values[slots.start..];
            let strips = Pairs { pairs, key_stride: 1, pair_stride: VALUE_STRIP_LEN };
            return call.v.widen_while(simd, &table.v[slots], leaf.kv_head, strips, ahead);
        }
        let row_len = padded_vectors::<S>(call.v.dim) / 2;
        for first in slots.step_by(2 * S::LANES) {
            let rows = Pairs { pairs: self.rows, key_stride: row_len, pair_stride: 1 };
            call.v.widen_while(simd, &table.v[first..][..2 * S::LANES], leaf.kv_head, rows, ahead);
            self.pack_values(simd, product, first, row_len);
        }
    }

    fn pack_keys<P: Product<S>>(&mut self, simd: S, product: P, column: usize, row_len: usize) {
        let units = lanes_mut(&mut self.key_units[column..=column]);
        let rows = self.rows.chunks_exact_mut(row_len);
        product.enter(
            #[inline(always)]
            move || {
                for (unit, row) in units.iter_mut().zip(rows) {
                    *unit = pack::row(simd, product, row.as_flattened_mut());
                }
            },
        );
    }

    /// Pairs each of the vector of keys from slot `first` with the key that is a vector later.
    fn pack_values<P: Product<S>>(&mut self, simd: S, product: P, first: usize, row_len: usize) {
        let units = &mut lanes_mut(self.value_units)[first..][..2 * S::LANES];
        let (rows, strips) = (&mut self.rows[..2 * S::LANES * row_len], &mut *self.values);
        product.enter(
            #[inline(always)]
            move || {
                for (unit, row) in units.iter_mut().zip(rows.chunks_exact_mut(row_len)) {
                    *unit = pack::fit::<S, P>(simd, Bound::Peak, row.as_flattened_mut());
                }
                let (low, high) = rows.split_at(S::LANES * row_len);
                let keys = low.chunks_exact(row_len).zip(high.chunks_exact(row_len));
                for (step, (low, high)) in (first / 2..).zip(keys) {
                    for (strip, (low, high)) in low.iter().zip(high).enumerate() {
                        strips[strip * VALUE_STRIP_LEN + step] =
                            [product.pack([low[0], high[0]]), product.pack([low[1], high[1]])];
                    }
                }
            },
        );
    }

    /// Makes a column of the first `vectors` of each row, of which one starts every `row_len` pairs.
    fn transpose(&mut self, simd: S, column: usize, [row_len, vectors]: [usize; 2], order: Order) {
        assert!(vectors <= 2 * row_len);
        let rows = lanes(self.rows[..S::LANES * row_len].as_flattened());
        let strip = &mut self.keys[column / 2 * self.key_strip_len..][..vectors * S::LANES];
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
