//! Finds K's and V's formats. That they go with their types and heads is the spec's own check.

use heedful::{DType, KvFormat, Result};

use super::Side;
use crate::ensure;

impl Side<'_> {
    /// The format and the head size. `name` is the tensor's in a file, and it has at least one axis.
    pub(super) fn check(&self, name: &str) -> Result<(KvFormat, usize)> {
        let Self { name: side, elements, format, .. } = *self;
        let (dtype, shape, len) = (elements.dtype(), elements.shape(), elements.row_len());
        if let Some(bytes) = format.block_bytes() {
            ensure!(dtype == DType::U8, "{name} is {dtype}, but {side}_format {format} needs u8");
            ensure!(
                self.scales.is_none(),
                "{side}_scales is given, but {side}_format is {format}, whose blocks hold their own"
            );
            ensure!(
                len.is_multiple_of(bytes),
                "{name} has shape {shape:?}, but its last axis must hold whole {format} blocks of \
                 {bytes} bytes, each for 32 values of a head"
            );
            return Ok((format, len / bytes * KvFormat::BLOCK_LEN));
        }
        let found = self.check_scales(name)?;
        ensure!(
            [KvFormat::Elements, found].contains(&format),
            "{side}_format is {format}, but {side}_scales makes it {found}"
        );
        Ok((found, len))
    }

    fn check_scales(&self, name: &str) -> Result<KvFormat> {
        let Self { name: side, elements, scales: Some(scales), .. } = *self else {
            return Ok(KvFormat::Elements);
        };
        let (shape, given) = (elements.shape(), scales.shape());
        scales.check_dtype(&format!("{side}_scales"), DType::F32)?;
        let mut outer = shape.iter().zip(given).take(shape.len() - 1);
        ensure!(
            given.len() == shape.len() && outer.all(|(&size, &given)| given == size || given == 1),
            "{side}_scales has shape {given:?}, but each axis but the last must be 1 or as in \
             {name}'s {shape:?}"
        );
        Ok(KvFormat::Scaled { groups: scales.row_len() })
    }
}
