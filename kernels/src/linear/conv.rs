//! The causal convolution that comes before the delta rule: its spec and its arguments.

use heedful_hal::{DeviceError, Memory, View, ViewMut};
use serde::{Deserialize, Serialize};

use super::CheckedStateBatch;
use crate::{
    DType, Operand, Operator, Wraps,
    convert_args::{input, output},
};

/// The sizes, type and options of a causal depthwise convolution.
///
/// A sequence's state is its last `width - 1` inputs, oldest first. For each token and channel:
///
/// ```text
/// y   = bias + sum over i of weight[i] x[token - (width - 1) + i]
/// out = y / (1 + exp(-y))                                            or just y, without silu
/// ```
///
/// ```
/// # use heedful_kernels::{ConvSpec, DType};
/// assert_eq!(ConvSpec::new(6144, 4, DType::BF16).state_shape(), [3, 6144]);
/// ```
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[must_use]
pub struct ConvSpec {
    /// Channels, each of which has weights of its own.
    pub channels: usize,
    /// How many tokens an output reads, its own included.
    pub width: usize,
    /// The type of every tensor, the states included. Sums are in f32.
    pub dtype: DType,
    /// Whether layers give a bias.
    pub bias: bool,
    /// Whether SiLU follows.
    pub silu: bool,
}

impl ConvSpec {
    /// With SiLU, and no bias.
    pub fn new(channels: usize, width: usize, dtype: DType) -> Self {
        Self { channels, width, dtype, bias: false, silu: true }
    }

    /// The shape of one slot of the pool of states.
    pub fn state_shape(&self) -> [usize; 2] {
        [self.width.saturating_sub(1), self.channels]
    }

    /// The size of one slot of the pool of states.
    pub fn state_bytes(&self) -> usize {
        self.state_shape().into_iter().fold(self.dtype.size(), usize::saturating_mul)
    }
}

/// The arguments of the convolution. Every last axis has size 1, so channels may have any stride.
///
/// A sequence's bits must not depend on its batch, on its saves, or on how it is cut into steps.
#[derive(Debug)]
pub struct ConvArgs<'a, M: Memory + ?Sized> {
    /// The batch that the plan last lowered.
    pub batch: &'a CheckedStateBatch,
    /// `[rows, tokens, channels, 1]`.
    pub x: Operand<View<'a, M>>,
    /// `[1, width, channels, 1]`.
    pub weight: Operand<View<'a, M>>,
    /// `[1, 1, channels, 1]`, just when the spec has a bias.
    pub bias: Option<Operand<View<'a, M>>>,
    /// Like `states`. If it is present, sequences start from its slots instead.
    pub initial: Option<Operand<View<'a, M>>>,
    /// Like `x`, with contiguous channels. Tokens that belong to no sequence must be left as they are.
    pub out: Operand<ViewMut<'a, M>>,
    /// `[slots, width - 1, channels, 1]`. It is present if any slot is needed.
    pub states: Option<Operand<ViewMut<'a, M>>>,
}

impl Operator for ConvSpec {
    const NAME: &'static str = "causal_conv";
    type Batch = CheckedStateBatch;
    type Args<'a, M: Memory + ?Sized> = ConvArgs<'a, M>;

    fn inner_args<'a, W: Wraps<M> + ?Sized, M: Memory + ?Sized>(
        args: Self::Args<'a, W>,
    ) -> Result<Self::Args<'a, M>, DeviceError> {
        Ok(ConvArgs {
            batch: args.batch,
            x: input(args.x)?,
            weight: input(args.weight)?,
            bias: args.bias.map(input).transpose()?,
            initial: args.initial.map(input).transpose()?,
            out: output(args.out)?,
            states: args.states.map(output).transpose()?,
        })
    }
}
