//! The two inner loops of decode. Each widens a vector of K or V once for `R` rows, and keeps
//! `4 * R` accumulators in registers.

use super::{
    Matrix,
    group::{GROUP_KEYS, HeadKeys},
};
use crate::cpu::{
    element::Element,
    lookahead::Lookahead,
    simd::{Simd, lanes, lanes_mut},
};

/// How often each microkernel prefetches.
pub const STEPS: usize = GROUP_KEYS / 4;

/// The prefetching that a microkernel does on the side.
pub struct Ahead<'a, 'b> {
    pub lookahead: &'a mut Lookahead<'b>,
    pub lines: usize,
}

/// Writes `q . k` for `R` rows from `first_row`, four keys at a time.
#[inline(always)]
pub fn score<S: Simd, E: Element, const R: usize>(
    simd: S,
    keys: &HeadKeys<'_>,
    q: &Matrix<'_, S>,
    first_row: usize,
    scores: &mut Matrix<'_, S>,
    ahead: &mut Ahead<'_, '_>,
) {
    let (whole, has_tail) = keys.vectors::<S, E>();
    let q_rows: [_; R] = std::array::from_fn(|r| &q.vectors[(first_row + r) * q.stride..]);
    let q_whole = q_rows.map(|row| &row[..whole]);
    for first in (0..keys.keys.len()).step_by(4) {
        ahead.lookahead.step(ahead.lines);
        let rows = [keys.row(first), keys.row(first + 1), keys.row(first + 2), keys.row(first + 3)];
        let mut sums = [[simd.zero(); 4]; R];
        for index in 0..whole {
            for (key, row) in rows.iter().enumerate() {
                // SAFETY: `index` is below the count of whole vectors.
                let k = unsafe { row.load::<S, E>(simd, index) };
                for r in 0..R {
                    sums[r][key] = simd.mul_add(q_whole[r][index], k, sums[r][key]);
                }
            }
        }
        if has_tail {
            for (key, row) in rows.iter().enumerate() {
                let k = row.load_tail::<S, E>(simd);
                for r in 0..R {
                    sums[r][key] = simd.mul_add(q_rows[r][whole], k, sums[r][key]);
                }
            }
        }
        for (r, sums) in sums.into_iter().enumerate() {
            let at = (first_row + r) * scores.stride * S::LANES + keys.keys.start + first;
            lanes_mut(scores.vectors)[at..at + 4].copy_from_slice(&simd.sum4(sums));
        }
    }
}

/// Adds `weight * v` to `R` rows from `first_row`, up to four vectors of the head at a time.
#[inline(always)]
pub fn add_values<S: Simd, E: Element, const R: usize>(
    simd: S,
    keys: &HeadKeys<'_>,
    weights: &Matrix<'_, S>,
    first_row: usize,
    out: &mut Matrix<'_, S>,
    ahead: &mut Ahead<'_, '_>,
) {
    let weights: [_; R] = std::array::from_fn(|r| {
        &lanes(&weights.vectors[(first_row + r) * weights.stride..])[keys.keys.start..]
            [..keys.keys.len()]
    });
    let (whole, has_tail) = keys.vectors::<S, E>();
    let lines = (ahead.lines * STEPS).div_ceil(whole.max(1));
    let mut index = 0;
    macro_rules! columns {
        ($count:literal, |$row:ident, $column:pat_param| $load:expr) => {{
            ahead.lookahead.step(lines * $count);
            let mut sums = [[simd.zero(); $count]; R];
            for key in 0..keys.keys.len() {
                let $row = keys.row(key);
                for column in 0..$count {
                    let $column = index + column;
                    let v = $load;
                    for r in 0..R {
                        sums[r][column] =
                            simd.mul_add(simd.splat(weights[r][key]), v, sums[r][column]);
                    }
                }
            }
            for (r, sums) in sums.into_iter().enumerate() {
                let out = &mut out.vectors[(first_row + r) * out.stride + index..][..$count];
                for column in 0..$count {
                    out[column] = simd.add(out[column], sums[column]);
                }
            }
            $count
        }};
    }
    while index < whole {
        // SAFETY: each arm takes no more columns than there are whole vectors left.
        index += unsafe {
            match whole - index {
                1 => columns!(1, |row, column| row.load::<S, E>(simd, column)),
                2 | 3 => columns!(2, |row, column| row.load::<S, E>(simd, column)),
                _ => columns!(4, |row, column| row.load::<S, E>(simd, column)),
            }
        };
    }
    if has_tail {
        columns!(1, |row, _| row.load_tail::<S, E>(simd));
    }
}
