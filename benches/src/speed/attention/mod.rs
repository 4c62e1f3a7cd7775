//! Softmax attention as work to time: its description, its tensors, and the check of its output.

mod check;
mod host_data;
mod limits;
mod loaded;
#[cfg(test)]
mod tests;
mod visible;
mod work;

pub(super) use self::{loaded::LoadedAttention, work::AttentionWork};
