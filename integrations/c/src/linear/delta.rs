//! The gated delta rule.

use std::mem::MaybeUninit;

use heedful::{
    Result, bail,
    dynamic::AnyDevice,
    linear::{DeltaInputs, DeltaPlan, DeltaSpec, Gate, HeadMap, StateOrder},
};

use super::batch::{heedful_state_batch, new_plan};
use crate::{
    batch::flagged,
    dtype::{dtype, heedful_dtype},
    plan::heedful_bucket,
    pointer::{Growable, create, given},
    runtime::heedful_runtime,
    status::{destroy, guard, heedful_status},
    tensor::{Operands, heedful_tensor},
};

/// How many gates a head has for each token.
pub type heedful_gate = u32;

/// None: the state does not decay.
pub const HEEDFUL_GATE_NONE: heedful_gate = 0;
/// One, as in Qwen3.5.
pub const HEEDFUL_GATE_HEAD: heedful_gate = 1;
/// One for each key channel, as in Kimi Linear.
pub const HEEDFUL_GATE_CHANNEL: heedful_gate = 2;

/// The heads, types and options of a layer of the gated delta rule.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct heedful_delta_spec {
    pub struct_size: usize,
    /// Heads of Q and of K.
    pub k_heads: usize,
    /// Heads of V, of the output and of the state: a whole multiple of `k_heads`.
    pub v_heads: usize,
    /// The size of a head of Q and of K.
    pub k_dim: usize,
    /// The size of a head of V and of the output. The default is `k_dim`.
    pub v_dim: usize,
    /// The type of Q, K, V and the output.
    pub dtype: heedful_dtype,
    pub gate: heedful_gate,
    /// Whether layers give `beta`. Without it there is no correction.
    pub beta: bool,
    /// Whether each head of Q and of K is first scaled to unit length.
    pub normalize_qk: bool,
    /// Value head `h` reads key head `h % k_heads`, as in ggml, not `h / (v_heads / k_heads)`.
    pub tiled_heads: bool,
    /// A head's state is `[v_dim, k_dim]`, as in vLLM and ggml, not `[k_dim, v_dim]`.
    pub value_major: bool,
}

// SAFETY: it is as the trait asks.
unsafe impl Growable for heedful_delta_spec {}

impl heedful_delta_spec {
    fn to_spec(self) -> Result<DeltaSpec> {
        let gate = match self.gate {
            HEEDFUL_GATE_NONE => Gate::None,
            HEEDFUL_GATE_HEAD => Gate::Head,
            HEEDFUL_GATE_CHANNEL => Gate::Channel,
            other => bail!("spec->gate is {other}, but must be a HEEDFUL_GATE constant"),
        };
        Ok(DeltaSpec {
            k_heads: self.k_heads,
            v_heads: self.v_heads,
            k_dim: self.k_dim,
            v_dim: if self.v_dim == 0 { self.k_dim } else { self.v_dim },
            dtype: dtype("spec", "dtype", self.dtype)?,
            gate,
            beta: self.beta,
            normalize_qk: self.normalize_qk,
            head_map: if self.tiled_heads { HeadMap::Tiled } else { HeadMap::Grouped },
            state_order: if self.value_major {
                StateOrder::ValueMajor
            } else {
                StateOrder::KeyMajor
            },
        })
    }
}

/// What one layer of the delta rule reads. Give just the optional inputs that its spec turns on.
///
/// Shapes that start with `tokens` may have an axis of rows before that.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct heedful_delta_inputs {
    pub struct_size: usize,
    /// `[tokens, k_heads, k_dim]`.
    pub q: *const heedful_tensor,
    /// Like `q`.
    pub k: *const heedful_tensor,
    /// `[tokens, v_heads, v_dim]`.
    pub v: *const heedful_tensor,
    /// The logarithm of the decay, in f32: `[tokens, v_heads]`, or `[tokens, v_heads, k_dim]`.
    pub g: *const heedful_tensor,
    /// `[tokens, v_heads]` in f32: how much of the error each token corrects.
    pub beta: *const heedful_tensor,
    /// A second pool, which is only read. Unless it is NULL, sequences start from its slots.
    pub initial: *const heedful_tensor,
    /// With `has_scale`, the factor on the output.
    pub scale: f32,
    /// Without this, the scale is `1 / sqrt(k_dim)`.
    pub has_scale: bool,
}

// SAFETY: it is as the trait asks.
unsafe impl Growable for heedful_delta_inputs {}

/// A step of the delta rule. Run it for each layer of its kind.
pub struct heedful_delta_plan(DeltaPlan<AnyDevice>);

/// Checks a spec and a step's batch, and prepares them to run, as `heedful_plan_create` does.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn heedful_delta_plan_create(
    runtime: Option<&heedful_runtime>,
    spec: *const heedful_delta_spec,
    batch: Option<&heedful_state_batch>,
    bucket: *const heedful_bucket,
    plan: Option<&mut MaybeUninit<*mut heedful_delta_plan>>,
) -> heedful_status {
    // SAFETY: the header's rules.
    create("plan", plan, || unsafe {
        let spec = heedful_delta_spec::read("spec", spec)?.to_spec()?;
        new_plan(runtime, spec, batch, bucket).map(heedful_delta_plan)
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn heedful_delta_plan_destroy(plan: Option<Box<heedful_delta_plan>>) {
    destroy(plan);
}

/// Replaces the batch, as `heedful_plan_refill` does.
#[unsafe(no_mangle)]
pub extern "C" fn heedful_delta_plan_refill(
    plan: Option<&mut heedful_delta_plan>,
    batch: Option<&heedful_state_batch>,
) -> heedful_status {
    guard(|| given("plan", plan)?.0.refill(&given("batch", batch)?.0))
}

/// Computes one layer, and updates its states. On a GPU this only queues the work.
///
/// `out` is like V. `states` is the layer's pool, `[slots, v_heads, k_dim, v_dim]` in f32 unless it
/// is `value_major`. It may be NULL if the batch names no slot of it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn heedful_delta_plan_run(
    plan: Option<&mut heedful_delta_plan>,
    inputs: *const heedful_delta_inputs,
    out: *const heedful_tensor,
    states: *const heedful_tensor,
) -> heedful_status {
    guard(|| {
        let plan = &mut given("plan", plan)?.0;
        // SAFETY: the header's rules.
        let (mut operands, layer) = unsafe {
            let layer = heedful_delta_inputs::read("inputs", inputs)?;
            let required = [("q", layer.q), ("k", layer.k), ("v", layer.v)];
            let optional = [("g", layer.g), ("beta", layer.beta), ("initial", layer.initial)];
            let written = [("out", out), ("states", states)];
            (Operands::borrow(plan.runtime().device(), required, optional, written)?, layer)
        };
        let ([q, k, v], [g, beta, initial], out, states) = operands.views()?;
        let scale = flagged("scale", layer.has_scale, layer.scale)?;
        plan.run(DeltaInputs { q, k, v, g, beta, scale, initial }, out, states)
    })
}
