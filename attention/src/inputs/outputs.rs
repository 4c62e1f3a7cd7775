//! Where one layer's results go.

use heedful_hal::{Memory, ViewMut};
use heedful_kernels::Operand;

use crate::{
    DType, Result, Spec, TensorMut,
    tensor::{Axis::Exactly, Form},
};

/// Where results go. A [`TensorMut`] converts to this when `lse` is not wanted.
///
/// ```
/// use heedful::{Outputs, TensorMut};
///
/// // Three tokens, with 8 heads of size 64.
/// let (mut out, mut lse) = ([0f32; 3 * 8 * 64], [0f32; 3 * 8]);
/// let outputs = Outputs::new(TensorMut::from_slice(&mut out, &[3, 8, 64])?)
///     .lse(TensorMut::from_slice(&mut lse, &[3, 8])?);
/// # Ok::<(), heedful::Error>(())
/// ```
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

    pub(crate) fn reborrow(&mut self) -> Outputs<'_, M> {
        Outputs { out: self.out.reborrow(), lse: self.lse.as_mut().map(TensorMut::reborrow) }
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
        let lse = self.lse.map(|lse| lse.operand(Form::numbers("lse", DType::F32, axes)));
        Ok((out, lse.transpose()?))
    }
}

impl<'a, M: Memory + ?Sized> From<TensorMut<'a, M>> for Outputs<'a, M> {
    fn from(out: TensorMut<'a, M>) -> Self {
        Self::new(out)
    }
}
