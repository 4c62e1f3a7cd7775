//! The delta rule for a decode, on the state where it lies.
//!
//! One token does too little to pay for a panel's copies, so the state is read in the order of its
//! memory, and written while it is still in cache. Each column has the operations of
//! [`delta`](super::delta), in the same order, so the bits are the same.

use std::array::from_fn;

use super::matrix::{Rows, RowsMut};
use crate::cpu::{
    lookahead::Lookahead,
    simd::{Simd, lanes},
};

/// Key channels that are taken together: their broadcasts leave a few of 16 registers free.
const GROUP: usize = 4;

/// Vectors of columns that a value-major state is transposed for at a time. A column's sum is one
/// chain of multiply-adds, so one would leave the units waiting.
pub const STRIP: usize = 2;

/// One head's inputs, in f32.
pub struct Token<'a, S: Simd> {
    pub q: &'a [S::Vector],
    pub k: &'a [S::Vector],
    pub decay: &'a [S::Vector],
    pub beta: Option<f32>,
    /// V, which is replaced with the output.
    pub values: &'a mut [S::Vector],
}

/// Whether a state of this shape, in either order, is made of whole groups and strips.
pub fn suits<S: Simd>(k_dim: usize, columns: usize) -> bool {
    k_dim.is_multiple_of(S::LANES.max(GROUP)) && columns.is_multiple_of(STRIP * S::LANES)
}

/// How many steps of a [`Lookahead`] either kernel takes.
pub fn steps<S: Simd>(k_dim: usize, columns: usize) -> usize {
    2 * k_dim / GROUP * columns / (STRIP * S::LANES)
}

#[inline(always)]
fn corrected<S: Simd>(simd: S, beta: Option<f32>, v: S::Vector, predicted: S::Vector) -> S::Vector {
    match beta {
        Some(beta) => simd.mul(simd.splat(beta), simd.sub(v, predicted)),
        None => v,
    }
}

/// A group's entries of `factors`.
#[inline(always)]
fn group_of<V: bytemuck::Pod>(factors: &[V], first: usize) -> [f32; GROUP] {
    let group = &lanes(factors)[first..first + GROUP];
    from_fn(|i| group[i])
}

/// The state has a row for each key channel. `scratch` holds one such row.
pub fn key_major<S: Simd>(
    simd: S,
    Token { q, k, decay, beta, values }: Token<'_, S>,
    (from, mut to): (Rows<'_, S>, RowsMut<'_, S>),
    scratch: &mut [S::Vector],
    mut ahead: Lookahead<'_>,
) {
    simd.enter(
        #[inline(always)]
        move || {
            let [k_dim, width] = from.shape();
            let (values, u) = (&mut values[..width], &mut scratch[..width]);
            u.fill(simd.zero());
            for first in (0..k_dim).step_by(GROUP) {
                let (k, decay) = (group_of(k, first), group_of(decay, first));
                for (index, predicted) in u.iter_mut().enumerate() {
                    if index % STRIP == 0 {
                        ahead.step();
                    }
                    let old = from.get::<GROUP>(first, index);
                    for i in 0..GROUP {
                        let decayed = simd.mul(simd.splat(decay[i]), old[i]);
                        *predicted = simd.mul_add(simd.splat(k[i]), decayed, *predicted);
                    }
                }
            }
            for (u, value) in u.iter_mut().zip(&mut *values) {
                (*u, *value) = (corrected(simd, beta, *value, *u), simd.zero());
            }
            for first in (0..k_dim).step_by(GROUP) {
                let (q, k, decay) =
                    (group_of(q, first), group_of(k, first), group_of(decay, first));
                for (index, (out, &u)) in values.iter_mut().zip(&*u).enumerate() {
                    if index % STRIP == 0 {
                        ahead.step();
                    }
                    let mut state = from.get::<GROUP>(first, index);
                    for i in 0..GROUP {
                        let decayed = simd.mul(simd.splat(decay[i]), state[i]);
                        state[i] = simd.mul_add(simd.splat(k[i]), u, decayed);
                        *out = simd.mul_add(simd.splat(q[i]), state[i], *out);
                    }
                    to.set(first, index, state);
                }
            }
        },
    );
}

/// The state has a row for each column. `scratch` holds a strip, key-major, for the two sums. The
/// new state needs no sum, so it is computed a second time in its own order, and not transposed back.
pub fn value_major<S: Simd>(
    simd: S,
    Token { q, k, decay, beta, values }: Token<'_, S>,
    (from, mut to): (Rows<'_, S>, RowsMut<'_, S>),
    scratch: &mut [S::Vector],
    mut ahead: Lookahead<'_>,
) {
    simd.enter(
        #[inline(always)]
        move || {
            let ([columns, width], strip) = (from.shape(), STRIP * S::LANES);
            let groups =
                scratch[..width * strip].as_chunks_mut::<STRIP>().0.as_chunks_mut::<GROUP>().0;
            let strips = values.as_chunks_mut::<STRIP>().0.iter_mut();
            for (value, start) in strips.zip((0..columns).step_by(strip)) {
                let mut u = [simd.zero(); STRIP];
                for (rows, first) in groups.iter_mut().zip((0..).step_by(GROUP)) {
                    ahead.step();
                    let (k, decay) = (group_of(k, first), group_of(decay, first));
                    for j in 0..STRIP {
                        let old = from.transposed(simd, start + j * S::LANES, first);
                        for i in 0..GROUP {
                            rows[i][j] = simd.mul(simd.splat(decay[i]), old[i]);
                            u[j] = simd.mul_add(simd.splat(k[i]), rows[i][j], u[j]);
                        }
                    }
                }
                let mut out = [simd.zero(); STRIP];
                for j in 0..STRIP {
                    u[j] = corrected(simd, beta, value[j], u[j]);
                }
                for (rows, first) in groups.iter().zip((0..).step_by(GROUP)) {
                    let (q, k) = (group_of(q, first), group_of(k, first));
                    for i in 0..GROUP {
                        for j in 0..STRIP {
                            let updated = simd.mul_add(simd.splat(k[i]), u[j], rows[i][j]);
                            out[j] = simd.mul_add(simd.splat(q[i]), updated, out[j]);
                        }
                    }
                }
                *value = out;
                for first in (0..strip).step_by(GROUP) {
                    let u = group_of(&u, first);
                    for (index, (&k, &decay)) in k[..width].iter().zip(decay).enumerate() {
                        if index % STRIP == 0 {
                            ahead.step();
                        }
                        let mut state = from.get::<GROUP>(start + first, index);
                        for i in 0..GROUP {
                            state[i] = simd.mul_add(k, simd.splat(u[i]), simd.mul(decay, state[i]));
                        }
                        to.set(start + first, index, state);
                    }
                }
            }
        },
    );
}
