//! Measurements that run on any Heedful device: timed workloads, tuning, and replay of real traffic.

mod key_lists;
mod kv_types;
mod picture;
pub mod replay;
pub mod speed;
pub mod trace;

pub use kv_types::KvTypes;
