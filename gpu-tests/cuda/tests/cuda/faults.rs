//! The emulator is only worth having if it notices what would go wrong on a GPU.

use heedful::{DType, Mask, Runtime, Spec};
use heedful_conformance::Case;

use crate::{Outcome, edited::Edited, runtime};

pub fn a_kernel_without_a_barrier_or_a_wait_fails() -> Outcome {
    let barrier = ("wait_for_copies();\n  __syncthreads();", "wait_for_copies();");
    let (wait, after_widening) =
        (("wait_for_copies();", ""), ("(exponent);\n      __syncthreads();", "(exponent);"));
    let half = Spec::new(2, 1, 32, DType::F16).with_kv_dtype(DType::F8E4M3);
    let single = Spec::new(2, 1, 32, DType::F32);
    for (spec, edits) in
        [(half, &[barrier, wait, after_widening][..]), (single, &[("__syncwarp();", "")])]
    {
        let case = Case::random(spec, Mask::causal(), &[(70, 200)], 1)?.with_reference()?;
        case.verify(&runtime()?)?;
        for (from, to) in edits {
            let verdict =
                case.verify(&Runtime::new(Edited::replacing(from, to)?).with_self_check(false));
            let error = verdict.err().ok_or(format!("it passes without {from}"))?;
            assert!(!error.to_string().contains("compile"), "{error}");
        }
    }
    Ok(())
}
