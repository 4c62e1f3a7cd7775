//! Running a plan for one layer.

use heedful::{Inputs, Outputs};

use crate::{
    batch::flagged,
    plan::heedful_plan,
    pointer::{Growable, given},
    status::{guard, heedful_status},
    tensor::{Operands, heedful_tensor},
};

/// What one layer attends over. Give just the optional inputs that its spec turns on.
///
/// Shapes that start with `tokens` or `keys` may have an axis of rows before that.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct heedful_inputs {
    pub struct_size: usize,
    /// `[tokens, q_heads, head_dim]`.
    pub q: *const heedful_tensor,
    /// `[keys, kv_heads, head_dim]`, or for a paged spec `[pages, page_size, kv_heads, head_dim]`.
    pub k: *const heedful_tensor,
    /// Like `k`, with `v_head_dim`.
    pub v: *const heedful_tensor,
    /// `[q_heads]` in f32: for each head, a logit that takes probability but has no value.
    pub sinks: *const heedful_tensor,
    /// `[q_heads]` in f32: each score loses its head's slope times the distance to the key.
    pub alibi_slopes: *const heedful_tensor,
    /// `[tokens, q_heads, keys]` in bool, where false hides a key. Keys count from each sequence's
    /// first. Outer axes of size 1 broadcast.
    pub mask: *const heedful_tensor,
    /// Like `mask`, in f32, and added to the scores.
    pub bias: *const heedful_tensor,
    /// `[tokens, kv_heads or 1, entries]` in i32: the keys, or blocks of keys, that each query sees.
    pub key_indices: *const heedful_tensor,
    /// Like `k`, in f32, with a last axis of groups. Outer axes of size 1 broadcast.
    pub k_scales: *const heedful_tensor,
    /// Likewise for V.
    pub v_scales: *const heedful_tensor,
    /// With `has_scale`, the factor on `q . k`.
    pub scale: f32,
    /// The factor that K is multiplied by as it is read. 0 states none, which means 1, and is refused
    /// for HEEDFUL_I8 with no `k_scales`.
    pub k_scale: f32,
    /// Likewise for V.
    pub v_scale: f32,
    /// Unless it is 0, each score becomes `softcap * tanh(score / softcap)`.
    pub softcap: f32,
    /// Without this, the scale is `1 / sqrt(head_dim)`.
    pub has_scale: bool,
}

// SAFETY: it is as the trait asks.
unsafe impl Growable for heedful_inputs {}

/// Computes one layer's attention. On a GPU this only queues the work.
///
/// `out` is like Q, with `v_head_dim`. `lse` may be NULL; it is `[tokens, q_heads]` in f32, and gets
/// the natural log of each row's softmax denominator.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn heedful_plan_run(
    plan: Option<&mut heedful_plan>,
    inputs: *const heedful_inputs,
    out: *const heedful_tensor,
    lse: *const heedful_tensor,
) -> heedful_status {
    guard(|| {
        let heedful_plan { plan, runtime } = given("plan", plan)?;
        // SAFETY: the header's rules.
        let layer = unsafe { heedful_inputs::read("inputs", inputs) }?;
        let options = [
            (("sinks", layer.sinks), Inputs::sinks as fn(_, _) -> _),
            (("alibi_slopes", layer.alibi_slopes), Inputs::alibi_slopes),
            (("mask", layer.mask), Inputs::mask),
            (("bias", layer.bias), Inputs::bias),
            (("key_indices", layer.key_indices), Inputs::key_indices),
            (("k_scales", layer.k_scales), Inputs::k_scales),
            (("v_scales", layer.v_scales), Inputs::v_scales),
        ];
        let qkv = [("q", layer.q), ("k", layer.k), ("v", layer.v)];
        let (optional, written) = (options.map(|option| option.0), [("out", out), ("lse", lse)]);
        // SAFETY: as above.
        let mut operands = unsafe { Operands::borrow(runtime.device(), qkv, optional, written) }?;
        let ([q, k, v], optional, out, lse) = operands.views()?;

        let mut inputs = Inputs::new(q, k, v);
        for (tensor, (_, add)) in optional.into_iter().zip(options) {
            inputs = tensor.into_iter().fold(inputs, add);
        }
        if let Some(scale) = flagged("scale", layer.has_scale, layer.scale)? {
            inputs = inputs.scale(scale);
        }
        for (number, add) in [
            (layer.k_scale, Inputs::k_scale as fn(_, _) -> _),
            (layer.v_scale, Inputs::v_scale),
            (layer.softcap, Inputs::softcap),
        ] {
            if number != 0.0 {
                inputs = add(inputs, number);
            }
        }
        plan.run(inputs, lse.into_iter().fold(Outputs::new(out), Outputs::lse))
    })
}
