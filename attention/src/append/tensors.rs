//! The tensors of one append, and their checks against the spec.

use heedful_hal::{Memory, View};
use heedful_kernels::{AppendArgs, AppendScales, Operand};

use crate::{
    Result, Spec, Tensor, TensorMut,
    error::ensure,
    inputs::{cache_axes, check_divisor},
    stored::Stored,
    tensor::{
        Axis::{Any, Exactly},
        Form,
    },
};

/// New keys, or new values, and the cache that [`AppendPlan::write`](crate::AppendPlan::write)
/// stores them in.
#[derive(Debug)]
#[must_use]
pub struct AppendTensors<'a, M: Memory + ?Sized = [u8]> {
    new: Tensor<'a, M>,
    cache: TensorMut<'a, M>,
    scale: Option<f32>,
    scales: Option<Scales<'a, M>>,
}

#[derive(Debug)]
enum Scales<'a, M: Memory + ?Sized> {
    ReadOnly(Tensor<'a, M>),
    Writable(TensorMut<'a, M>),
}

impl<'a, M: Memory + ?Sized> AppendTensors<'a, M> {
    /// `new` is `[tokens, kv_heads, dim]` in the spec's `dtype`, or padded rows of that, with one
    /// slot for each token. `cache` is `[pages, page_size, kv_heads, dim]`; in a block format its
    /// last axis holds a head's bytes.
    pub fn new(new: Tensor<'a, M>, cache: TensorMut<'a, M>) -> Self {
        Self { new, cache, scale: None, scales: None }
    }

    /// Divides everything by `scale` first. Attend with the same number in
    /// [`Inputs::kv_scales`](crate::Inputs::kv_scales). The default is 1, but i8 with no tensor of
    /// scales has no default.
    pub fn scale(self, scale: f32) -> Self {
        Self { scale: Some(scale), ..self }
    }

    /// The cache's scales, for [`KvFormat::Scaled`](crate::KvFormat::Scaled):
    /// `[pages, page_size, kv_heads, groups]` in f32, where any axis but the last may have size 1.
    ///
    /// If there is a scale for each token, it is computed and written: its group's largest
    /// magnitude, over the type's largest value. Where the heads' axis has size 1, a group spans
    /// all heads. Scales of any other shape are only read, as by
    /// [`given_scales`](Self::given_scales).
    pub fn scales(self, scales: TensorMut<'a, M>) -> Self {
        Self { scales: Some(Scales::Writable(scales)), ..self }
    }

    /// Scales that tokens share, such as a checkpoint's `[1, 1, kv_heads, 1]`. Each new element is
    /// divided by its scale.
    pub fn given_scales(self, scales: Tensor<'a, M>) -> Self {
        Self { scales: Some(Scales::ReadOnly(scales)), ..self }
    }

    pub(super) fn check(
        self,
        (spec, page_size): (&Spec, usize),
        stored: Stored,
        slots: View<'a, M>,
    ) -> Result<AppendArgs<'a, M>> {
        let (names, scale) = (stored.names, stored.scale(self.scale)?);
        check_divisor(names.scale, scale)?;
        let axes = [Any("rows"), Any("tokens"), Exactly("kv_heads", spec.kv_heads)];
        let dim = Exactly(names.head_dim, stored.head_dim);
        let new = self.new.operand(Form::rows(names.tensor, spec.dtype, axes, dim))?;
        let cache = self.cache.operand(stored.form(names.cache, cache_axes(spec, page_size)))?;
        let Operand { shape, strides, .. } = cache;
        stored
            .check_alignment(names.cache, Operand { view: cache.view.as_view(), shape, strides })?;

        let form = stored.scales_form(self.scales.is_some(), ["pages", "page_size"], shape)?;
        let scales = self.scales.zip(form);
        let scales = scales.map(|(all, form)| all.check(names.scales, form, [shape[0], shape[1]]));
        let scales = scales.transpose()?;
        if let Some(AppendScales::Given(scales)) = scales {
            stored.check_shared_scales(scales, shape)?;
        }
        Ok(AppendArgs { new, cache, slots, scale, scales })
    }
}

impl<'a, M: Memory + ?Sized> Scales<'a, M> {
    fn check(self, name: &str, form: Form, slots: [usize; 2]) -> Result<AppendScales<'a, M>> {
        match self {
            Self::Writable(scales) if scales.as_tensor().operand(form)?.shape[..2] == slots => {
                Ok(AppendScales::Computed(scales.operand(form)?))
            }
            Self::Writable(scales) => Ok(AppendScales::Given(scales.into_tensor()?.operand(form)?)),
            Self::ReadOnly(scales) => {
                let scales = scales.operand(form)?;
                ensure!(
                    scales.shape[..2] != slots || slots == [1, 1],
                    "{name} has a scale for each token, which an append computes, but is \
                     read-only: give it to AppendTensors::scales"
                );
                Ok(AppendScales::Given(scales))
            }
        }
    }
}
