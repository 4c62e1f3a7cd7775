//! What both operators' cases for an accelerator's self-check share: a fresh prompt that saves its
//! state on the way, and a decode in place.

use super::{StateBatch, StateSequence};
use crate::{
    DType, Result,
    self_check::{Results, compare_values},
};

pub(super) const TOKENS: usize = 6;
pub(super) const SLOTS: usize = 3;

pub(super) fn batch() -> StateBatch {
    let mut batch = StateBatch::new();
    batch.push_saving(StateSequence::fresh(TOKENS - 1, 2), [(2, 0)]);
    batch.push(StateSequence::new(1, 1));
    batch
}

/// Compares `out` and `states` with what the CPU gave.
pub(super) fn compare(operator: &str, dtype: DType, got: Results, expected: Results) -> Result<()> {
    compare_values(&format!("{operator}'s out"), dtype, &got[0], &expected[0])?;
    compare_values(&format!("{operator}'s states"), dtype, &got[1], &expected[1])
}
