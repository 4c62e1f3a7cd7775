//! One layer's tensors and numbers, and their checks against the spec and the batch.

use heedful_hal::{Memory, ViewMut};
use heedful_kernels::{AttendArgs, Operand};

use crate::{
    DType, Error, Result, Spec, Tensor, TensorMut,
    batch::Needs,
    error::ensure,
    tensor::{
        Axis::{self, Any, AtLeast, Broadcast, Exactly},
        Form,
    },
};

/// What one layer attends over. Give just the optional inputs that its [`Spec`] turns on.
///
/// Shapes are written `[tokens, ..]` for packed sequences. Each may have an axis of rows before
/// that, for padded ones.
#[derive(Debug)]
#[must_use]
pub struct Inputs<'a, M: Memory + ?Sized = [u8]> {
    q: Tensor<'a, M>,
    k: Tensor<'a, M>,
    v: Tensor<'a, M>,
    scale: Option<f32>,
    k_scale: f32,
    v_scale: f32,
    softcap: Option<f32>,
    sinks: Option<Tensor<'a, M>>,
    alibi_slopes: Option<Tensor<'a, M>>,
    mask: Option<Tensor<'a, M>>,
    bias: Option<Tensor<'a, M>>,
}

impl<'a, M: Memory + ?Sized> Inputs<'a, M> {
    /// `q` is `[tokens, q_heads, head_dim]`. `k` and `v` are `[keys, kv_heads, dim]`, or for a
    /// paged spec `[pages, page_size, kv_heads, dim]`; transpose a head-major cache to that.
    pub fn new(q: Tensor<'a, M>, k: Tensor<'a, M>, v: Tensor<'a, M>) -> Self {
        let (scale, softcap, sinks, alibi_slopes, mask, bias) = Default::default();
        Self {
            q,
            k,
            v,
            scale,
            k_scale: 1.0,
            v_scale: 1.0,
            softcap,
            sinks,
            alibi_slopes,
            mask,
            bias,
        }
    }

    /// The factor on `q . k`. The default is `1 / sqrt(head_dim)`.
    pub fn scale(self, scale: f32) -> Self {
        Self { scale: Some(scale), ..self }
    }

    /// The factors that K and V are multiplied by as they are read. The defaults are 1.
    pub fn kv_scales(self, k_scale: f32, v_scale: f32) -> Self {
        Self { k_scale, v_scale, ..self }
    }

    /// Replaces each score by `softcap * tanh(score / softcap)`.
    pub fn softcap(self, softcap: f32) -> Self {
        Self { softcap: Some(softcap), ..self }
    }

    /// `[q_heads]` in f32: for each head, a logit that takes probability but has no value.
    pub fn sinks(self, sinks: Tensor<'a, M>) -> Self {
        Self { sinks: Some(sinks), ..self }
    }

    /// `[q_heads]` in f32: each score loses its head's slope times the distance to the key.
    pub fn alibi_slopes(self, slopes: Tensor<'a, M>) -> Self {
        Self { alibi_slopes: Some(slopes), ..self }
    }

    /// `[tokens, q_heads, keys]` in bool, where false hides a key. Keys count from each sequence's
    /// first, not from the start of a left-padded row. Any axis but the last may have size 1, and
    /// is then broadcast.
    pub fn mask(self, mask: Tensor<'a, M>) -> Self {
        Self { mask: Some(mask), ..self }
    }

    /// Shaped like a [`mask`](Self::mask), in f32, and added to the scores. `-inf` hides a key.
    pub fn bias(self, bias: Tensor<'a, M>) -> Self {
        Self { bias: Some(bias), ..self }
    }

    /// The spec that takes just these inputs, for callers who start from tensors.
    ///
    /// If K and V are a cache, add [`Spec::paged`].
    pub fn spec(&self) -> Result<Spec> {
        let heads_and_dim = |name: &str, tensor: &Tensor<'a, M>| match *tensor.shape() {
            [_, heads, dim] | [_, _, heads, dim] => Ok([heads, dim]),
            ref shape => Err(Error::Invalid(format!(
                "{name} has shape {shape:?}, but must have 3 or 4 axes that end with heads and dim"
            ))),
        };
        let [q_heads, head_dim] = heads_and_dim("q", &self.q)?;
        let [kv_heads, _] = heads_and_dim("k", &self.k)?;
        let [_, v_head_dim] = heads_and_dim("v", &self.v)?;
        let mut spec = Spec::new(q_heads, kv_heads, head_dim, self.q.dtype());
        (spec.v_head_dim, spec.k_dtype, spec.v_dtype) =
            (v_head_dim, self.k.dtype(), self.v.dtype());
        spec.softcap = self.softcap.is_some();
        spec.sinks = self.sinks.is_some();
        spec.alibi = self.alibi_slopes.is_some();
        spec.mask = self.mask.is_some();
        spec.bias = self.bias.is_some();
        Ok(spec)
    }

    pub(crate) fn check(
        &self,
        outputs: Outputs<'a, M>,
        spec: &Spec,
        needs: &Needs,
    ) -> Result<AttendArgs<'a, M>> {
        self.check_features(spec)?;
        let q_heads = Exactly("q_heads", spec.q_heads);
        let head_dim = Exactly("head_dim", spec.head_dim);
        let q_axes = [Any("rows"), Any("tokens"), q_heads];
        let q = self.q.operand(Form::rows("q", spec.dtype, q_axes, head_dim))?;
        needs.queries.check("q", q.shape)?;
        let [rows, tokens, ..] = q.shape;

        let kv_heads = Exactly("kv_heads", spec.kv_heads);
        let (names, k_axes) = match spec.page_size {
            Some(size) => (["k_cache", "v_cache", "pages", "page_size"], cache_axes(spec, size)),
            None => (["k", "v", "rows", "keys"], [Any("rows"), Any("keys"), kv_heads]),
        };
        let k = self.k.operand(Form::rows(names[0], spec.k_dtype, k_axes, head_dim))?;
        let v_axes = [Exactly(names[2], k.shape[0]), Exactly(names[3], k.shape[1]), kv_heads];
        let v_head_dim = Exactly("v_head_dim", spec.v_head_dim);
        let v = self.v.operand(Form::rows(names[1], spec.v_dtype, v_axes, v_head_dim))?;
        needs.keys.check("k", k.shape)?;
        needs.check_pages(k.shape[0])?;

        let (out, lse) = outputs.check(spec, rows, tokens)?;
        let mut args = AttendArgs::new([q, k, v], out);
        args.lse = lse;
        (args.scale, args.v_scale, args.softcap) = self.check_numbers(spec)?;

        let per_head = |name, tensor: Option<Tensor<'a, M>>| {
            tensor.map(|tensor| tensor.per_head(name, spec.q_heads)).transpose()
        };
        args.sinks = per_head("sinks", self.sinks)?;
        args.alibi_slopes = per_head("alibi_slopes", self.alibi_slopes)?;

        let per_score = |name, dtype, tensor: Option<Tensor<'a, M>>| {
            let heads = Broadcast("q_heads", spec.q_heads);
            let outer = [Broadcast("rows", rows), Broadcast("tokens", tokens), heads];
            let form = Form::rows(name, dtype, outer, AtLeast("keys", needs.longest_seq_len));
            tensor.map(|tensor| tensor.operand(form)).transpose()
        };
        args.mask = per_score("mask", DType::Bool, self.mask)?;
        args.bias = per_score("bias", DType::F32, self.bias)?;
        Ok(args)
    }

    /// An input that the kernels were not built for would be ignored, so it is refused.
    fn check_features(&self, spec: &Spec) -> Result<()> {
        for (input, feature, given, wanted) in [
            ("softcap", "softcap", self.softcap.is_some(), spec.softcap),
            ("sinks", "sinks", self.sinks.is_some(), spec.sinks),
            ("alibi_slopes", "alibi", self.alibi_slopes.is_some(), spec.alibi),
            ("mask", "mask", self.mask.is_some(), spec.mask),
            ("bias", "bias", self.bias.is_some(), spec.bias),
        ] {
            ensure!(wanted || !given, "{input} is given, but the spec lacks Spec::with_{feature}");
            ensure!(given || !wanted, "the spec has {feature}, but Inputs::{input} is not given");
        }
        Ok(())
    }

    fn check_numbers(&self, spec: &Spec) -> Result<(f32, f32, Option<f32>)> {
        let scale = self.scale.unwrap_or((spec.head_dim as f64).sqrt().recip() as f32);
        for (name, value) in [
            ("scale", scale),
            ("k_scale", self.k_scale),
            ("v_scale", self.v_scale),
            ("scale * k_scale", scale * self.k_scale),
        ] {
            ensure!(value.is_finite(), "{name} is {value}, but must be finite");
        }
        self.softcap.map_or(Ok(()), |softcap| check_divisor("softcap", softcap))?;
        Ok((scale * self.k_scale, self.v_scale, self.softcap))
    }
}

pub(crate) fn cache_axes(spec: &Spec, page_size: usize) -> [Axis; 3] {
    [Any("pages"), Exactly("page_size", page_size), Exactly("kv_heads", spec.kv_heads)]
}

/// Kernels may multiply by the reciprocal, so a subnormal is refused too.
pub(crate) fn check_divisor(name: &str, value: f32) -> Result<()> {
    ensure!(
        value.is_normal() && value > 0.0,
        "{name} is {value:e}, but must be finite and at least {:e}",
        f32::MIN_POSITIVE
    );
    Ok(())
}

impl<M: Memory + ?Sized> Clone for Inputs<'_, M> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<M: Memory + ?Sized> Copy for Inputs<'_, M> {}

/// Where results go. A [`TensorMut`] converts to this when `lse` is not wanted.
#[derive(Debug)]
#[must_use]
pub struct Outputs<'a, M: Memory + ?Sized = [u8]> {
    out: TensorMut<'a, M>,
    lse: Option<TensorMut<'a, M>>,
}

type Output<'a, M> = Operand<ViewMut<'a, M>>;

impl<'a, M: Memory + ?Sized> Outputs<'a, M> {
    /// `out` is shaped like Q, with `v_head_dim` as its last axis, and has Q's type.
    pub fn new(out: TensorMut<'a, M>) -> Self {
        Self { out, lse: None }
    }

    /// Also writes the natural log of each row's softmax denominator: `[tokens, q_heads]` in f32.
    pub fn lse(self, lse: TensorMut<'a, M>) -> Self {
        Self { lse: Some(lse), ..self }
    }

    pub(crate) fn check(
        self,
        spec: &Spec,
        rows: usize,
        tokens: usize,
    ) -> Result<(Output<'a, M>, Option<Output<'a, M>>)> {
        let axes =
            [Exactly("rows", rows), Exactly("tokens", tokens), Exactly("q_heads", spec.q_heads)];
        let v_head_dim = Exactly("v_head_dim", spec.v_head_dim);
        let out = self.out.operand(Form::rows("out", spec.dtype, axes, v_head_dim))?;
        Ok((out, self.lse.map(|lse| lse.operand(Form::lse("lse", axes))).transpose()?))
    }
}

impl<'a, M: Memory + ?Sized> From<TensorMut<'a, M>> for Outputs<'a, M> {
    fn from(out: TensorMut<'a, M>) -> Self {
        Self::new(out)
    }
}
