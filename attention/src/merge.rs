//! Joining results that were computed over disjoint sets of keys.

use heedful_kernels::{Compiled, Kernels, MergeArgs, Operation};

use crate::{
    Backend, DType, Outputs, Result, Runtime, Spec, Tensor,
    error::ensure,
    limits::{MAX_SEQS, check_range},
    tensor::{
        Axis::{Any, Exactly},
        Form,
    },
};

/// The programs that merge partial `(out, lse)` results for up to some number of tokens.
///
/// Use it when a query's keys lie on several machines, or in several caches.
///
/// ```
/// use heedful::{Attention, DType, Runtime, Spec, Tensor, TensorMut};
///
/// let plan = Attention::new(&Runtime::cpu()?, Spec::new(1, 1, 1, DType::F32))?.plan_merge(1)?;
/// // Two results of equal weight, and one that saw no key.
/// let outs = Tensor::from_slice(&[1.0, 3.0, f32::NAN], &[3, 1, 1, 1])?;
/// let lses = Tensor::from_slice(&[0.5, 0.5, f32::NEG_INFINITY], &[3, 1, 1])?;
/// let mut out = [0.0];
/// plan.merge_states(outs, lses, TensorMut::from_slice(&mut out, &[1, 1, 1])?)?;
/// assert!((out[0] - 2.0).abs() < 1e-6);
/// # Ok::<(), heedful::Error>(())
/// ```
pub struct MergePlan<D: Backend> {
    runtime: Runtime<D>,
    spec: Spec,
    capacity: usize,
    programs: Vec<Compiled<D>>,
}

impl<D: Backend> MergePlan<D> {
    pub(crate) fn new(runtime: &Runtime<D>, spec: Spec, capacity: usize) -> Result<Self> {
        let programs =
            runtime.compiled(runtime.keys_for_tokens(Operation::Merge, &spec, capacity)?)?;
        Ok(Self { runtime: runtime.clone(), spec, capacity, programs })
    }

    /// Gives the result of attending to all the states' keys at once.
    ///
    /// `outs` is `[states, tokens, q_heads, v_head_dim]`, and `lses` is `[states, tokens, q_heads]`
    /// in f32. A state with no visible key adds nothing: its `lse` is -inf, or +inf as
    /// FlashAttention 2 marks it. A sink counts once for each state that was computed with it, so
    /// give it to just one.
    pub fn merge_states<'a>(
        &self,
        outs: Tensor<'a, D::Memory>,
        lses: Tensor<'a, D::Memory>,
        outputs: impl Into<Outputs<'a, D::Memory>>,
    ) -> Result<()> {
        let Self { spec, capacity, .. } = self;
        let q_heads = Exactly("q_heads", spec.q_heads);
        let dim = Exactly("v_head_dim", spec.v_head_dim);
        let axes = [Any("states"), Any("tokens"), q_heads];
        let outs = outs.operand(Form::rows("outs", spec.dtype, axes, dim))?;
        let [states, tokens, ..] = outs.shape;
        check_range("the number of states", states, 0..=MAX_SEQS)?;
        ensure!(tokens <= *capacity, "outs has {tokens} tokens, but the plan holds {capacity}");
        let axes = [Exactly("states", states), Exactly("tokens", tokens), q_heads];
        let lses = lses.operand(Form::numbers("lses", DType::F32, axes))?;
        let (out, lse) = outputs.into().check(spec, 1, tokens)?;
        let args = MergeArgs { outs, lses, out, lse };
        // SAFETY: every tensor has just been matched to the programs' spec and capacity.
        Ok(unsafe { D::Source::merge(self.runtime.device(), &self.programs, args) }?)
    }
}

debug_fields!([D: Backend] MergePlan<D>: spec, capacity);
