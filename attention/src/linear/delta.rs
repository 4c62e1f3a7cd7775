//! One layer of the delta rule: its tensors, and their checks.

use heedful_hal::Memory;
use heedful_kernels::{CheckedStateBatch, DeltaArgs, Operator};

use super::{
    DeltaSpec, Gate, Recurrence, StateOrder, StatePlan, StateSpec,
    check::{Needs, just_when},
    known_case::{self, SLOTS, TOKENS},
};
use crate::{
    Backend, Bucket, DType, DeviceTensor, Result, Runtime, Tensor, TensorMut,
    error::ensure,
    limits::{MAX_HEADS, check_float, check_range},
    operator::Served,
    runtime::{AnyKey, erased},
    self_check::{Noise, Results, cpu},
    tensor::{
        Axis::{Any, Exactly},
        Form,
    },
};

/// The largest `k_dim` and `v_dim`.
pub const MAX_STATE_DIM: usize = 256;

/// The gated delta rule of one [`DeltaSpec`] on one device: see the [module](super).
pub type DeltaRule<D> = Recurrence<D, DeltaSpec>;

/// A step of the delta rule.
pub type DeltaPlan<D> = StatePlan<D, DeltaSpec>;

/// What one layer of the delta rule reads. Give just the optional inputs that its spec turns on.
///
/// Shapes that start with `tokens` may have an axis of rows before that. Only the last axis of a
/// head need be contiguous, so Q, K and V can be views of the convolution's output.
#[derive(Debug)]
#[must_use]
pub struct DeltaInputs<'a, M: Memory + ?Sized = [u8]> {
    /// `[tokens, k_heads, k_dim]`.
    pub q: Tensor<'a, M>,
    /// Like `q`.
    pub k: Tensor<'a, M>,
    /// `[tokens, v_heads, v_dim]`.
    pub v: Tensor<'a, M>,
    /// The logarithm of the decay, in f32: at most 0, and it may be -inf. It is `[tokens, v_heads]`
    /// or `[tokens, v_heads, 1]`, or with [`Gate::Channel`] `[tokens, v_heads, k_dim]`.
    pub g: Option<Tensor<'a, M>>,
    /// `[tokens, v_heads]` in f32: how much of the error each token corrects.
    pub beta: Option<Tensor<'a, M>>,
    /// The factor on the output. The default is `1 / sqrt(k_dim)`.
    pub scale: Option<f32>,
    /// A second pool, which is only read. If it is given, sequences start from its slots.
    pub initial: Option<Tensor<'a, M>>,
}

impl<'a, M: Memory + ?Sized> DeltaInputs<'a, M> {
    /// Inputs with no options. The two that most layers give have methods.
    pub fn new(q: Tensor<'a, M>, k: Tensor<'a, M>, v: Tensor<'a, M>) -> Self {
        Self { q, k, v, g: None, beta: None, scale: None, initial: None }
    }

    /// Gives [`g`](#structfield.g).
    pub fn g(self, g: Tensor<'a, M>) -> Self {
        Self { g: Some(g), ..self }
    }

    /// Gives [`beta`](#structfield.beta).
    pub fn beta(self, beta: Tensor<'a, M>) -> Self {
        Self { beta: Some(beta), ..self }
    }

    fn check(
        self,
        (out, states): (TensorMut<'a, M>, Option<TensorMut<'a, M>>),
        spec: &DeltaSpec,
        batch: &'a CheckedStateBatch,
        needs: &Needs,
    ) -> Result<DeltaArgs<'a, M>> {
        let Self { q, k, v, g, beta, scale, initial } = self;
        let (k_heads, v_heads) =
            (Exactly("k_heads", spec.k_heads), Exactly("v_heads", spec.v_heads));
        let (k_dim, v_dim) = (Exactly("k_dim", spec.k_dim), Exactly("v_dim", spec.v_dim));
        let ([rows, tokens], rank) = (needs.token_axes(), q.shape().len());
        let q = q.operand(Form::rows("q", spec.dtype, [rows, tokens, k_heads], k_dim))?;
        let by_token = |heads| [Exactly("rows", q.shape[0]), Exactly("tokens", q.shape[1]), heads];
        let k = k.operand(Form::rows("k", spec.dtype, by_token(k_heads), k_dim))?;
        let v = v.operand(Form::rows("v", spec.dtype, by_token(v_heads), v_dim))?;
        let out = out.operand(Form::rows("out", spec.dtype, by_token(v_heads), v_dim))?;

        let numbers = |name| Form::numbers(name, DType::F32, by_token(v_heads));
        let gates = |last| Form::rows("g", DType::F32, by_token(v_heads), last);
        let g = just_when(spec.gate != Gate::None, "g", g)?.map(|g| match spec.gate {
            Gate::Channel => g.operand(gates(k_dim)),
            _ if g.shape().len() < rank => g.operand(numbers("g")),
            _ => g.operand(gates(Exactly("gates", 1))),
        });
        let beta = just_when(spec.beta, "beta", beta)?.map(|beta| beta.operand(numbers("beta")));
        let (g, beta) = (g.transpose()?, beta.transpose()?);
        let scale = scale.unwrap_or((spec.k_dim as f64).sqrt().recip() as f32);
        ensure!(scale.is_finite(), "scale is {scale}, but must be finite");

        let pool = |name| match spec.state_order {
            StateOrder::KeyMajor => {
                Form::rows(name, DType::F32, [Any("slots"), v_heads, k_dim], v_dim)
            }
            StateOrder::ValueMajor => {
                Form::rows(name, DType::F32, [Any("slots"), v_heads, v_dim], k_dim)
            }
        };
        let initial = initial.map(|initial| initial.operand(pool("initial"))).transpose()?;
        let states = states.map(|states| states.operand(pool("states"))).transpose()?;
        needs.check_pools(&initial, &states)?;
        Ok(DeltaArgs { batch, q, k, v, g, beta, scale, initial, out, states })
    }
}

impl<D: Backend> DeltaPlan<D> {
    /// Computes one layer, and updates its states. On a GPU this only queues the work.
    ///
    /// `out` is like V, and its tokens that belong to no sequence are left as they are. `states` is
    /// the layer's pool, in f32: any number of slots of the spec's [shape](DeltaSpec::state_shape).
    /// It may be `None` if the batch names none of them.
    ///
    /// # Errors
    ///
    /// If a tensor does not fit the spec or the batch, a pool lacks a slot, or a sequence starts from
    /// a slot that another writes. No state has then changed.
    pub fn run<'a>(
        &'a mut self,
        inputs: DeltaInputs<'a, D::Memory>,
        out: TensorMut<'a, D::Memory>,
        states: impl Into<Option<TensorMut<'a, D::Memory>>>,
    ) -> Result<()> {
        let outputs = (out, states.into());
        // SAFETY: `check` matches every tensor to the spec and to the needs.
        unsafe { self.run_checked(|spec, batch, needs| inputs.check(outputs, spec, batch, needs)) }
    }
}

impl StateSpec for DeltaSpec {}

impl Served for DeltaSpec {
    fn check(&self) -> Result<()> {
        let Self { k_heads, v_heads, .. } = *self;
        check_range("k_heads", k_heads, 1..=MAX_HEADS)?;
        check_range("v_heads", v_heads, 1..=MAX_HEADS)?;
        ensure!(
            v_heads.is_multiple_of(k_heads),
            "v_heads is {v_heads}, but must be a multiple of k_heads, which is {k_heads}"
        );
        check_range("k_dim", self.k_dim, 1..=MAX_STATE_DIM)?;
        check_range("v_dim", self.v_dim, 1..=MAX_STATE_DIM)?;
        check_float("dtype", self.dtype)
    }

    fn keys<D: Backend>(&self, runtime: &Runtime<D>, bucket: &Bucket) -> Result<Vec<AnyKey>> {
        Ok(erased(runtime.kernels()?.keys(runtime.device(), self, bucket)?))
    }

    fn self_check<D: Backend>(&self, runtime: &Runtime<D>) -> Result<()> {
        known_case::compare(Self::NAME, self.dtype, known(runtime, *self)?, known(&cpu()?, *self)?)
    }
}

fn known<D: Backend>(runtime: &Runtime<D>, spec: DeltaSpec) -> Result<Results> {
    let mut plan = DeltaRule::new(runtime, spec)?.plan(&known_case::batch())?;
    let (device, DeltaSpec { k_heads, v_heads, k_dim, v_dim, dtype, .. }) =
        (runtime.device(), spec);
    let mut noise = Noise::new(device);
    // Keys of about unit length keep the state from growing.
    let key = (k_dim as f32).sqrt().recip();
    let q = noise.tensor(dtype, &[TOKENS, k_heads, k_dim], |x| x)?;
    let k = noise.tensor(dtype, &[TOKENS, k_heads, k_dim], |x| key * x)?;
    let v = noise.tensor(dtype, &[TOKENS, v_heads, v_dim], |x| x)?;
    let gates = if spec.gate == Gate::Channel { k_dim } else { 1 };
    let g = noise.tensor(DType::F32, &[TOKENS, v_heads, gates], |x| -x.abs())?;
    let beta = noise.tensor(DType::F32, &[TOKENS, v_heads], f32::abs)?;
    let pool = [&[SLOTS][..], &spec.state_shape()].concat();
    let mut states = noise.tensor(DType::F32, &pool, |x| key * x)?;
    let mut out = DeviceTensor::zeros(device, dtype, &[TOKENS, v_heads, v_dim])?;
    let inputs = DeltaInputs {
        g: (spec.gate != Gate::None).then(|| g.view()),
        beta: spec.beta.then(|| beta.view()),
        ..DeltaInputs::new(q.view(), k.view(), v.view())
    };
    plan.run(inputs, out.view_mut(), states.view_mut())?;
    Ok([out.to_f32(device)?, states.to_f32(device)?])
}
