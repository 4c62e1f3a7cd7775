//! K or V as it is stored: the host's side of `shaders/cuda/formats.cuh`.

use crate::{DType, KvFormat, Spec};

#[derive(Debug, Clone, Copy)]
pub struct Stored {
    pub dtype: DType,
    format: KvFormat,
    pub dim: usize,
}

impl Stored {
    /// K and V.
    pub fn both(spec: &Spec) -> [Self; 2] {
        [
            Self { dtype: spec.k_dtype, format: spec.k_format, dim: spec.head_dim },
            Self { dtype: spec.v_dtype, format: spec.v_format, dim: spec.v_head_dim },
        ]
    }

    /// A spec that keeps only this tensor, as its K, for a kernel that sees no other.
    pub fn alone(self, heads: usize, given: DType) -> Spec {
        Spec::new(heads, heads, self.dim, given)
            .with_kv_dtype(self.dtype)
            .with_kv_format(self.format)
    }

    /// Whether it is widened to 16 bits before use.
    pub fn is_narrow(self) -> bool {
        self.dtype.size() == 1
    }

    /// The size of a head.
    pub fn bytes(self) -> usize {
        self.format.stored_len(self.dim) * self.dtype.size()
    }

    /// What every head's address must be a multiple of.
    pub fn alignment(self) -> usize {
        self.format.block_bytes().map_or(self.dtype.size(), |_| DType::F16.size())
    }

    /// The scales of a head.
    pub fn groups(self) -> usize {
        match self.format {
            KvFormat::Elements => 0,
            KvFormat::Scaled { groups } => groups,
            _ => self.dim / KvFormat::BLOCK_LEN,
        }
    }

    /// Its type in the kernels. One that they lack fails to compile.
    pub fn name(self) -> String {
        let Self { dtype, format, dim } = self;
        match format {
            KvFormat::Elements | KvFormat::Scaled { .. } => {
                format!("Elements<{}, {dim}, {}>", type_name(dtype), self.groups())
            }
            blocks => format!("Blocks<{blocks:?}, {dim}>"),
        }
    }
}

/// An element's type in the kernels. One that they lack fails to compile.
pub fn type_name(dtype: DType) -> String {
    dtype.name().to_uppercase()
}
