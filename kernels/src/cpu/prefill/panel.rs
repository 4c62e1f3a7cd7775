//! A panel of query rows, one in each lane, and its online softmax.

use std::ops::Range;

use super::{Sizes, ahead::Paced, microkernel};
use crate::cpu::{
    call::{Call, Query},
    element::widen_from,
    math::exp,
    results::{Results, Softmax},
    scores::{alibi_terms, apply_softcap, apply_tensors},
    simd::{MAX_LANES, Simd, lanes, lanes_mut},
};

/// What a panel keeps for each row besides its query and its output. Each is one step deep.
/// Key indices are held as f32, which is exact up to the limit on keys.
#[derive(Clone, Copy)]
enum State {
    Max,
    Sum,
    FirstKey,
    EndKey,
    NegatedSlope,
    NearestKey,
}

pub const STATE_DEPTH: usize = State::NearestKey as usize + 1;

/// A tile of widened keys and values, and the prefetching of the next.
pub struct KeyTile<'a> {
    pub first_key: usize,
    pub k: &'a [f32],
    pub v: &'a [f32],
    pub ahead: Paced<'a>,
}

/// A view of one panel in the workspace. Each buffer is `[depth][width]` vectors.
pub struct Panel<'a, S: Simd> {
    simd: S,
    call: &'a Call<'a>,
    sizes: &'a Sizes,
    kv_head: usize,
    rows: Range<usize>,
    /// A sequence's last panel is only as wide as its rows need.
    width: usize,
    q: &'a mut [S::Vector],
    out: &'a mut [S::Vector],
    state: &'a mut [S::Vector],
}

impl<'a, S: Simd> Panel<'a, S> {
    pub fn new(
        simd: S,
        call: &'a Call<'a>,
        sizes: &'a Sizes,
        kv_head: usize,
        rows: Range<usize>,
        memory: &'a mut [S::Vector],
    ) -> Self {
        let width = rows.len().div_ceil(S::LANES);
        let (q, rest) = memory.split_at_mut(sizes.q_depth * width);
        let (out, rest) = rest.split_at_mut(sizes.out_depth * width);
        let state = &mut rest[..STATE_DEPTH * width];
        Self { simd, call, sizes, kv_head, rows, width, q, out, state }
    }

    /// The queries in the lanes of one vector.
    #[inline(always)]
    fn queries(&self, vector: usize) -> impl Iterator<Item = Query> + use<S> {
        let start = self.rows.start + vector * S::LANES;
        self.call.queries(self.kv_head, start..self.rows.end.min(start + S::LANES))
    }

    #[inline(always)]
    fn lane(&mut self, state: State, query: &Query) -> &mut f32 {
        &mut lanes_mut(self.state)
            [state as usize * self.width * S::LANES + query.row - self.rows.start]
    }

    /// Reads, scales and transposes the queries, by way of `staging`, and starts the softmax.
    pub fn load(&mut self, staging: &mut [S::Vector]) {
        let (simd, call, stride) = (self.simd, self.call, self.sizes.k_stride);
        simd.enter(
            #[inline(always)]
            || {
                self.out.fill(simd.zero());
                self.state.fill(simd.zero());
                self.state[..self.width].fill(simd.splat(f32::MIN));
                for vector in 0..self.width {
                    let mut rows = staging.chunks_exact_mut(stride).take(S::LANES);
                    for (query, row) in self.queries(vector).zip(&mut rows) {
                        widen_from(simd, call.q.layout.dtype(), call.q.row(query.index), row);
                        self.load_state(&query);
                    }
                    rows.for_each(|idle| idle.fill(simd.zero()));
                    for (column, to) in self.q.chunks_exact_mut(S::LANES * self.width).enumerate() {
                        simd.transpose(&staging[column..], stride, &mut to[vector..], self.width);
                    }
                }
                for q in self.q.iter_mut() {
                    *q = simd.mul(*q, simd.splat(call.params.q_scale));
                }
            },
        );
    }

    #[inline(always)]
    fn load_state(&mut self, query: &Query) {
        let keys = self.call.visible_keys(query.token);
        *self.lane(State::FirstKey, query) = keys.start as i32 as f32;
        *self.lane(State::EndKey, query) = keys.end as i32 as f32;
        if let Some(slopes) = self.call.alibi_slopes {
            let (negated_slope, nearest) = alibi_terms(self.call, slopes, query);
            *self.lane(State::NegatedSlope, query) = negated_slope;
            *self.lane(State::NearestKey, query) = nearest;
        }
    }

    /// Transposes the output back, by way of `staging`, and writes it.
    pub fn store(&mut self, staging: &mut [S::Vector], results: &mut Results<'_>) {
        let (simd, stride) = (self.simd, self.sizes.v_stride);
        let columns = self.call.params.v_head_dim.div_ceil(S::LANES);
        simd.enter(
            #[inline(always)]
            || {
                for vector in 0..self.width {
                    for column in 0..columns {
                        let from = &self.out[column * S::LANES * self.width + vector..];
                        simd.transpose(from, self.width, &mut staging[column..], stride);
                    }
                    for (query, row) in self.queries(vector).zip(staging.chunks_exact_mut(stride)) {
                        let (max, sum) =
                            (*self.lane(State::Max, &query), *self.lane(State::Sum, &query));
                        results.write(simd, &query, &mut row[..columns], Softmax { max, sum });
                    }
                }
            },
        );
    }

    /// Adds `keys`, which are in `tile`, to the softmax and the output.
    pub fn attend(
        &mut self,
        keys: Range<usize>,
        tile: &mut KeyTile<'_>,
        scratch: [&mut [S::Vector]; 2],
        ahead: &mut Paced<'_>,
    ) {
        match self.width {
            _ if keys.is_empty() => {}
            1 => self.attend_to::<1>(keys, tile, scratch, ahead),
            3 if const { S::PANEL_VECTORS >= 3 } => self.attend_to::<3>(keys, tile, scratch, ahead),
            4 if const { S::PANEL_VECTORS >= 4 } => self.attend_to::<4>(keys, tile, scratch, ahead),
            _ => self.attend_to::<2>(keys, tile, scratch, ahead),
        }
    }

    /// Each stage is a function of its own, so that it has all the registers.
    fn attend_to<const W: usize>(
        &mut self,
        keys: Range<usize>,
        tile: &mut KeyTile<'_>,
        [scores, staging]: [&mut [S::Vector]; 2],
        ahead: &mut Paced<'_>,
    ) {
        let (simd, scores) = (self.simd, scores.as_chunks_mut::<W>().0);
        simd.enter(
            #[inline(always)]
            || self.score(&keys, tile, scores, ahead),
        );
        let scores = &mut scores[..keys.len()];
        let correction = simd.enter(
            #[inline(always)]
            || {
                self.apply_features(&keys, scores);
                if self.call.mask.is_some() || self.call.bias.is_some() {
                    self.add_tensors(&keys, scores, staging);
                }
                self.hide_edges(&keys, scores);
                self.exponentiate(scores)
            },
        );
        simd.enter(
            #[inline(always)]
            || self.add_values(&keys, tile, scores, correction, ahead),
        );
    }

    #[inline(always)]
    fn state<const W: usize>(&mut self, state: State) -> &mut [S::Vector; W] {
        &mut self.state.as_chunks_mut().0[state as usize]
    }

    #[inline(always)]
    fn score<const W: usize>(
        &self,
        keys: &Range<usize>,
        tile: &mut KeyTile<'_>,
        scores: &mut [[S::Vector; W]],
        ahead: &mut Paced<'_>,
    ) {
        let (simd, stride) = (self.simd, self.sizes.k_stride * S::LANES);
        let q = &self.q.as_chunks().0[..self.call.params.head_dim];
        for (key, scores) in
            keys.clone().step_by(S::BROADCASTS).zip(scores.chunks_exact_mut(S::BROADCASTS))
        {
            tile.ahead.step();
            ahead.step();
            let mut sums = microkernel::zeros(simd);
            let k = &tile.k[(key - tile.first_key) * stride..];
            microkernel::accumulate(simd, k, [stride, 1], q, &mut sums);
            for (scores, sums) in scores.iter_mut().zip(sums) {
                *scores = sums;
            }
        }
    }

    #[inline(always)]
    fn apply_features<const W: usize>(
        &mut self,
        keys: &Range<usize>,
        scores: &mut [[S::Vector; W]],
    ) {
        let (simd, call) = (self.simd, self.call);
        apply_softcap(simd, call, scores.as_flattened_mut());
        if call.alibi_slopes.is_some() {
            let slopes = *self.state::<W>(State::NegatedSlope);
            let nearest = *self.state::<W>(State::NearestKey);
            for (key, scores) in keys.clone().zip(scores.iter_mut()) {
                let key = simd.splat(key as i32 as f32);
                for w in 0..W {
                    let distance = simd.max(simd.sub(key, nearest[w]), simd.sub(nearest[w], key));
                    scores[w] = simd.mul_add(slopes[w], distance, scores[w]);
                }
            }
        }
    }

    /// The bias and the mask have a row for each query, so what they add to the scores is worked out
    /// in rows of `staging` and then transposed.
    #[inline(always)]
    fn add_tensors<const W: usize>(
        &self,
        keys: &Range<usize>,
        scores: &mut [[S::Vector; W]],
        staging: &mut [S::Vector],
    ) {
        let (simd, stride) = (self.simd, keys.len().div_ceil(S::LANES));
        let (staging, lowest) = (&mut staging[..S::LANES * stride], simd.splat(f32::MIN));
        for w in 0..W {
            staging.fill(simd.zero());
            for (query, row) in self.queries(w).zip(staging.chunks_exact_mut(stride)) {
                apply_tensors(self.call, &query, keys.clone(), lanes_mut(row));
            }
            for (column, scores) in scores.chunks_mut(S::LANES).enumerate() {
                let mut terms = [simd.zero(); MAX_LANES];
                simd.transpose(&staging[column..], stride, &mut terms, 1);
                for (scores, &term) in scores.iter_mut().zip(&terms) {
                    scores[w] = simd.select_less(term, lowest, term, simd.add(scores[w], term));
                }
            }
        }
    }

    /// Masks the keys that only some rows see. Most tiles have none.
    #[inline(always)]
    fn hide_edges<const W: usize>(&mut self, keys: &Range<usize>, scores: &mut [[S::Vector; W]]) {
        let (simd, hidden) = (self.simd, self.simd.splat(f32::NEG_INFINITY));
        let (first, end) = (*self.state::<W>(State::FirstKey), *self.state::<W>(State::EndKey));
        let latest_first = lanes(&first)[self.rows.len() - 1] as usize;
        let earliest_end = lanes(&end)[0] as usize;
        for key in keys.start..keys.end.min(latest_first) {
            let (scores, key) = (&mut scores[key - keys.start], simd.splat(key as i32 as f32));
            for w in 0..W {
                scores[w] = simd.select_less(key, first[w], hidden, scores[w]);
            }
        }
        for key in keys.start.max(earliest_end)..keys.end {
            let (scores, key) = (&mut scores[key - keys.start], simd.splat(key as i32 as f32));
            for w in 0..W {
                scores[w] = simd.select_less(key, end[w], scores[w], hidden);
            }
        }
    }

    /// Turns scores into weights, and gives the factor that brings earlier sums to their scale.
    #[inline(always)]
    fn exponentiate<const W: usize>(&mut self, scores: &mut [[S::Vector; W]]) -> [S::Vector; W] {
        let (simd, before) = (self.simd, *self.state::<W>(State::Max));
        let mut max = before;
        for scores in scores.iter() {
            for w in 0..W {
                max[w] = simd.max(scores[w], max[w]);
            }
        }
        let mut sum = [simd.zero(); W];
        for scores in scores {
            for w in 0..W {
                scores[w] = exp(simd, simd.sub(scores[w], max[w]));
                sum[w] = simd.add(sum[w], scores[w]);
            }
        }
        *self.state(State::Max) = max;
        let (mut correction, total) = (before, self.state::<W>(State::Sum));
        for w in 0..W {
            correction[w] = exp(simd, simd.sub(before[w], max[w]));
            total[w] = simd.mul_add(total[w], correction[w], sum[w]);
        }
        correction
    }

    #[inline(always)]
    fn add_values<const W: usize>(
        &mut self,
        keys: &Range<usize>,
        tile: &mut KeyTile<'_>,
        weights: &[[S::Vector; W]],
        correction: [S::Vector; W],
        ahead: &mut Paced<'_>,
    ) {
        let (simd, stride) = (self.simd, self.sizes.v_stride * S::LANES);
        let v = &tile.v[(keys.start - tile.first_key) * stride..];
        let outs = self.out.as_chunks_mut::<W>().0.chunks_exact_mut(S::BROADCASTS);
        for (dim, out) in (0..self.call.params.v_head_dim).step_by(S::BROADCASTS).zip(outs) {
            tile.ahead.step();
            ahead.step();
            // Summing a tile on its own, and adding that, loses less over a long sequence.
            let mut sums = microkernel::zeros(simd);
            microkernel::accumulate(simd, &v[dim..], [1, stride], weights, &mut sums);
            for i in 0..S::BROADCASTS {
                for w in 0..W {
                    out[i][w] = simd.mul_add(out[i][w], correction[w], sums[i][w]);
                }
            }
        }
    }
}
