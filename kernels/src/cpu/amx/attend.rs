//! One panel of rows against one staged branch: both products, and the softmax between them.
//!
//! The weights of a block are found between the tile instructions that score the block two later.
//! There is no pass for the maximum. A row's *reference* is the largest score of its first block,
//! and is raised only if a later block's weights grow too large.

use std::{array::from_fn, f32::consts::LOG2_E};

use super::{
    multiply::{multiply, take},
    scheme::{Scheme, parts},
    staging::Staging,
    tile::{BLOCKS, Branch, LEAF_BLOCKS, Operand},
    unit::Unit,
    vectors::Vectors,
    weights::{peak, raise, rescale, weigh},
};
use crate::cpu::{
    call::Call,
    leaf::{LEAF_KEYS, Leaf},
    lookahead::Lookahead,
    math::tanh,
    prefill::sweep::Panel,
    query::Query,
    simd::{
        Simd,
        avx512::{Avx512, Vector},
        lanes_mut,
    },
    softmax::biases,
    tree::State,
    workspace::Workspace,
};

/// The most that a block's weights may add up to.
const MOST_WEIGHT: f32 = 4096.0;

/// A block's scores: for each 16 rows, a vector for each key.
type Scores = [Operand; 2];

/// What a panel needs only while it attends.
pub struct Scratch<'a> {
    scores: &'a mut [Scores],
    /// For each block that is seen and each part: for each 16 rows, a vector for each two keys.
    weights: &'a mut [Operand],
    /// What each of those blocks was weighed against.
    references: &'a mut [[Vector; 2]],
    /// For each block of a leaf, what ALiBi and the bias add.
    biases: &'a mut [Scores],
}

impl<'a> Scratch<'a> {
    pub fn new(workspace: &mut Workspace<'a>) -> Self {
        Self {
            scores: workspace.take(2),
            weights: workspace.take(2 * BLOCKS),
            references: workspace.take(BLOCKS),
            biases: workspace.take(LEAF_BLOCKS),
        }
    }
}

/// One panel's pass over one branch.
pub struct Pass<'a> {
    pub ops: Vectors,
    pub call: &'a Call<'a>,
    pub branch: &'a Branch<'a>,
    pub staging: &'a Staging<'a>,
    pub panel: Panel<'a>,
    pub q: &'a [Operand],
    /// A bit for each block that some row sees, and for each that all see whole.
    pub seen: u32,
    pub solid: u32,
}

impl Pass<'_> {
    /// Fills `state`. The tiles of sums are zero before and after.
    pub fn attend(
        &self,
        unit: &mut Unit,
        scratch: &mut Scratch<'_>,
        state: State<'_, Avx512>,
        ahead: &mut Lookahead<'_>,
    ) {
        let attend = match (self.staging.scheme.0, self.panel.queries.len() > 16) {
            (1, false) => Self::attend_by::<1, 1>,
            (1, true) => Self::attend_by::<1, 2>,
            (3, false) => Self::attend_by::<3, 1>,
            (3, true) => Self::attend_by::<3, 2>,
            (5, false) => Self::attend_by::<5, 1>,
            (5, true) => Self::attend_by::<5, 2>,
            (_, false) => Self::attend_by::<6, 1>,
            (_, true) => Self::attend_by::<6, 2>,
        };
        attend(self, unit, scratch, state, ahead);
    }

    /// The same, for one scheme and `HALVES` times 16 rows.
    fn attend_by<const SCHEME: usize, const HALVES: usize>(
        &self,
        unit: &mut Unit,
        scratch: &mut Scratch<'_>,
        state: State<'_, Avx512>,
        lookahead: &mut Lookahead<'_>,
    ) {
        let Self { ops, call, staging, q, .. } = *self;
        let (simd, spec) = (ops.0, call.spec);
        // A positive scale keeps the order of scores, so it can wait until they are exponentiated.
        let is_plain = !(spec.softcap || spec.alibi || spec.bias) && call.q_scale > 1e-30;
        let scale = if is_plain { call.q_scale } else { 1.0 };
        let (mut blocks, mut count) = ([0; BLOCKS], 0);
        for block in (0..BLOCKS).filter(|block| self.seen >> block & 1 != 0) {
            (blocks[count], count) = (block, count + 1);
        }
        ops.enter(
            #[inline(always)]
            move || {
                let (terms, sum_terms) = const { (Scheme(SCHEME).scores(), Scheme(SCHEME).sums()) };
                let ([k_parts, q_parts], [v_parts, w_parts]) = (parts(terms), parts(sum_terms));
                let (blocks, steps, mut ahead) = (&blocks[..count], q.len() / q_parts, *lookahead);
                let operands = |block: usize| {
                    let keys = &staging.keys[block * steps * k_parts..];
                    keys.chunks_exact(k_parts).zip(q.chunks_exact(q_parts))
                };
                let [mut scores, mut next] =
                    scratch.scores.get_disjoint_mut([0, 1]).expect("there are two");
                for (index, &block) in blocks.iter().enumerate().take(2) {
                    for (keys, q) in operands(block) {
                        multiply::<HALVES>(unit, terms, keys, q, || {});
                    }
                    if index == 0 {
                        take::<HALVES>(unit, scores.each_mut(), || {});
                    }
                }

                let gain = simd.splat(scale * LOG2_E);
                let (mut references, mut totals) =
                    ([simd.splat(f32::MIN); HALVES], [simd.zero(); HALVES]);
                // The blocks before `stale` were weighed against a reference that has been raised.
                let (mut biased_leaf, mut stale) = (usize::MAX, [0; HALVES]);
                for (index, &block) in blocks.iter().enumerate() {
                    if !is_plain {
                        self.apply_options(block, scores, (scratch.biases, &mut biased_leaf));
                    }
                    if self.solid >> block & 1 == 0 {
                        self.hide(block, scores);
                    }
                    if index == 0 {
                        references = from_fn(
                            #[inline(always)]
                            |half| peak(ops, &scores[half]),
                        );
                    }

                    let weights = &mut scratch.weights[index * w_parts..][..w_parts];
                    let (mut sums, mut pair, mut due) = ([simd.zero(); HALVES], 0, 0);
                    // Spreads the block's 16 pairs of keys evenly over this many places.
                    macro_rules! weigh_share {
                        ($places:expr) => {
                            #[inline(always)]
                            || {
                                due += 16;
                                while due > 0 {
                                    for half in 0..HALVES {
                                        let from = (&scores[half], references[half], gain);
                                        sums[half] = simd
                                            .add(sums[half], weigh(ops, from, weights, half, pair));
                                    }
                                    (pair, due) = (pair + 1, due - $places as isize);
                                }
                            }
                        };
                    }
                    if let Some(&later) = blocks.get(index + 2) {
                        let places = 2 * HALVES * (1 + steps * terms.len());
                        take::<HALVES>(unit, next.each_mut(), weigh_share!(places));
                        for (keys, q) in operands(later) {
                            multiply::<HALVES>(unit, terms, keys, q, weigh_share!(places));
                            ahead.step();
                        }
                    } else {
                        if index + 1 < count {
                            take::<HALVES>(unit, next.each_mut(), || {});
                        }
                        for _ in 0..4 {
                            run(weigh_share!(4));
                            ahead.step();
                        }
                    }

                    for half in 0..HALVES {
                        if let lanes @ 1.. = ops.lanes_over(sums[half], MOST_WEIGHT) {
                            let from = (&scores[half], references[half], gain);
                            let factor;
                            [references[half], factor, sums[half]] =
                                raise(ops, lanes, from, weights, half);
                            (totals[half], stale[half]) = (simd.mul(totals[half], factor), index);
                        }
                        totals[half] = simd.add(totals[half], sums[half]);
                        scratch.references[index][half] = references[half];
                    }
                    std::mem::swap(&mut scores, &mut next);
                }
                for half in 0..HALVES {
                    let blocks =
                        scratch.weights.chunks_exact_mut(w_parts).zip(&*scratch.references);
                    for (weights, old) in blocks.take(stale[half]) {
                        rescale(ops, [old[half], references[half], gain], weights, half);
                    }
                }

                let (low, high) = state.sums.split_at_mut(state.strides.row);
                for (half, sums) in [&mut *low, &mut *high].into_iter().enumerate().take(HALVES) {
                    let (least, reference) = (simd.splat(f32::MIN), references[half]);
                    let max = simd.max(least, simd.mul(reference, simd.splat(scale)));
                    let max = simd.select_less(least, reference, max, least);
                    state.maxima[16 * half..][..16].copy_from_slice(lanes_mut(&mut [max]));
                    sums[0] = totals[half];
                }
                let [low, high] =
                    [low, high].map(|sums| bytemuck::cast_slice_mut::<_, Operand>(&mut sums[1..]));
                for ((low, high), values) in
                    low.iter_mut().zip(high).zip(staging.values.chunks_exact(BLOCKS * v_parts))
                {
                    for (&block, weights) in
                        blocks.iter().zip(scratch.weights.chunks_exact(w_parts))
                    {
                        let values = &values[block * v_parts..][..v_parts];
                        multiply::<HALVES>(unit, sum_terms, values, weights, || {});
                        ahead.step();
                    }
                    take::<HALVES>(unit, [low, high], || {});
                }
                *lookahead = ahead;
            },
        );
    }

    /// The leaf that has `block`, and which of its blocks that is.
    #[inline(always)]
    fn locate(&self, block: usize) -> (&Leaf<'_>, usize) {
        (&self.branch[block / LEAF_BLOCKS], block % LEAF_BLOCKS)
    }

    /// A hidden key's score is replaced rather than added to, so a NaN in its K goes no further.
    #[inline(always)]
    fn hide(&self, block: usize, scores: &mut Scores) {
        let (leaf, block) = self.locate(block);
        for (rows, scores) in self.panel.rows(leaf).chunks(16).zip(scores) {
            let mut words = [0; 16];
            for (word, slots) in words.iter_mut().zip(bytemuck::cast_slice::<_, [u32; 4]>(rows)) {
                *word = slots[block];
            }
            for (bit, score) in (0..).zip(scores.as_flattened_mut()) {
                *score = self.ops.shown(*score, words, bit);
            }
        }
    }

    /// Scales a block's scores, and caps and biases them. `added` is kept for the leaf `of_leaf`.
    #[inline(never)]
    fn apply_options(
        &self,
        block: usize,
        scores: &mut Scores,
        (added, of_leaf): (&mut [Scores], &mut usize),
    ) {
        let Self { ops, call, panel: Panel { first_row, queries, .. }, .. } = *self;
        let (simd, (leaf, block)) = (ops.0, self.locate(block));
        let is_biased = call.spec.alibi || queries.iter().any(Query::has_bias);
        ops.enter(
            #[inline(always)]
            move || {
                if is_biased && std::mem::replace(of_leaf, leaf.number) != leaf.number {
                    for (row, query) in queries.iter().enumerate() {
                        let mut vectors = [simd.zero(); LEAF_KEYS / 16];
                        if leaf.rows[first_row + row] != 0 {
                            biases(simd, call, leaf, query, &mut vectors);
                        }
                        for (index, vector) in vectors.into_iter().enumerate() {
                            added[index / 2][row / 16][index % 2][row % 16] = vector;
                        }
                    }
                }
                let tiles = scores.as_flattened_mut().iter_mut().zip(added[block].as_flattened());
                for (scores, added) in tiles.take(2 * queries.len().div_ceil(16)) {
                    for score in &mut *scores {
                        *score = simd.mul(*score, simd.splat(call.q_scale));
                        if let Some(cap) = call.softcap {
                            *score = simd.mul(
                                simd.splat(cap),
                                tanh(simd, simd.mul(*score, simd.splat(cap.recip()))),
                            );
                        }
                    }
                    if is_biased {
                        for (score, added) in scores.iter_mut().zip(ops.transpose(added)) {
                            *score = simd.add(*score, added);
                        }
                    }
                }
            },
        );
    }
}

#[inline(always)]
fn run(mut work: impl FnMut()) {
    work()
}
