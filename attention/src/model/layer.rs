//! One layer's attention, and the part of it that a plan depends on.

use crate::{Mask, Result, Spec, bf16, error::ensure, inputs::check_divisor};

/// What layers must have in common to share a [`Plan`](crate::Plan).
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Kind {
    /// The heads, types and features.
    pub spec: Spec,
    /// The keys that a query sees.
    pub mask: Mask,
}

/// One layer's attention, apart from its weights.
#[derive(Debug, Clone, Copy, PartialEq)]
#[non_exhaustive]
#[must_use]
pub struct Layer {
    /// The heads, types and features.
    pub spec: Spec,
    /// The keys that a query sees.
    pub mask: Mask,
    /// The value for [`Inputs::scale`](crate::Inputs::scale).
    pub scale: f32,
    /// The value for [`Inputs::softcap`](crate::Inputs::softcap), if the spec turns it on.
    pub softcap: Option<f32>,
    /// Falcon rounds its slopes to bf16, and adds them to the scores before it scales those.
    pub(super) falcon_alibi: bool,
}

impl Layer {
    /// A layer whose scale is `1 / sqrt(head_dim)`.
    pub fn new(spec: Spec, mask: Mask) -> Self {
        let scale = (spec.head_dim as f64).sqrt().recip() as f32;
        Self { spec, mask, scale, softcap: None, falcon_alibi: false }
    }

    /// Sets the factor on `q . k`.
    pub fn with_scale(self, scale: f32) -> Self {
        Self { scale, ..self }
    }

    /// Sets the softcap, and turns it on in the spec.
    pub fn with_softcap(self, softcap: f32) -> Self {
        Self { spec: self.spec.with_softcap(), softcap: Some(softcap), ..self }
    }

    pub(super) fn with_spec(self, spec: Spec) -> Self {
        Self { spec, ..self }
    }

    pub(super) fn with_mask(self, mask: Mask) -> Self {
        Self { mask, ..self }
    }

    /// What decides this layer's plan.
    pub fn kind(&self) -> Kind {
        Kind { spec: self.spec, mask: self.mask }
    }

    /// The values for [`Inputs::alibi_slopes`](crate::Inputs::alibi_slopes), if the spec has ALiBi.
    pub fn alibi_slopes(&self) -> Option<Vec<f32>> {
        // The largest power of two of the heads get a geometric series down to 2⁻⁸. The rest take
        // the values halfway between, from the top.
        let series = 1usize << self.spec.q_heads.checked_ilog2()?;
        let slope = |head: usize| {
            let step = if head < series { head as f64 + 1.0 } else { (head - series) as f64 + 0.5 };
            let slope = (-8.0 * step / series as f64).exp2() as f32;
            if self.falcon_alibi { bf16::from_f32(slope).to_f32() * self.scale } else { slope }
        };
        self.spec.alibi.then(|| (0..self.spec.q_heads).map(slope).collect())
    }

    pub(super) fn check(&self) -> Result<()> {
        self.mask.check()?;
        ensure!(self.scale.is_finite(), "scale is {}, but must be finite", self.scale);
        ensure!(
            self.spec.softcap == self.softcap.is_some(),
            "a layer and its spec disagree about the softcap: set it with Layer::with_softcap"
        );
        self.softcap.map_or(Ok(()), |softcap| check_divisor("softcap", softcap))
    }
}
