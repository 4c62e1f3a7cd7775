//! Joining results that were computed over disjoint sets of keys.

use std::mem::MaybeUninit;

use heedful::{MergePlan, Outputs, dynamic::AnyDevice};

use crate::{
    attention::heedful_attention,
    pointer::{create, given},
    runtime::AnyRuntime,
    status::{destroy, guard, heedful_status},
    tensor::{Operands, heedful_tensor},
};

/// The programs that merge partial results.
pub struct heedful_merge_plan {
    plan: MergePlan<AnyDevice>,
    runtime: AnyRuntime,
}

/// Prepares to merge partial results for up to `tokens` tokens.
#[unsafe(no_mangle)]
pub extern "C" fn heedful_merge_plan_create(
    attention: Option<&heedful_attention>,
    tokens: usize,
    plan: Option<&mut MaybeUninit<*mut heedful_merge_plan>>,
) -> heedful_status {
    create("plan", plan, || {
        let attention = &given("attention", attention)?.0;
        let runtime = attention.runtime().clone();
        Ok(heedful_merge_plan { plan: attention.plan_merge(tokens)?, runtime })
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn heedful_merge_plan_destroy(plan: Option<Box<heedful_merge_plan>>) {
    destroy(plan);
}

/// Gives the result of attending to the keys of several states at once.
///
/// `outs` is `[states, tokens, q_heads, v_head_dim]`, and `lses` is `[states, tokens, q_heads]` in
/// f32. `out` and `lse`, which may be NULL, are like one state. Give a sink to just one state.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn heedful_merge_states(
    plan: Option<&heedful_merge_plan>,
    outs: *const heedful_tensor,
    lses: *const heedful_tensor,
    out: *const heedful_tensor,
    lse: *const heedful_tensor,
) -> heedful_status {
    guard(|| {
        let heedful_merge_plan { plan, runtime } = given("plan", plan)?;
        let (states, written) = ([("outs", outs), ("lses", lses)], [("out", out), ("lse", lse)]);
        // SAFETY: the header's rules.
        let mut operands = unsafe { Operands::borrow(runtime.device(), states, [], written) }?;
        let ([outs, lses], [], out, lse) = operands.views()?;
        plan.merge_states(outs, lses, lse.into_iter().fold(Outputs::new(out), Outputs::lse))
    })
}
