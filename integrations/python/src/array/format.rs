//! `k_format` and `v_format`: what an array of bytes holds.

use heedful::{DType, KvFormat};
use pyo3::exceptions::{PyTypeError, PyValueError};

use crate::error::Result;

const CHOICES: &str = "'q8_0', 'q4_0', 'fp8_e4m3' or 'fp8_e5m2'";

#[derive(Clone, Copy)]
pub enum Format {
    /// The array's own type says it all.
    Own,
    /// 8-bit floats, which NumPy has no type for and vLLM keeps as uint8.
    Float8(DType),
    Blocks(KvFormat),
}

impl Format {
    /// Takes vLLM's names for the 8-bit floats, and Heedful's own.
    pub fn parse(argument: &str, name: Option<&str>) -> Result<Self> {
        Ok(match name {
            None => Self::Own,
            Some("q8_0") => Self::Blocks(KvFormat::Q8_0),
            Some("q4_0") => Self::Blocks(KvFormat::Q4_0),
            Some("fp8" | "fp8_e4m3" | "f8e4m3" | "e4m3") => Self::Float8(DType::F8E4M3),
            Some("fp8_e5m2" | "f8e5m2" | "e5m2") => Self::Float8(DType::F8E5M2),
            Some(other) => {
                let message = format!("{argument} is '{other}', but must be {CHOICES}");
                return Err(PyValueError::new_err(message).into());
            }
        })
    }

    /// The type that kernels read, for the array `name` of K or V whose type is `own`.
    pub(super) fn dtype(self, name: &str, own: DType) -> Result<DType> {
        let side = &name[..1];
        let message = match self {
            Self::Own if own == DType::U8 => {
                format!("{name} is uint8, so {side}_format must say what it holds: {CHOICES}")
            }
            Self::Own | Self::Blocks(_) => return Ok(own),
            Self::Float8(dtype) if own == dtype || own == DType::U8 => return Ok(dtype),
            Self::Float8(dtype) => format!("{name} is {own}, but {side}_format is {dtype}"),
        };
        Err(PyTypeError::new_err(message).into())
    }

    pub fn blocks(self) -> Option<KvFormat> {
        if let Self::Blocks(format) = self { Some(format) } else { None }
    }
}
