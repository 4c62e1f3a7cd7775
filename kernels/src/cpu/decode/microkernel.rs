//! The two inner loops of decode.
//!
//! Each step widens `N` vectors of K or V, uses them for `R` rows, and prefetches as many bytes as
//! it read, so that memory is busy all the while. `R * N` accumulators stay in registers.

#![expect(clippy::needless_range_loop, reason = "each index steps through several register tiles")]

use super::{
    Ahead, Matrix,
    split::{GROUP_KEYS, Group},
};
use crate::cpu::{
    element::Element,
    lookahead::LINE_BYTES,
    simd::{Simd, lanes, lanes_mut, prefetch},
};

/// `N`: four if the registers allow, or else two.
const fn vectors_per_step<S: Simd>(rows: usize) -> usize {
    if 4 * rows <= S::DECODE_ACCUMULATORS { 4 } else { 2 }
}

/// One loop's share of the prefetching.
struct Prefetcher {
    next: *const u8,
    advance: usize,
    lines: usize,
}

impl Prefetcher {
    /// For `steps` steps that read `step_bytes` each.
    #[inline(always)]
    fn new(ahead: &mut Ahead<'_>, steps: usize, step_bytes: usize) -> Self {
        // Several passes over the same keys each take their part.
        let advance = (step_bytes * ahead.share_in_64ths) >> 6;
        let lines = step_bytes.div_ceil(LINE_BYTES);
        match ahead.lookahead.take(steps * advance) {
            Some(next) => Self { next, advance, lines },
            None => Self { next: std::ptr::from_ref(ahead).cast(), advance: 0, lines },
        }
    }

    #[inline(always)]
    fn step(&mut self) {
        for line in 0..self.lines {
            prefetch(self.next.wrapping_add(line * LINE_BYTES));
        }
        self.next = self.next.wrapping_add(self.advance);
    }
}

/// Writes `q . k` for `R` rows from `first_row`. A step reads one vector of each of `N` keys.
#[inline(always)]
pub fn score<S: Simd, E: Element, const R: usize>(
    simd: S,
    group: &Group<'_>,
    q: &Matrix<'_, S>,
    first_row: usize,
    scores: &mut Matrix<'_, S>,
    ahead: &mut Ahead<'_>,
) {
    let ((whole, has_tail), n) = (group.vectors::<S, E>(), vectors_per_step::<S>(R));
    let mut q_rows = [&q.vectors[..0]; R];
    for (r, row) in q_rows.iter_mut().enumerate() {
        *row = &q.vectors[(first_row + r) * q.stride..][..whole];
    }
    let steps = GROUP_KEYS / n * q.stride;
    let mut prefetcher = Prefetcher::new(ahead, steps, n * S::LANES * E::SIZE);
    let mut dots = [[[0.0; 4]; GROUP_KEYS / 4]; R];
    for quad in 0..group.keys.len().min(GROUP_KEYS).div_ceil(4) {
        let mut sums = [[simd.zero(); 4]; R];
        for first in (0..4 / n).map(|part| part * n) {
            let rows: [_; 4] = std::array::from_fn(|key| group.row(4 * quad + key));
            for index in 0..whole {
                prefetcher.step();
                for key in (0..n / 2).map(|pair| first + 2 * pair) {
                    let from =
                        [rows[key].vector::<S, E>(index), rows[key + 1].vector::<S, E>(index)];
                    // SAFETY: `index` is below the count of whole vectors.
                    let [k0, k1] = unsafe { E::load_pair(simd, from) };
                    for r in 0..R {
                        sums[r][key] = simd.mul_add(q_rows[r][index], k0, sums[r][key]);
                        sums[r][key + 1] = simd.mul_add(q_rows[r][index], k1, sums[r][key + 1]);
                    }
                }
            }
            if has_tail {
                prefetcher.step();
                for key in first..first + n {
                    let k = rows[key].load_tail::<S, E>(simd);
                    for r in 0..R {
                        let q = q.vectors[(first_row + r) * q.stride + whole];
                        sums[r][key] = simd.mul_add(q, k, sums[r][key]);
                    }
                }
            }
        }
        for r in 0..R {
            dots[r][quad] = simd.sum4(sums[r]);
        }
    }
    for (r, dots) in dots.iter().enumerate() {
        let row = lanes_mut(&mut scores.vectors[(first_row + r) * scores.stride..]);
        row[group.keys.start..][..GROUP_KEYS].copy_from_slice(dots.as_flattened());
    }
}

/// Adds `weight * v` to `R` rows from `first_row`.
#[inline(always)]
pub fn add_values<S: Simd, E: Element, const R: usize>(
    simd: S,
    group: &Group<'_>,
    weights: &Matrix<'_, S>,
    first_row: usize,
    out: &mut Matrix<'_, S>,
    ahead: &mut Ahead<'_>,
) {
    // Copied side by side, the weights are all addressed from one register.
    let mut group_weights = [[0.0; GROUP_KEYS]; R];
    for (r, to) in group_weights.iter_mut().enumerate() {
        let row = lanes(&weights.vectors[(first_row + r) * weights.stride..]);
        to.copy_from_slice(&row[group.keys.start..][..GROUP_KEYS]);
    }
    // A load that steps from key to key leads the hardware prefetcher out of the page, so rows are
    // better. Columns need fewer registers, and widen adjacent 8-bit vectors together.
    if const { vectors_per_step::<S>(R) == 4 && E::SIZE > 1 } {
        let out = (&mut out.vectors[first_row * out.stride..], out.stride);
        return add_rows::<S, E, R>(simd, group, &mut group_weights, out, ahead);
    }
    let (whole, stride) = (group.vectors::<S, E>().0, out.stride);
    let mut column = 0;
    while column < stride {
        let (weights, out) = (&group_weights, &mut out.vectors[first_row * stride + column..]);
        column += match whole - column {
            4.. if const { vectors_per_step::<S>(R) == 4 } => {
                add_columns::<S, E, R, 4>(simd, group, column, weights, (out, stride), ahead)
            }
            2.. => add_columns::<S, E, R, 2>(simd, group, column, weights, (out, stride), ahead),
            _ => add_columns::<S, E, R, 1>(simd, group, column, weights, (out, stride), ahead),
        };
    }
}

/// Adds `N` vectors of each key, from `column` on, and returns `N`. A lone one may be a row's tail.
#[inline(always)]
fn add_columns<S: Simd, E: Element, const R: usize, const N: usize>(
    simd: S,
    group: &Group<'_>,
    column: usize,
    weights: &[[f32; GROUP_KEYS]; R],
    (out, out_stride): (&mut [S::Vector], usize),
    ahead: &mut Ahead<'_>,
) -> usize {
    let is_whole = column + N <= group.vectors::<S, E>().0;
    assert!(is_whole || N == 1);
    let mut prefetcher = Prefetcher::new(ahead, GROUP_KEYS, N * S::LANES * E::SIZE);
    let mut sums = [[simd.zero(); N]; R];
    for key in 0..group.keys.len().min(GROUP_KEYS) {
        prefetcher.step();
        let (row, mut v) = (group.row(key), [simd.zero(); N]);
        let from = |i| row.vector::<S, E>(column + i);
        if !is_whole {
            v[0] = row.load_tail::<S, E>(simd);
        } else if N == 1 {
            // SAFETY: the vector is whole.
            v[0] = unsafe { E::load(simd, from(0)) };
        }
        for (i, pair) in v.as_chunks_mut().0.iter_mut().enumerate() {
            // SAFETY: with more than one, all the vectors are whole.
            *pair = unsafe { E::load_pair(simd, [from(2 * i), from(2 * i + 1)]) };
        }
        for r in 0..R {
            for i in 0..N {
                sums[r][i] = simd.mul_add(simd.splat(weights[r][key]), v[i], sums[r][i]);
            }
        }
    }
    for (r, sums) in sums.iter().enumerate() {
        let out = &mut out[r * out_stride..][..N];
        for i in 0..N {
            out[i] = simd.add(out[i], sums[i]);
        }
    }
    N
}

/// Adds the keys four at a time, each row from end to end. The weights stay in registers, and the
/// sums pass through L1.
#[inline(always)]
fn add_rows<S: Simd, E: Element, const R: usize>(
    simd: S,
    group: &Group<'_>,
    weights: &mut [[f32; GROUP_KEYS]; R],
    (out, stride): (&mut [S::Vector], usize),
    ahead: &mut Ahead<'_>,
) {
    let ((whole, has_tail), keys) = (group.vectors::<S, E>(), group.keys.len().min(GROUP_KEYS));
    if keys < GROUP_KEYS {
        weights.iter_mut().for_each(|weights| weights[keys..].fill(0.0));
    }
    let mut out_rows = out.chunks_exact_mut(stride);
    let out: [_; R] = std::array::from_fn(|_| out_rows.next().expect("a pass has R rows"));
    assert!(whole <= stride);
    let mut prefetcher = Prefetcher::new(ahead, GROUP_KEYS / 4 * stride, 4 * S::LANES * E::SIZE);
    for quad in 0..keys.div_ceil(4) {
        let rows: [_; 4] = std::array::from_fn(|key| group.row(4 * quad + key));
        let mut splats = [[simd.zero(); 4]; R];
        for r in 0..R {
            for key in 0..4 {
                splats[r][key] = simd.splat(weights[r][4 * quad + key]);
            }
        }
        macro_rules! add {
            ($index:expr, $v:expr) => {
                prefetcher.step();
                for r in 0..R {
                    let mut sum = out[r][$index];
                    for key in 0..4 {
                        sum = simd.mul_add(splats[r][key], $v[key], sum);
                    }
                    out[r][$index] = sum;
                }
            };
        }
        for index in 0..whole {
            let mut v = [simd.zero(); 4];
            for key in 0..4 {
                // SAFETY: `index` is below the count of whole vectors.
                v[key] = unsafe { E::load(simd, rows[key].vector::<S, E>(index)) };
            }
            add!(index, v);
        }
        if has_tail {
            let mut v = [simd.zero(); 4];
            for key in 0..4 {
                v[key] = rows[key].load_tail::<S, E>(simd);
            }
            add!(whole, v);
        }
    }
}
