//! One attention call, whichever function it came through.

use candle_core::{D, DType, Layout, Result, Shape, Tensor, bail};
use heedful::{Backend, Batch, Inputs, Mask, PlanCache, Spec, TensorMut};

/// What all the flash calls may say about scores.
#[derive(Default)]
pub(crate) struct Scores {
    pub scale: f32,
    pub mask: Mask,
    pub softcap: Option<f32>,
    pub alibi_slopes: Option<Tensor>,
}

impl Scores {
    pub fn causal(scale: f32, causal: bool) -> Self {
        Self::windowed(scale, None, causal.then_some(0))
    }

    pub fn windowed(scale: f32, left: Option<usize>, right: Option<usize>) -> Self {
        let mask = match right {
            None => Mask::full(),
            Some(0) => Mask::causal(),
            Some(keys) => Mask::full().with_window_right(keys),
        };
        let mask = left.map_or(mask, |keys| mask.with_window_left(keys));
        Self { scale, mask, ..Self::default() }
    }

    pub fn alibi(self, slopes: Option<&Tensor>) -> Self {
        Self { alibi_slopes: slopes.cloned(), ..self }
    }

    /// In FlashAttention a cap of 0 is none.
    pub fn softcap(self, softcap: f32) -> Self {
        Self { softcap: (softcap != 0.0).then_some(softcap), ..self }
    }
}

pub(crate) struct Attend {
    pub batch: Batch,
    /// These two are as in [`Spec`].
    pub page_size: Option<usize>,
    pub key_ranges: Option<usize>,
    pub scores: Scores,
}

impl Attend {
    /// The caller has checked the tensors' ranks.
    pub fn apply(mut self, [q, k, v]: [&Tensor; 3]) -> Result<Tensor> {
        let slopes = self.scores.alibi_slopes.take();
        let as_f32 =
            |slopes: Tensor| slopes.to_dtype(DType::F32)?.contiguous()?.to_device(q.device());
        self.scores.alibi_slopes = slopes.map(as_f32).transpose()?;
        with_dense_heads(q)?.apply_op3(&with_dense_heads(k)?, &with_dense_heads(v)?, self)
    }

    pub fn run<'a, D: Backend>(
        &self,
        plans: &PlanCache<D>,
        [q, k, v]: [heedful::Tensor<'a, D::Memory>; 3],
        slopes: Option<heedful::Tensor<'a, D::Memory>>,
        out: TensorMut<'a, D::Memory>,
    ) -> heedful::Result<()> {
        let mut inputs = Inputs::new(q, k, v).scale(self.scores.scale);
        if let Some(softcap) = self.scores.softcap {
            inputs = inputs.softcap(softcap);
        }
        if let Some(slopes) = slopes {
            inputs = inputs.alibi_slopes(slopes);
        }
        let spec =
            Spec { page_size: self.page_size, key_ranges: self.key_ranges, ..inputs.spec()? };
        plans.plan(spec, self.scores.mask, &self.batch)?.run(inputs, out)
    }
}

/// Kernels take any strides but the last axis's, so only then is a tensor copied.
fn with_dense_heads(tensor: &Tensor) -> Result<Tensor> {
    if tensor.stride().last() == Some(&1) { Ok(tensor.clone()) } else { tensor.contiguous() }
}

pub(crate) fn out_shape(q: &Layout, v: &Layout) -> Result<Shape> {
    let outer = &q.dims()[..q.dims().len() - 1];
    Ok(Shape::from(outer).extend(&[v.dim(D::Minus1)?]))
}

pub(crate) fn check_rank(name: &str, tensor: &Tensor, axes: &[&str]) -> Result<()> {
    if tensor.rank() != axes.len() {
        bail!("{name} has shape {:?}, but must be [{}]", tensor.dims(), axes.join(", "));
    }
    Ok(())
}
