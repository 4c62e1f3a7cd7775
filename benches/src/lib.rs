//! Measurements that run on any Heedful device: timed workloads, tuning, and replay of real traffic.

mod linear;
mod noise;
mod picture;
pub mod replay;
pub mod speed;
pub mod trace;

use heedful::{KvTypes, Spec};

/// The size of one key and its value in all the KV heads. In the latent form, V is a part of K.
fn key_bytes(spec: &Spec, latent: bool) -> usize {
    let KvTypes { k, v } = KvTypes::of(spec);
    let v_bytes = if latent { 0 } else { v.head_bytes(spec.v_head_dim) };
    spec.kv_heads * (k.head_bytes(spec.head_dim) + v_bytes)
}

/// Runs the example of the page on buckets.
#[cfg(doctest)]
#[doc = include_str!("../../docs/buckets.md")]
struct Manual;
