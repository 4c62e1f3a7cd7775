//! The gated delta rule: its spec and its arguments.

use heedful_hal::{DeviceError, Memory, View, ViewMut};
use serde::{Deserialize, Serialize};
use strum::{Display, VariantArray};

use super::CheckedStateBatch;
use crate::{
    DType, Operand, Operator, Wraps,
    convert_args::{input, output},
};

/// The heads, types and options of a layer of the gated delta rule.
///
/// Each value head has an f32 state `S` of `[k_dim, v_dim]`. For each token:
///
/// ```text
/// q, k = q / sqrt(q.q + 1e-6), k / sqrt(k.k + 1e-6)    with normalize_qk
/// S    = diag(exp(g)) S                                with a gate
/// u    = beta (v - S^T k)                              or just v, without beta
/// S    = S + k u^T
/// out  = scale S^T q
/// ```
///
/// ```
/// # use heedful_kernels::{DType, DeltaSpec};
/// // Qwen3-Next: 16 key heads and 32 value heads, all of size 128.
/// let spec = DeltaSpec { normalize_qk: true, ..DeltaSpec::new(16, 32, 128, 128, DType::BF16) };
/// assert_eq!((spec.key_head(5), spec.state_bytes()), (2, 2 << 20));
/// ```
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[must_use]
pub struct DeltaSpec {
    /// Heads of Q and of K.
    pub k_heads: usize,
    /// Heads of V, of the output and of the state: a whole multiple of `k_heads`.
    pub v_heads: usize,
    /// The size of a head of Q and of K.
    pub k_dim: usize,
    /// The size of a head of V and of the output.
    pub v_dim: usize,
    /// The type of Q, K, V and the output.
    pub dtype: DType,
    /// How the state decays.
    pub gate: Gate,
    /// Whether layers give `beta`. Without it there is no correction: plain gated linear attention.
    pub beta: bool,
    /// Whether each head of Q and of K is first scaled to unit length.
    pub normalize_qk: bool,
    /// Which key head each value head reads.
    pub head_map: HeadMap,
    /// The order of a state's axes in memory.
    pub state_order: StateOrder,
}

/// How many gates a head has for each token.
#[derive(
    Debug,
    Clone,
    Copy,
    PartialEq,
    Eq,
    Hash,
    PartialOrd,
    Ord,
    Display,
    VariantArray,
    Serialize,
    Deserialize,
)]
#[strum(serialize_all = "snake_case")]
#[serde(rename_all = "snake_case")]
pub enum Gate {
    /// None: the state does not decay.
    None,
    /// One, as in Qwen3.5.
    Head,
    /// One for each key channel, as in Kimi Linear (KDA).
    Channel,
}

/// Which key head the value head `h` reads.
#[derive(
    Debug,
    Clone,
    Copy,
    PartialEq,
    Eq,
    Hash,
    PartialOrd,
    Ord,
    Display,
    VariantArray,
    Serialize,
    Deserialize,
)]
#[strum(serialize_all = "snake_case")]
#[serde(rename_all = "snake_case")]
pub enum HeadMap {
    /// `h / (v_heads / k_heads)`, as in FLA and transformers.
    Grouped,
    /// `h % k_heads`, as in ggml.
    Tiled,
}

/// The order of a state's axes in memory.
#[derive(
    Debug,
    Clone,
    Copy,
    PartialEq,
    Eq,
    Hash,
    PartialOrd,
    Ord,
    Display,
    VariantArray,
    Serialize,
    Deserialize,
)]
#[strum(serialize_all = "snake_case")]
#[serde(rename_all = "snake_case")]
pub enum StateOrder {
    /// `[k_dim, v_dim]`, as in FLA and transformers.
    KeyMajor,
    /// `[v_dim, k_dim]`, as in vLLM and ggml.
    ValueMajor,
}

impl DeltaSpec {
    /// What is added to a head's squared length before it is normalized.
    pub const NORM_EPSILON: f32 = 1e-6;

    /// A gate for each head and the correction, on grouped heads and key-major states. Q and K are
    /// taken as they are.
    pub fn new(k_heads: usize, v_heads: usize, k_dim: usize, v_dim: usize, dtype: DType) -> Self {
        Self {
            k_heads,
            v_heads,
            k_dim,
            v_dim,
            dtype,
            gate: Gate::Head,
            beta: true,
            normalize_qk: false,
            head_map: HeadMap::Grouped,
            state_order: StateOrder::KeyMajor,
        }
    }

    /// The head of Q and K that `v_head` reads.
    pub fn key_head(&self, v_head: usize) -> usize {
        match self.head_map {
            HeadMap::Grouped => v_head / (self.v_heads / self.k_heads),
            HeadMap::Tiled => v_head % self.k_heads,
        }
    }

    /// The shape of one slot of the pool of states.
    pub fn state_shape(&self) -> [usize; 3] {
        match self.state_order {
            StateOrder::KeyMajor => [self.v_heads, self.k_dim, self.v_dim],
            StateOrder::ValueMajor => [self.v_heads, self.v_dim, self.k_dim],
        }
    }

    /// The size of one slot of the pool of states.
    pub fn state_bytes(&self) -> usize {
        self.state_shape().into_iter().fold(size_of::<f32>(), usize::saturating_mul)
    }
}

/// The arguments of the delta rule. Each optional input is present just when the spec turns it on.
///
/// A sequence's bits must not depend on its batch, on its saves, or on how it is cut into steps.
#[derive(Debug)]
pub struct DeltaArgs<'a, M: Memory + ?Sized> {
    /// The batch that the plan last lowered.
    pub batch: &'a CheckedStateBatch,
    /// `[rows, tokens, k_heads, k_dim]`.
    pub q: Operand<View<'a, M>>,
    /// Like `q`.
    pub k: Operand<View<'a, M>>,
    /// `[rows, tokens, v_heads, v_dim]`.
    pub v: Operand<View<'a, M>>,
    /// `[rows, tokens, v_heads, 1 or k_dim]` in f32: the logarithm of the decay, which may be -inf.
    pub g: Option<Operand<View<'a, M>>>,
    /// `[rows, tokens, v_heads, 1]` in f32.
    pub beta: Option<Operand<View<'a, M>>>,
    /// The factor on the output.
    pub scale: f32,
    /// Like `states`. If it is present, sequences start from its slots instead.
    pub initial: Option<Operand<View<'a, M>>>,
    /// Like `v`. Tokens that belong to no sequence must be left as they are.
    pub out: Operand<ViewMut<'a, M>>,
    /// Slots of the spec's [shape](DeltaSpec::state_shape), in f32. It is present if any is needed.
    pub states: Option<Operand<ViewMut<'a, M>>>,
}

impl Operator for DeltaSpec {
    const NAME: &'static str = "delta_rule";
    type Batch = CheckedStateBatch;
    type Args<'a, M: Memory + ?Sized> = DeltaArgs<'a, M>;

    fn inner_args<'a, W: Wraps<M> + ?Sized, M: Memory + ?Sized>(
        args: Self::Args<'a, W>,
    ) -> Result<Self::Args<'a, M>, DeviceError> {
        Ok(DeltaArgs {
            batch: args.batch,
            q: input(args.q)?,
            k: input(args.k)?,
            v: input(args.v)?,
            g: args.g.map(input).transpose()?,
            beta: args.beta.map(input).transpose()?,
            scale: args.scale,
            initial: args.initial.map(input).transpose()?,
            out: output(args.out)?,
            states: args.states.map(output).transpose()?,
        })
    }
}
