//! Device memory for `out` and `lse` that shows which bytes were written.

use std::collections::BTreeSet;

use heedful::{DType, Device, Outputs, Result};

use super::{Image, Place, Staging};
use crate::{HostTensor, Results};

/// What outputs hold before a run: huge or NaN in every type, and unlike the inputs' poison.
const UNWRITTEN: u8 = 0x7F;

pub(crate) struct StagedOutputs<D: Device> {
    dtype: DType,
    out: Guarded<D>,
    lse: Guarded<D>,
}

struct Guarded<D: Device> {
    place: Place,
    before: Image,
    buffer: D::Buffer,
}

impl<D: Device> StagedOutputs<D> {
    /// `shape` is `[rows, tokens, q_heads, v_head_dim]`.
    pub fn new(
        device: &D,
        dtype: DType,
        shape: [usize; 4],
        staging: &BTreeSet<Staging>,
    ) -> Result<Self> {
        let guarded = |dtype, dim| -> Result<_> {
            let place = Place::of_tokens(dtype, [shape[0], shape[1], shape[2], dim], staging);
            let before = Image::new([&place], UNWRITTEN, staging)?;
            Ok(Guarded { buffer: before.upload(device)?, place, before })
        };
        Ok(Self { dtype, out: guarded(dtype, shape[3])?, lse: guarded(DType::F32, 1)? })
    }

    pub fn outputs(&mut self, with_lse: bool) -> Result<Outputs<'_, D::Memory>> {
        let outputs = Outputs::new(self.out.place.tensor_mut(&mut *self.out.buffer)?);
        let lse = self.lse.place.tensor_mut(&mut *self.lse.buffer)?.select(3, 0)?;
        Ok(if with_lse { outputs.lse(lse) } else { outputs })
    }

    /// Packs the rows that were to be written, and fails if anything else was.
    pub fn download<I: Iterator<Item = [usize; 3]>>(
        &self,
        device: &D,
        rows: impl Fn() -> I,
    ) -> Result<Results> {
        let bytes = |name, Guarded { place, before, buffer }: &Guarded<D>| {
            before.written_rows(device, buffer, (name, place), rows())
        };
        let [_, _, heads, dim] = self.out.place.shape;
        let shape = [rows().count() / heads, heads, dim];
        Ok(Results {
            out: HostTensor::from_bytes(self.dtype, &shape, bytes("out", &self.out)?)?,
            lse: HostTensor::from_bytes(DType::F32, &shape[..2], bytes("lse", &self.lse)?)?,
        })
    }
}
