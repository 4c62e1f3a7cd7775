//! Judges a device on one case.

mod append;
mod cuts;
mod hidden_keys;
mod kinds;
mod layers;
mod merge;
mod require;
mod same_bits;

use heedful::{Backend, DType, Result, Runtime, Spec};
pub use kinds::Check;
pub(crate) use require::{found, require, require_bits};

use crate::{Case, Results, ensure, tolerance::compare};

const MAX_CHECKED_SEQS: usize = 1 << 10;
const MAX_CHECKED_ELEMENTS: usize = 1 << 27;

/// What f32 sums, one division and one logarithm may lose.
const EXACT_TOLERANCE: f64 = 1e-5;

impl Check {
    /// Those that compare the bits of two runs.
    pub(crate) const SAME_BITS: &[Self] =
        &[Self::BatchMates, Self::PageOrder, Self::Bucket, Self::Layout, Self::Refill, Self::Cuts];

    /// Checks copy and rearrange a case many times over, so they are for cases of a test's size.
    pub(crate) fn applies_to(self, case: &Case, spec: &Spec) -> Result<()> {
        if let Some(needed) = self.needs() {
            ensure!(self.suits(spec), "check is {self}, but the case is not {needed}");
        }
        let (seqs, keys) = (case.sequences.len(), case.shape().keys);
        let per_key = spec.kv_heads * (spec.head_dim + spec.v_head_dim);
        let elements = keys.max(spec.page_size.unwrap_or(0)).saturating_mul(per_key);
        ensure!(
            seqs <= MAX_CHECKED_SEQS && elements <= MAX_CHECKED_ELEMENTS,
            "check is {self} on {seqs} sequences with {elements} elements of K and V, but the \
             limits are {MAX_CHECKED_SEQS} and {MAX_CHECKED_ELEMENTS}"
        );
        Ok(())
    }
}

impl Case {
    /// Runs the case, compares with its expected values, and makes its [`check`](Self::check).
    /// A case that has none is compared with the [reference](Self::reference).
    ///
    /// A wrong result is an [`Error::SelfCheck`](heedful::Error::SelfCheck) that says what is wrong.
    pub fn verify<D: Backend>(&self, runtime: &Runtime<D>) -> Result<()> {
        if self.expected_out.is_none() && self.expected_lse.is_none() {
            return self.clone().with_reference()?.verify(runtime);
        }
        self.judge(runtime, &self.run(runtime)?)
    }

    /// Compares the results of [`run`](Self::run) with any expected values, and makes the check.
    pub fn judge<D: Backend>(&self, runtime: &Runtime<D>, results: &Results) -> Result<()> {
        require(results.named(), results.compare(self))?;
        let Some(check) = self.check else { return Ok(()) };
        let runtime = &runtime.with_self_check(false);
        let same_bits = same_bits::SameBits { case: self, runtime, results };
        let outcome = match check {
            Check::Exact => self.check_exact(results),
            Check::BatchMates => same_bits.whatever_the_batch_mates(),
            Check::PageOrder => same_bits.whatever_the_page_order(),
            Check::Bucket => same_bits.whatever_the_bucket(),
            Check::Layout => same_bits.whatever_the_layout(),
            Check::Refill => same_bits.whatever_the_plan_ran_before(),
            Check::Append => append::check(self, runtime),
            Check::Merge => merge::check(self, runtime),
            Check::Layers => layers::check(self, runtime),
            Check::HiddenKeys => hidden_keys::check(self, runtime, results),
            Check::Cuts => cuts::check(&same_bits),
        };
        outcome.map_err(|error| found(format_args!("the {check} check fails:"), error))
    }

    fn check_exact(&self, results: &Results) -> Result<()> {
        let last_place = match results.out.dtype() {
            DType::F16 => heedful::f16::EPSILON.to_f64(),
            DType::BF16 => heedful::bf16::EPSILON.to_f64(),
            _ => 0.0,
        };
        let (out, lse) = (results.out.to_f32(), results.lse.to_f32());
        let out = |expected: &Vec<f64>| compare(&out, expected, last_place + EXACT_TOLERANCE, 0.0);
        let lse = |expected: &Vec<f64>| compare(&lse, expected, EXACT_TOLERANCE, 1.0);
        require(results.named(), [self.expected_out.as_ref().map(out), self.judged_lse().map(lse)])
    }
}
