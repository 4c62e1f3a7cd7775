//! A case of any operator, as a file or the suite gives it.

use heedful::{Backend, Result, Runtime};

use crate::{Case, Comparison, HostTensor, Results, linear::LinearCase};

/// A case of any operator.
#[derive(Debug, Clone)]
#[expect(clippy::large_enum_variant, reason = "cases are few, and their tensors far larger")]
pub enum AnyCase {
    /// Softmax attention.
    Attention(Case),
    /// The delta rule or its convolution.
    Linear(LinearCase),
}

/// What a device gave for a case of any operator, and the verdict on it.
#[derive(Debug, Clone)]
pub struct Judged {
    /// `out` and then `lse` or `state`, each with its name.
    pub results: [(&'static str, HostTensor); 2],
    /// For each of them, where the case has expected values.
    pub comparisons: [Option<Comparison>; 2],
    /// An [`Error::SelfCheck`](heedful::Error::SelfCheck) if a result is wrong, or the case's check fails.
    pub verdict: Result<()>,
}

impl AnyCase {
    /// Runs the case and judges its results. Fails only if the device gives none.
    pub fn run<D: Backend>(&self, runtime: &Runtime<D>) -> Result<Judged> {
        Ok(match self {
            Self::Attention(case) => {
                let results = case.run(runtime)?;
                let (comparisons, verdict) = (results.compare(case), case.judge(runtime, &results));
                let Results { out, lse } = results;
                Judged { results: [("out", out), ("lse", lse)], comparisons, verdict }
            }
            Self::Linear(case) => {
                let results = case.run(runtime)?;
                let (comparisons, verdict) =
                    (case.compare(&results), case.judge(runtime, &results));
                let [out, state] = results;
                Judged { results: [("out", out), ("state", state)], comparisons, verdict }
            }
        })
    }

    /// Runs the case, and gives just the verdict.
    pub fn verify<D: Backend>(&self, runtime: &Runtime<D>) -> Result<()> {
        match self {
            Self::Attention(case) => case.verify(runtime),
            Self::Linear(case) => case.verify(runtime),
        }
    }
}
