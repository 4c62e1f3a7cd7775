//! What a device gave for a case.

use crate::{Case, Comparison, HostTensor, compare_lse, compare_out};

/// What a device gave for a case.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Results {
    /// `[tokens, q_heads, v_head_dim]` in Q's type.
    pub out: HostTensor,
    /// `[tokens, q_heads]` in f32.
    pub lse: HostTensor,
}

impl Results {
    pub(crate) fn named(&self) -> [(&'static str, &HostTensor); 2] {
        [("out", &self.out), ("lse", &self.lse)]
    }

    /// Compares `out`, then `lse`, with the case's expected values, where it has them.
    pub fn compare(&self, case: &Case) -> [Option<Comparison>; 2] {
        let (dtype, lse) = (self.out.dtype(), case.judged_lse());
        [
            case.expected_out.as_ref().map(|out| compare_out(dtype, &self.out.to_f32(), out)),
            lse.map(|lse| compare_lse(dtype, &self.lse.to_f32(), lse)),
        ]
    }
}
