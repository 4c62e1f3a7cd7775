//! The emulator is only worth having if it notices what would go wrong on a GPU.

use heedful::{DType, Mask, Runtime, Spec};
use heedful_conformance::Case;

use crate::{Outcome, edited::Edited, runtime};

pub fn a_kernel_without_a_barrier_or_a_wait_fails() -> Outcome {
    let in_both = ["__syncthreads();", "wait_for_copies();"];
    let in_general = [in_both[0], in_both[1], "__syncwarp();"];
    for (dtype, statements) in [(DType::F16, &in_both[..]), (DType::F32, &in_general[..])] {
        let spec = Spec::new(2, 1, 32, dtype);
        let case = Case::random(spec, Mask::causal(), &[(70, 200)], 1)?.with_reference()?;
        case.verify(&runtime()?)?;
        for statement in statements {
            let verdict = case.verify(&Runtime::new(Edited::replacing(statement, "")?));
            let error = verdict.err().ok_or(format!("{dtype} passes without {statement}"))?;
            assert!(!error.to_string().contains("compile"), "{error}");
        }
    }
    Ok(())
}
