//! Checks one layer's inputs against the spec and the batch, in constant time.

use heedful_hal::{Memory, View};
use heedful_kernels::{AttendArgs, CheckedBatch, Operand};

use super::{Inputs, Outputs, StoredInput};
use crate::{
    DType, Result, Spec, Tensor,
    batch::Needs,
    error::ensure,
    stored::Stored,
    tensor::{
        Axis::{self, Any, AtLeast, AtMost, Broadcast, Exactly},
        Form,
    },
};

type Input<'a, M> = Operand<View<'a, M>>;

impl<'a, M: Memory + ?Sized> Inputs<'a, M> {
    pub(crate) fn check(
        &self,
        outputs: Outputs<'a, M>,
        spec: &Spec,
        batch: &'a CheckedBatch,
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
            Some(size) => (["pages", "page_size"], cache_axes(spec, size)),
            None => (["rows", "keys"], [Any("rows"), Any("keys"), kv_heads]),
        };
        let ([k_stored, v_stored], is_cache) = (Stored::of(spec), spec.page_size.is_some());
        let (k, k_scales) = self.k.check(k_stored, is_cache, k_axes, names)?;
        let v_axes = [Exactly(names[0], k.shape[0]), Exactly(names[1], k.shape[1]), kv_heads];
        let (v, v_scales) = self.v.check(v_stored, is_cache, v_axes, names)?;
        needs.keys.check("k", k.shape)?;
        needs.check_pages(k.shape[0])?;
        self.ledger.map_or(Ok(()), |ledger| ledger.check(spec, batch))?;

        let (out, lse) = outputs.check(spec, rows, tokens)?;
        let (k_scale, v_scale) = (self.k.scale(k_stored)?, self.v.scale(v_stored)?);
        let scale = self.scale.unwrap_or((spec.head_dim as f64).sqrt().recip() as f32);
        for (name, value) in [("scale", scale), ("scale * k_scale", scale * k_scale)] {
            ensure!(value.is_finite(), "{name} is {value}, but must be finite");
        }
        self.softcap.map_or(Ok(()), |softcap| check_divisor("softcap", softcap))?;

        let per_head = |name, tensor: Option<Tensor<'a, M>>| {
            tensor.map(|tensor| tensor.per_head(name, spec.q_heads)).transpose()
        };
        let per_score = |name, dtype, tensor: Option<Tensor<'a, M>>| -> Result<_> {
            let Some(tensor) = tensor else { return Ok(None) };
            let heads = Broadcast("q_heads", spec.q_heads);
            let outer = [Broadcast("rows", rows), Broadcast("tokens", tokens), heads];
            let keys = AtLeast("keys", needs.longest_seq_len);
            let tensor = tensor.operand(Form::rows(name, dtype, outer, keys))?;
            needs.check_mask_width(name, tensor.shape[3])?;
            Ok(Some(tensor))
        };
        let key_indices = self.key_indices.zip(spec.key_lists).map(|(indices, lists)| {
            let heads = Broadcast("kv_heads", spec.kv_heads);
            let outer = [Exactly("rows", rows), Exactly("tokens", tokens), heads];
            let entries = AtMost("entries", lists.entries);
            indices.operand(Form::rows("key_indices", DType::I32, outer, entries))
        });
        Ok(AttendArgs {
            batch,
            q,
            k,
            v,
            out,
            lse,
            scale: scale * k_scale,
            v_scale,
            softcap: self.softcap,
            sinks: per_head("sinks", self.sinks)?,
            alibi_slopes: per_head("alibi_slopes", self.alibi_slopes)?,
            mask: per_score("mask", DType::Bool, self.mask)?,
            bias: per_score("bias", DType::F32, self.bias)?,
            key_indices: key_indices.transpose()?,
            k_scales,
            v_scales,
        })
    }

    /// An input that the kernels were not built for would be ignored, so it is refused.
    fn check_features(&self, spec: &Spec) -> Result<()> {
        for (input, feature, given, wanted) in [
            ("softcap", "softcap", self.softcap.is_some(), spec.softcap),
            ("sinks", "sinks", self.sinks.is_some(), spec.sinks),
            ("alibi_slopes", "alibi", self.alibi_slopes.is_some(), spec.alibi),
            ("mask", "mask", self.mask.is_some(), spec.mask),
            ("bias", "bias", self.bias.is_some(), spec.bias),
            ("key_indices", "key_lists", self.key_indices.is_some(), spec.key_lists.is_some()),
        ] {
            ensure!(wanted || !given, "{input} is given, but the spec lacks Spec::with_{feature}");
            ensure!(given || !wanted, "the spec has {feature}, but Inputs::{input} is not given");
        }
        if let Some(given) = self.index_block {
            let wanted = spec.key_lists.map(|lists| lists.index_block);
            ensure!(wanted.is_some(), "index_block is given, but key_indices is not");
            let wanted = wanted.unwrap_or(given);
            ensure!(given == wanted, "index_block is {given}, but the spec's is {wanted}");
        }
        Ok(())
    }
}

impl<'a, M: Memory + ?Sized> StoredInput<Tensor<'a, M>> {
    /// The tensor and its scales. `names` are those of their first two axes.
    fn check(
        &self,
        stored: Stored,
        is_cache: bool,
        axes: [Axis; 3],
        names: [&'static str; 2],
    ) -> Result<(Input<'a, M>, Option<Input<'a, M>>)> {
        let (given, wanted) = (self.format.unwrap_or(stored.format), stored.format);
        ensure!(given == wanted, "{} is {given}, but the spec's is {wanted}", stored.names.format);
        let name = if is_cache { stored.names.cache } else { stored.names.tensor };
        let tensor = self.tensor.operand(stored.form(name, axes))?;
        stored.check_alignment(name, tensor)?;
        let form = stored.scales_form(self.scales.is_some(), names, tensor.shape)?;
        let scales = self.scales.zip(form).map(|(scales, form)| scales.operand(form));
        let scales = scales.transpose()?;
        scales.map_or(Ok(()), |scales| stored.check_shared_scales(scales, tensor.shape))?;
        Ok((tensor, scales))
    }

    fn scale(&self, stored: Stored) -> Result<f32> {
        let (name, scale) = (stored.names.scale, stored.scale(self.scale)?);
        ensure!(
            scale.is_finite() && scale != 0.0,
            "{name} is {scale}, but must be finite and not 0"
        );
        Ok(scale)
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
