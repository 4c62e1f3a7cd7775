//! Measurements that run on any Heedful device: timed workloads, tuning, and replay of real traffic.

mod linear;
mod noise;
mod picture;
pub mod replay;
pub mod speed;
pub mod trace;

use std::time::{Duration, Instant};

use heedful::{Error, KvTypes, Result, Spec, parse_json};

/// The size of one key and its value in all the KV heads. In the latent form, V is a part of K.
fn key_bytes(spec: &Spec, latent: bool) -> usize {
    let KvTypes { k, v } = KvTypes::of(spec);
    let v_bytes = if latent { 0 } else { v.head_bytes(spec.v_head_dim) };
    spec.kv_heads * (k.head_bytes(spec.head_dim) + v_bytes)
}

/// Reads a part of a file, with errors that name the field.
fn from_json<T: serde::de::DeserializeOwned>(value: &serde_json::Value) -> Result<T> {
    parse_json(&value.to_string()).map_err(Error::Invalid)
}

/// How long one run of `work` takes.
fn time(work: impl FnOnce() -> Result<()>) -> Result<Duration> {
    let start = Instant::now();
    work().map(|()| start.elapsed())
}

/// Runs the example of the page on buckets.
#[cfg(doctest)]
#[doc = include_str!("../../docs/buckets.md")]
struct Manual;
