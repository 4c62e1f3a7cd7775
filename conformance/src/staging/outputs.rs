//! Device memory for `out` and `lse` that shows which bytes were written.

use std::collections::BTreeSet;

use heedful::{DType, Device, Outputs, Result};

use super::{Guarded, Image, Place, Staging};
use crate::Results;

/// What outputs hold before a run: huge or NaN in every type, and unlike the inputs' poison.
const UNWRITTEN: u8 = 0x7F;

pub(crate) struct StagedOutputs<D: Device> {
    out: Guarded<D>,
    lse: Guarded<D>,
}

impl<D: Device> StagedOutputs<D> {
    /// `shape` is `[rows, tokens, q_heads, v_head_dim]`.
    pub fn new(
        device: &D,
        dtype: DType,
        shape: [usize; 4],
        staging: &BTreeSet<Staging>,
    ) -> Result<Self> {
        let guarded = |dtype, dim| {
            let place = Place::of_tokens(dtype, [shape[0], shape[1], shape[2], dim], staging);
            Guarded::new(device, (place, Image::new([&place], UNWRITTEN, staging)?))
        };
        Ok(Self { out: guarded(dtype, shape[3])?, lse: guarded(DType::F32, 1)? })
    }

    pub fn outputs(&mut self, with_lse: bool) -> Result<Outputs<'_, D::Memory>> {
        let outputs = Outputs::new(self.out.view_mut()?);
        let lse = self.lse.view_mut()?.select(3, 0)?;
        Ok(if with_lse { outputs.lse(lse) } else { outputs })
    }

    /// Packs the rows that were to be written, and fails if anything else was.
    pub fn download<I: Iterator<Item = [usize; 3]>>(
        &self,
        device: &D,
        rows: impl Fn() -> I,
    ) -> Result<Results> {
        let [_, _, heads, dim] = self.out.place.shape;
        let shape = [rows().count() / heads, heads, dim];
        Ok(Results {
            out: self.out.download(device, "out", rows(), &shape)?,
            lse: self.lse.download(device, "lse", rows(), &shape[..2])?,
        })
    }
}
