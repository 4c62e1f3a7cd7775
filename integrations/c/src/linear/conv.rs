//! The causal convolution.

use std::mem::MaybeUninit;

use heedful::{
    dynamic::AnyDevice,
    linear::{ConvInputs, ConvPlan, ConvSpec},
};

use super::batch::{heedful_state_batch, new_plan};
use crate::{
    dtype::{dtype, heedful_dtype},
    plan::heedful_bucket,
    pointer::{Growable, create, given},
    runtime::heedful_runtime,
    status::{destroy, guard, heedful_status},
    tensor::{Operands, heedful_tensor},
};

/// The sizes, type and options of a causal depthwise convolution.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct heedful_conv_spec {
    pub struct_size: usize,
    pub channels: usize,
    /// How many tokens an output reads, its own included.
    pub width: usize,
    /// The type of every tensor, the states included.
    pub dtype: heedful_dtype,
    /// Whether layers give a bias.
    pub bias: bool,
    /// Whether SiLU follows.
    pub silu: bool,
}

// SAFETY: it is as the trait asks.
unsafe impl Growable for heedful_conv_spec {}

/// What one layer of the convolution reads. These tensors, and its states, may have any strides.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct heedful_conv_inputs {
    pub struct_size: usize,
    /// `[tokens, channels]`, or with an axis of rows before that.
    pub x: *const heedful_tensor,
    /// `[channels, width]`. The last weight is the newest token's.
    pub weight: *const heedful_tensor,
    /// `[channels]`, just when the spec has a bias.
    pub bias: *const heedful_tensor,
    /// A second pool, which is only read. Unless it is NULL, sequences start from its slots.
    pub initial: *const heedful_tensor,
}

// SAFETY: it is as the trait asks.
unsafe impl Growable for heedful_conv_inputs {}

/// A step of the convolution. Run it for each layer of its kind.
pub struct heedful_conv_plan(ConvPlan<AnyDevice>);

/// Checks a spec and a step's batch, and prepares them to run, as `heedful_plan_create` does.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn heedful_conv_plan_create(
    runtime: Option<&heedful_runtime>,
    spec: *const heedful_conv_spec,
    batch: Option<&heedful_state_batch>,
    bucket: *const heedful_bucket,
    plan: Option<&mut MaybeUninit<*mut heedful_conv_plan>>,
) -> heedful_status {
    // SAFETY: the header's rules.
    create("plan", plan, || unsafe {
        let spec = heedful_conv_spec::read("spec", spec)?;
        let heedful_conv_spec { channels, width, bias, silu, .. } = spec;
        let spec =
            ConvSpec { channels, width, dtype: dtype("spec", "dtype", spec.dtype)?, bias, silu };
        new_plan(runtime, spec, batch, bucket).map(heedful_conv_plan)
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn heedful_conv_plan_destroy(plan: Option<Box<heedful_conv_plan>>) {
    destroy(plan);
}

/// Replaces the batch, as `heedful_plan_refill` does.
#[unsafe(no_mangle)]
pub extern "C" fn heedful_conv_plan_refill(
    plan: Option<&mut heedful_conv_plan>,
    batch: Option<&heedful_state_batch>,
) -> heedful_status {
    guard(|| given("plan", plan)?.0.refill(&given("batch", batch)?.0))
}

/// Computes one layer, and updates its states. On a GPU this only queues the work.
///
/// `out` is like `x`. `states` is the layer's pool, `[slots, width - 1, channels]`: each sequence's
/// last inputs, oldest first. It may be NULL if the batch names no slot of it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn heedful_conv_plan_run(
    plan: Option<&mut heedful_conv_plan>,
    inputs: *const heedful_conv_inputs,
    out: *const heedful_tensor,
    states: *const heedful_tensor,
) -> heedful_status {
    guard(|| {
        let plan = &mut given("plan", plan)?.0;
        // SAFETY: the header's rules.
        let mut operands = unsafe {
            let layer = heedful_conv_inputs::read("inputs", inputs)?;
            let required = [("x", layer.x), ("weight", layer.weight)];
            let optional = [("bias", layer.bias), ("initial", layer.initial)];
            let written = [("out", out), ("states", states)];
            Operands::borrow(plan.runtime().device(), required, optional, written)
        }?;
        let ([x, weight], [bias, initial], out, states) = operands.views()?;
        plan.run(ConvInputs { x, weight, bias, initial }, out, states)
    })
}
