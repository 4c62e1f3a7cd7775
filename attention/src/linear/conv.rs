//! One layer of the causal convolution: its tensors, and their checks.

use heedful_hal::Memory;
use heedful_kernels::{CheckedStateBatch, ConvArgs, Operand, Operator};

use super::{
    ConvSpec, Recurrence, StatePlan, StateSpec,
    check::{Needs, just_when},
    known_case::{self, SLOTS, TOKENS},
};
use crate::{
    Backend, Bucket, DeviceTensor, Result, Runtime, Tensor, TensorMut,
    error::ensure,
    limits::{check_float, check_range},
    operator::Served,
    runtime::{AnyKey, erased},
    self_check::{Noise, Results, cpu},
    tensor::{
        Axis::{Any, Exactly},
        Form,
    },
};

/// The most channels of a convolution.
pub const MAX_CHANNELS: usize = 1 << 20;

/// The largest `width` of a convolution.
pub const MAX_CONV_WIDTH: usize = 16;

/// The causal convolution of one [`ConvSpec`] on one device.
///
/// ```
/// use heedful::{DType, Runtime, Tensor, TensorMut, linear::*};
///
/// let spec = ConvSpec { silu: false, ..ConvSpec::new(1, 2, DType::F32) };
/// let batch = StateBatch::from_iter([StateSequence::new(2, 0)]);
/// let mut plan = CausalConv::new(&Runtime::cpu()?, spec)?.plan(&batch)?;
///
/// // Each output is its input, plus ten times the one before.
/// let (x, weight) = ([2.0, 3.0], [10.0, 1.0]);
/// let (mut out, mut states) = ([0.0; 2], [1.0]);
/// plan.run(
///     ConvInputs::new(Tensor::from_slice(&x, &[2, 1])?, Tensor::from_slice(&weight, &[1, 2])?),
///     TensorMut::from_slice(&mut out, &[2, 1])?,
///     TensorMut::from_slice(&mut states, &[1, 1, 1])?,
/// )?;
/// assert_eq!((out, states), ([12.0, 23.0], [3.0]));
/// # Ok::<(), heedful::Error>(())
/// ```
pub type CausalConv<D> = Recurrence<D, ConvSpec>;

/// A step of the convolution.
pub type ConvPlan<D> = StatePlan<D, ConvSpec>;

/// What one layer of the convolution reads. Each tensor has the spec's type, and any strides.
#[derive(Debug)]
#[must_use]
pub struct ConvInputs<'a, M: Memory + ?Sized = [u8]> {
    /// `[tokens, channels]`, or with an axis of rows before that. If it is stored channel-major,
    /// give it [transposed](crate::Strided::transpose).
    pub x: Tensor<'a, M>,
    /// `[channels, width]`. The last weight is the newest token's.
    pub weight: Tensor<'a, M>,
    /// `[channels]`, just when the spec has a bias.
    pub bias: Option<Tensor<'a, M>>,
    /// A second pool, which is only read. If it is given, sequences start from its slots.
    pub initial: Option<Tensor<'a, M>>,
}

impl<'a, M: Memory + ?Sized> ConvInputs<'a, M> {
    /// Inputs with no options. Set the other fields for those.
    pub fn new(x: Tensor<'a, M>, weight: Tensor<'a, M>) -> Self {
        Self { x, weight, bias: None, initial: None }
    }

    fn check(
        self,
        (out, states): (TensorMut<'a, M>, Option<TensorMut<'a, M>>),
        spec: &ConvSpec,
        batch: &'a CheckedStateBatch,
        needs: &Needs,
    ) -> Result<ConvArgs<'a, M>> {
        let Self { x, weight, bias, initial } = self;
        let form = |name, axes| Form::numbers(name, spec.dtype, axes);
        let (channels, [rows, tokens]) = (Exactly("channels", spec.channels), needs.token_axes());
        let x = x.operand(form("x", [rows, tokens, channels]))?;
        let like_x = [Exactly("rows", x.shape[0]), Exactly("tokens", x.shape[1]), channels];
        let out = out.operand(form("out", like_x))?;
        ensure!(
            out.strides[2] == 1 || spec.channels == 1 || out.shape.contains(&0),
            "out's last axis has stride {}, but must have stride 1",
            out.strides[2]
        );

        let axes = [Exactly("rows", 1), channels, Exactly("width", spec.width)];
        let Operand { view, strides: [_, by_channel, by_tap], .. } =
            weight.operand(form("weight", axes))?;
        let (shape, strides) = ([1, spec.width, spec.channels, 1], [0, by_tap, by_channel]);
        let weight = Operand { view, shape, strides };
        let bias = just_when(spec.bias, "bias", bias)?;
        let bias = bias.map(|bias| bias.vector("bias", spec.dtype, channels)).transpose()?;

        let pool = [Any("slots"), Exactly("width - 1", spec.width - 1), channels];
        let initial = initial.map(|initial| initial.operand(form("initial", pool))).transpose()?;
        let states = states.map(|states| states.operand(form("states", pool))).transpose()?;
        needs.check_pools(&initial, &states)?;
        Ok(ConvArgs { batch, x, weight, bias, initial, out, states })
    }
}

impl<D: Backend> ConvPlan<D> {
    /// Computes one layer, and updates its states. On a GPU this only queues the work.
    ///
    /// `out` is like `x`, with contiguous channels, and its tokens that belong to no sequence are
    /// left as they are. `states` is the layer's pool, `[slots, width - 1, channels]` with any
    /// strides. It may be `None` if the batch names no slot of it.
    ///
    /// # Errors
    ///
    /// As for [`DeltaPlan::run`](super::DeltaPlan#method.run).
    pub fn run<'a>(
        &'a mut self,
        inputs: ConvInputs<'a, D::Memory>,
        out: TensorMut<'a, D::Memory>,
        states: impl Into<Option<TensorMut<'a, D::Memory>>>,
    ) -> Result<()> {
        let outputs = (out, states.into());
        // SAFETY: `check` matches every tensor to the spec and to the needs.
        unsafe { self.run_checked(|spec, batch, needs| inputs.check(outputs, spec, batch, needs)) }
    }
}

impl StateSpec for ConvSpec {}

impl Served for ConvSpec {
    fn check(&self) -> Result<()> {
        check_range("channels", self.channels, 1..=MAX_CHANNELS)?;
        check_range("width", self.width, 1..=MAX_CONV_WIDTH)?;
        check_float("dtype", self.dtype)
    }

    fn keys<D: Backend>(&self, runtime: &Runtime<D>, bucket: &Bucket) -> Result<Vec<AnyKey>> {
        Ok(erased(runtime.kernels()?.keys(runtime.device(), self, bucket)?))
    }

    fn self_check<D: Backend>(&self, runtime: &Runtime<D>) -> Result<()> {
        known_case::compare(Self::NAME, self.dtype, known(runtime, *self)?, known(&cpu()?, *self)?)
    }
}

fn known<D: Backend>(runtime: &Runtime<D>, spec: ConvSpec) -> Result<Results> {
    let mut plan = CausalConv::new(runtime, spec)?.plan(&known_case::batch())?;
    let (device, ConvSpec { channels, width, dtype, .. }) = (runtime.device(), spec);
    let mut noise = Noise::new(device);
    let mut tensor = |shape: &[usize]| noise.tensor(dtype, shape, |x| x);
    let (x, weight) = (tensor(&[TOKENS, channels])?, tensor(&[channels, width])?);
    let (bias, mut states) = (tensor(&[channels])?, tensor(&[SLOTS, width - 1, channels])?);
    let mut out = DeviceTensor::zeros(device, dtype, &[TOKENS, channels])?;
    let bias = spec.bias.then(|| bias.view());
    let inputs = ConvInputs { bias, ..ConvInputs::new(x.view(), weight.view()) };
    plan.run(inputs, out.view_mut(), states.view_mut())?;
    Ok([out.to_f32(device)?, states.to_f32(device)?])
}
