//! One step of one layer, with its tensors on the host.

use std::collections::BTreeSet;

use heedful::{
    DType, Result,
    limits::MAX_SEQS,
    linear::{ConvSpec, DeltaSpec, Gate, HeadMap, StateOrder, check_spec},
};
use strum::{Display, VariantArray};

use super::LinearSpec;
use crate::{HostTensor, ensure, host_tensor::check_count};

/// A case may leave its states out, so the size of its file does not bound them.
const MAX_STATE_ELEMENTS: usize = 1 << 28;

/// One step of the delta rule or of its convolution, on packed sequences.
///
/// ```
/// use heedful::{DType, Runtime};
/// use heedful_conformance::{HostTensor, linear::*};
///
/// let (x, weight) = (HostTensor::random(DType::F16, &[9, 64], 0)?, HostTensor::random(DType::F16, &[64, 4], 1)?);
/// let layer = LinearTensors::Conv(ConvTensors { x, weight, bias: None, silu: true });
/// LinearCase::new(layer, vec![8, 1]).verify(&Runtime::cpu()?)?;
/// # Ok::<(), heedful::Error>(())
/// ```
#[derive(Debug, Clone, PartialEq)]
pub struct LinearCase {
    /// The operator, and what it reads.
    pub layer: LinearTensors,
    /// The tokens of each sequence, which may be none.
    pub lengths: Vec<usize>,
    /// What the sequences start from, or `None` for zeros: `[seqs, v_heads, k_dim, v_dim]` in f32,
    /// or for the convolution `[seqs, width - 1, channels]` in its type.
    ///
    /// A sequence whose state is all zeros is run as a fresh one, in a slot that holds NaN.
    pub state: Option<HostTensor>,
    /// The right output, in the order of V or of `x`.
    pub expected_out: Option<Vec<f64>>,
    /// The right final states, in the order of `state`.
    pub expected_state: Option<Vec<f64>>,
    /// How the tensors lie on the device.
    pub staging: BTreeSet<LinearStaging>,
    /// What else is required of the device.
    pub check: Option<LinearCheck>,
}

/// An operator, and what it reads besides the states.
#[derive(Debug, Clone, PartialEq)]
pub enum LinearTensors {
    /// The gated delta rule.
    Delta(DeltaTensors),
    /// The causal convolution.
    Conv(ConvTensors),
}

/// The inputs of the delta rule.
#[derive(Debug, Clone, PartialEq)]
pub struct DeltaTensors {
    /// `[tokens, k_heads, k_dim]`.
    pub q: HostTensor,
    /// Like `q`.
    pub k: HostTensor,
    /// `[tokens, v_heads, v_dim]`.
    pub v: HostTensor,
    /// `[tokens, v_heads, 1 or k_dim]` in f32: the logarithm of the decay.
    pub g: Option<HostTensor>,
    /// `[tokens, v_heads]` in f32. Without it there is no correction.
    pub beta: Option<HostTensor>,
    /// The factor on the output. The default is `1 / sqrt(k_dim)`.
    pub scale: Option<f32>,
    /// Whether each head of Q and of K is first scaled to unit length.
    pub normalize_qk: bool,
    /// Which key head each value head reads.
    pub head_map: HeadMap,
}

/// The inputs of the convolution.
#[derive(Debug, Clone, PartialEq)]
pub struct ConvTensors {
    /// `[tokens, channels]`.
    pub x: HostTensor,
    /// `[channels, width]`.
    pub weight: HostTensor,
    /// `[channels]`.
    pub bias: Option<HostTensor>,
    /// Whether SiLU follows.
    pub silu: bool,
}

/// A way to put a case on a device that must not change its results.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord, Display, VariantArray)]
#[strum(serialize_all = "kebab-case")]
pub enum LinearStaging {
    /// The delta rule's states are value-major. The convolution's, and its input, are channel-major.
    Transposed,
    /// Each sequence ends a row of its own.
    Padded,
    /// An unused element comes before each tensor, and follows each step along each axis.
    Strided,
    /// Each sequence leaves its state in another slot than it started from.
    Moved,
    /// Sequences start from a second pool, which is only read.
    SecondPool,
    /// The plan's bucket is far larger than the batch, so that small batches share programs.
    RoomyBucket,
}

/// A second way to run a case, which must give the same bits as the first.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Display, VariantArray)]
#[strum(serialize_all = "kebab-case")]
pub enum LinearCheck {
    /// Each sequence is run alone.
    BatchMates,
    /// The sequences are cut into steps, for which one plan is refilled.
    Cuts,
    /// States are saved on the way, and must be those that a step which ends there leaves.
    Saves,
    /// All sequences start from one slot, rather than from copies of it.
    Forks,
    /// The plan has just run another layer.
    Layers,
}

impl LinearCase {
    /// A case that starts from zeros, and has no expected values.
    pub fn new(layer: LinearTensors, lengths: Vec<usize>) -> Self {
        let (expected_out, expected_state, staging) = Default::default();
        Self { layer, lengths, state: None, expected_out, expected_state, staging, check: None }
    }

    /// The case, with the [reference](Self::reference)'s results as its expected values.
    pub fn with_expected(self) -> Result<Self> {
        let [expected_out, expected_state] = self.reference()?.map(Some);
        Ok(Self { expected_out, expected_state, ..self })
    }

    /// The type whose tolerance the results have.
    pub fn dtype(&self) -> DType {
        self.like_out().dtype()
    }

    /// The input that has the output's type and shape.
    pub(crate) fn like_out(&self) -> &HostTensor {
        match &self.layer {
            LinearTensors::Delta(tensors) => &tensors.v,
            LinearTensors::Conv(tensors) => &tensors.x,
        }
    }

    /// Checks that the tensors agree with each other and with the lengths.
    pub(crate) fn spec(&self) -> Result<LinearSpec> {
        let seqs = self.lengths.len();
        ensure!(seqs <= MAX_SEQS, "there are {seqs} sequences, but the limit is {MAX_SEQS}");
        let tokens = self.lengths.iter().fold(0, |sum: usize, &length| sum.saturating_add(length));
        let spec = match &self.layer {
            LinearTensors::Delta(tensors) => {
                let is_transposed = self.staging.contains(&LinearStaging::Transposed);
                let order =
                    if is_transposed { StateOrder::ValueMajor } else { StateOrder::KeyMajor };
                LinearSpec::Delta(tensors.spec(tokens, order)?)
            }
            LinearTensors::Conv(tensors) => LinearSpec::Conv(tensors.spec(tokens)?),
        };
        let (dtype, shape) = spec.states(seqs);
        let elements = shape.iter().fold(1, |product: usize, &size| product.saturating_mul(size));
        ensure!(
            elements <= MAX_STATE_ELEMENTS,
            "the states have shape {shape:?}, but a case's have at most {MAX_STATE_ELEMENTS} elements"
        );
        if let Some(state) = &self.state {
            let axes = match spec {
                LinearSpec::Delta(_) => "seqs, v_heads, k_dim, v_dim",
                LinearSpec::Conv(_) => "seqs, width - 1, channels",
            };
            require("state", state, dtype, &shape, axes)?;
        }
        check_count("expected_out", &self.expected_out, self.like_out().shape().iter().product())?;
        check_count("expected_state", &self.expected_state, elements)?;
        Ok(spec)
    }
}

impl LinearTensors {
    /// Each input, after its name in a file.
    pub(crate) fn named(&self) -> Vec<(&'static str, Option<&HostTensor>)> {
        match self {
            Self::Delta(DeltaTensors { q, k, v, g, beta, .. }) => ["q", "k", "v", "g", "beta"]
                .into_iter()
                .zip([Some(q), Some(k), Some(v), g.as_ref(), beta.as_ref()])
                .collect(),
            Self::Conv(ConvTensors { x, weight, bias, .. }) => {
                vec![("x", Some(x)), ("weight", Some(weight)), ("bias", bias.as_ref())]
            }
        }
    }
}

impl DeltaTensors {
    fn spec(&self, tokens: usize, state_order: StateOrder) -> Result<DeltaSpec> {
        let Self { q, k, v, g, beta, scale: _, normalize_qk, head_map } = self;
        let (keys, values) = ("tokens, k_heads, k_dim", "tokens, v_heads, v_dim");
        let ([_, k_heads, k_dim], [_, v_heads, v_dim]) =
            (q.sizes("q", keys)?, v.sizes("v", values)?);
        let gate = match g.as_ref().map(HostTensor::row_len) {
            None => Gate::None,
            Some(1) => Gate::Head,
            Some(_) => Gate::Channel,
        };
        let (dtype, normalize_qk, head_map) = (q.dtype(), *normalize_qk, *head_map);
        let spec = DeltaSpec {
            k_heads,
            v_heads,
            k_dim,
            v_dim,
            dtype,
            gate,
            beta: beta.is_some(),
            normalize_qk,
            head_map,
            state_order,
        };
        check_spec(&spec)?;
        require_tokens("q", q, tokens)?;
        require("k", k, dtype, q.shape(), keys)?;
        require("v", v, dtype, &[tokens, v_heads, v_dim], values)?;
        if let Some(beta) = beta {
            require("beta", beta, DType::F32, &[tokens, v_heads], "tokens, v_heads")?;
        }
        if let Some(g) = g {
            let gates = if gate == Gate::Channel { k_dim } else { 1 };
            require("g", g, DType::F32, &[tokens, v_heads, gates], "tokens, v_heads, 1 or k_dim")?;
            let largest = g.to_f32().into_iter().fold(0.0, f32::max);
            ensure!(
                largest == 0.0,
                "g holds {largest}, but must be at most 0: it is the decay's logarithm"
            );
        }
        Ok(spec)
    }
}

impl ConvTensors {
    fn spec(&self, tokens: usize) -> Result<ConvSpec> {
        let Self { x, weight, bias, silu } = self;
        let [_, channels] = x.sizes("x", "tokens, channels")?;
        let ([_, width], dtype) = (weight.sizes("weight", "channels, width")?, x.dtype());
        let spec = ConvSpec { channels, width, dtype, bias: bias.is_some(), silu: *silu };
        check_spec(&spec)?;
        require_tokens("x", x, tokens)?;
        require("weight", weight, dtype, &[channels, width], "channels, width")?;
        bias.iter().try_for_each(|bias| require("bias", bias, dtype, &[channels], "channels"))?;
        Ok(spec)
    }
}

fn require_tokens(name: &str, tensor: &HostTensor, tokens: usize) -> Result<()> {
    let held = tensor.shape()[0];
    ensure!(held == tokens, "{name} has {held} tokens, but query_start_loc ends at {tokens}");
    Ok(())
}

fn require(
    name: &str,
    tensor: &HostTensor,
    dtype: DType,
    wanted: &[usize],
    axes: &str,
) -> Result<()> {
    let shape = tensor.shape();
    ensure!(
        shape == wanted,
        "{name} has shape {shape:?}, but must be [{axes}], which is {wanted:?}"
    );
    tensor.check_dtype(name, dtype)
}
