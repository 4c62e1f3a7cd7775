//! How attention's inputs share WebGPU's eight bindings. `inputs.wgsl` is the other side of this.
//!
//! The work list, K, V and the states have a binding each, and the inputs that a spec turns on take
//! the other four. Any left over are *spilled*: copied behind the states, once for each wave. So
//! are the key lists, whose copy has its repeats taken out.

use super::tiling::QUAD_BYTES;
use crate::{KvFormat, Spec};

pub type PerInput<T> = [Option<T>; INPUTS];
pub const INPUTS: usize = 9;

pub const LISTS: usize = 0;
pub const K: usize = 1;
pub const V: usize = 2;
pub const K_SCALES: usize = 3;
pub const V_SCALES: usize = 4;
pub const MASK: usize = 5;
pub const BIAS: usize = 6;
pub const Q: usize = 7;
pub const SLOPES: usize = 8;

/// The last binding, and the only one that is written.
pub const STATES: usize = 7;

/// The binding of each input that `spec` has. Those whose size grows with the keys come first, and
/// are only four, so what is spilled is small.
pub fn bindings(spec: &Spec) -> PerInput<usize> {
    let has_scales = |format| matches!(format, KvFormat::Scaled { .. });
    let wanted = [
        (K, true),
        (V, true),
        (K_SCALES, has_scales(spec.k_format)),
        (V_SCALES, has_scales(spec.v_format)),
        (MASK, spec.mask),
        (BIAS, spec.bias),
        (Q, true),
        (SLOPES, spec.alibi),
    ];
    let mut bindings = [None; INPUTS];
    bindings[LISTS] = spec.key_lists.map(|_| STATES);
    for ((input, _), binding) in wanted.into_iter().filter(|&(_, is_on)| is_on).zip(1..) {
        bindings[input] = Some(STATES.min(binding));
    }
    bindings
}

/// The most that spilled inputs take: for each token, and for a whole wave besides.
pub fn spilled_bytes(spec: &Spec) -> (usize, usize) {
    let bindings = bindings(spec);
    let bytes = |input: usize, rows: usize, row_bytes: usize| match bindings[input] {
        Some(STATES) => rows * row_bytes.next_multiple_of(QUAD_BYTES),
        _ => 0,
    };
    let entries = spec.key_lists.map_or(0, |lists| lists.entries);
    let lists = bytes(LISTS, spec.kv_heads, entries * size_of::<i32>());
    let q = bytes(Q, spec.q_heads, spec.head_dim * spec.dtype.size());
    (lists + q, bytes(SLOPES, 1, spec.q_heads * size_of::<f32>()))
}
