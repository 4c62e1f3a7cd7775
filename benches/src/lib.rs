//! Measurements that run on any Heedful device: timed workloads, tuning, and replay of real traffic.

pub mod replay;
pub mod speed;
pub mod trace;
