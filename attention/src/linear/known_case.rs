//! What both operators' cases for an accelerator's self-check share: a fresh prompt that saves its
//! state on the way, and a decode in place.

use super::{StateBatch, StateSequence};
use crate::{Backend, DType, DeviceTensor, Result};

pub(super) const TOKENS: usize = 6;
pub(super) const SLOTS: usize = 3;

pub(super) fn batch() -> StateBatch {
    let mut batch = StateBatch::new();
    batch.push_saving(StateSequence::fresh(TOKENS - 1, 2), [(2, 0)]);
    batch.push(StateSequence::new(1, 1));
    batch
}

/// Values that are spread over `range`, in an order that `seed` decides.
pub(super) fn spread<D: Backend>(
    device: &D,
    (dtype, shape): (DType, &[usize]),
    seed: u32,
    [low, high]: [f32; 2],
) -> Result<DeviceTensor<D>> {
    let mut bits = seed;
    let value = || {
        bits = bits.wrapping_mul(1_664_525).wrapping_add(1_013_904_223);
        low + (high - low) * (bits >> 8) as f32 / (1 << 24) as f32
    };
    let values = Vec::from_iter(std::iter::repeat_with(value).take(shape.iter().product()));
    DeviceTensor::from_f32(device, dtype, shape, &values)
}
