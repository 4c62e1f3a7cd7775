//! Turns a block's scores into weights in bf16 parts, against a reference that may rise.

use super::{tile::Operand, vectors::Vectors};
use crate::cpu::simd::{Simd, avx512::Vector};

/// Each row's largest score that is not NaN, and at least `f32::MIN`.
#[inline(always)]
pub fn peak(Vectors(simd, _): Vectors, scores: &Operand) -> Vector {
    let mut peaks = [simd.splat(f32::MIN); 4];
    for (key, &score) in scores.as_flattened().iter().enumerate() {
        peaks[key % 4] = simd.max(score, peaks[key % 4]);
    }
    simd.max(simd.max(peaks[0], peaks[1]), simd.max(peaks[2], peaks[3]))
}

/// Stores the weights of a pair of keys in each part of `to`, and gives their sum.
#[inline(always)]
pub fn weigh(
    ops: Vectors,
    (scores, reference, gain): (&Operand, Vector, Vector),
    to: &mut [Operand],
    half: usize,
    pair: usize,
) -> Vector {
    let (simd, pair, scores) = (ops.0, pair % 16, scores.as_flattened());
    let a = ops.exp2(simd.mul(simd.sub(scores[2 * pair], reference), gain), to.len() > 1);
    let b = ops.exp2(simd.mul(simd.sub(scores[2 * pair + 1], reference), gain), to.len() > 1);
    put(ops, [a, b], to, half, pair)
}

/// With one part, the weights are cut short and not rounded.
#[inline(always)]
fn put(ops: Vectors, [a, b]: [Vector; 2], to: &mut [Operand], half: usize, pair: usize) -> Vector {
    let simd = ops.0;
    let [large, small] = to else {
        to[0][half][pair] = ops.pair(a, b);
        return simd.add(ops.high(a), ops.high(b));
    };
    let (of_a, of_b) = (ops.nearest(a), ops.nearest(b));
    large[half][pair] = ops.pair(of_a, of_b);
    small[half][pair] = ops.pair(ops.nearest(simd.sub(a, of_a)), ops.nearest(simd.sub(b, of_b)));
    simd.add(a, b)
}

/// Makes a block's peak the reference of `lanes`, and weighs the block again. Gives the references,
/// the factor that earlier weights need, and the block's sum. No other lane changes.
#[inline(never)]
pub fn raise(
    ops: Vectors,
    lanes: u32,
    (scores, old, gain): (&Operand, Vector, Vector),
    weights: &mut [Operand],
    half: usize,
) -> [Vector; 3] {
    let simd = ops.0;
    ops.enter(
        #[inline(always)]
        move || {
            let (new, mut sum) = (simd.select_lanes(lanes, peak(ops, scores), old), simd.zero());
            for pair in 0..16 {
                sum = simd.add(sum, weigh(ops, (scores, new, gain), weights, half, pair));
            }
            [new, ops.exp2(simd.mul(simd.sub(old, new), gain), true), sum]
        },
    )
}

/// Moves a block's weights from one reference to a higher one. Where they are equal, no bit changes.
#[inline(never)]
pub fn rescale(ops: Vectors, [old, new, gain]: [Vector; 3], weights: &mut [Operand], half: usize) {
    let (simd, parts) = (ops.0, weights.len());
    ops.enter(
        #[inline(always)]
        move || {
            let (lanes, factor) = (
                simd.differing_lanes(old, new),
                ops.exp2(simd.mul(simd.sub(old, new), gain), true),
            );
            // A smaller weight could become subnormal, which is a hundred times slower.
            let least = simd.div(simd.splat(1e-28), factor);
            for pair in 0..16 {
                let kept = [weights[0][half][pair], weights[parts - 1][half][pair]];
                let mut both = [simd.zero(); 2];
                for &part in &kept[..parts] {
                    both = [simd.add(both[0], ops.low(part)), simd.add(both[1], ops.high(part))];
                }
                for weight in &mut both {
                    *weight = simd.mul(simd.zero_where_less(*weight, least, *weight), factor);
                    if parts == 1 {
                        *weight = ops.nearest(*weight);
                    }
                }
                put(ops, both, weights, half, pair);
                for (part, kept) in weights.iter_mut().zip(kept) {
                    part[half][pair] = simd.select_lanes(lanes, part[half][pair], kept);
                }
            }
        },
    );
}
