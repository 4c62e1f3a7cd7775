//! Linear attention on the CPU: the [`delta`] rule and its [`conv`]olution.
//!
//! In both, the columns of a state are independent of each other. So a block takes some columns of
//! one sequence through all of its tokens, a chunk at a time, in a workspace of a fixed size. No
//! column's arithmetic depends on which others are with it, or on where a chunk ends. A decode
//! has a shorter way to the same bits, in [`one_token`].

mod conv;
mod delta;
mod matrix;
mod one_token;
mod plan;
mod subnormals;

use plan::Cpu;

use super::launch::CpuDevice;
use crate::{ConvSpec, DeltaSpec, Operators};

pub fn add_to<D: CpuDevice>(operators: Operators<D>) -> Operators<D> {
    operators.with::<DeltaSpec>(Cpu).with::<ConvSpec>(Cpu)
}
