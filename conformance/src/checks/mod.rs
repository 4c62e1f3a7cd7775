//! Judges a device on one case.

mod append;
mod cuts;
mod layers;
mod merge;
mod same_bits;

use heedful::{Backend, DType, Error, Result, Runtime, Spec};

use crate::{Case, Comparison, Results, ensure, named_enum::named_enum, tolerance::compare};

named_enum! {
    /// Something that a case requires of a device besides its expected values.
    pub enum Check as "check" {
        /// The results are as exact as their types allow. This is for probes in which every score
        /// is 0, so that `out` is a mean and `lse` is the log of a count.
        Exact = "exact",
        /// Each sequence has the same bits alone, and with the batch reversed.
        BatchMates = "batch-mates",
        /// The bits are the same with the pages in another order and in the other layout.
        PageOrder = "page-order",
        /// The bits are the same in the smallest bucket that fits.
        Bucket = "bucket",
        /// The bits are the same with every tensor packed and contiguous.
        Layout = "layout",
        /// The bits are the same from a plan that has run other batches, and without `lse`.
        Refill = "refill",
        /// As many new tokens as the case has are appended to its cache correctly.
        Append = "append",
        /// Partial results of the case's shape are merged correctly.
        Merge = "merge",
        /// One plan of the case's shape is right for several layers, whose inputs all differ.
        Layers = "layers",
        /// With `invariant`, the bits are the same in pieces of any length, down to one token, and
        /// with old keys dropped.
        Cuts = "cuts",
    }
}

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
        let needs_pages = matches!(self, Self::Append | Self::PageOrder);
        ensure!(case.paged.is_some() || !needs_pages, "check is {self}, but k and v are not paged");
        ensure!(case.invariant || self != Self::Cuts, "check is cuts, but invariant is not set");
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
    ///
    /// A wrong result is an [`Error::SelfCheck`] that says what is wrong.
    pub fn verify<D: Backend>(&self, runtime: &Runtime<D>) -> Result<()> {
        self.judge(runtime, &self.run(runtime)?)
    }

    /// Like [`verify`](Self::verify), given the results of [`run`](Self::run).
    pub fn judge<D: Backend>(&self, runtime: &Runtime<D>, results: &Results) -> Result<()> {
        require(results, results.compare(self))?;
        let Some(check) = self.check else { return Ok(()) };
        let runtime = &runtime.with_self_check(false);
        let outcome = match check {
            Check::Exact => self.check_exact(results),
            Check::BatchMates => same_bits::whatever_the_batch_mates(self, runtime, results),
            Check::PageOrder => same_bits::whatever_the_page_order(self, runtime, results),
            Check::Bucket => same_bits::whatever_the_bucket(self, runtime, results),
            Check::Layout => same_bits::whatever_the_layout(self, runtime, results),
            Check::Refill => same_bits::whatever_the_plan_ran_before(self, runtime, results),
            Check::Append => append::check(self, runtime),
            Check::Merge => merge::check(self, runtime),
            Check::Layers => layers::check(self, runtime),
            Check::Cuts => cuts::check(self, runtime, results),
        };
        outcome.map_err(|error| match error {
            Error::SelfCheck(why) => Error::SelfCheck(format!("the {check} check fails: {why}")),
            other => other,
        })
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
        require(results, [self.expected_out.as_ref().map(out), self.judged_lse().map(lse)])
    }
}

/// Turns a failed comparison of `out` or `lse` into an error that names the element.
fn require(results: &Results, comparisons: [Option<Comparison>; 2]) -> Result<()> {
    let tensors = [("out", &results.out), ("lse", &results.lse)];
    for ((name, tensor), comparison) in tensors.into_iter().zip(comparisons) {
        if let Some(worst) = comparison.filter(|comparison| !comparison.passed()) {
            let (at, expected) = (unflatten(worst.index, tensor.shape()), worst.expected);
            let message = format!("{name}{at:?} is {:?}, but should be {expected:?}", worst.actual);
            return Err(Error::SelfCheck(message));
        }
    }
    Ok(())
}

fn unflatten(mut flat: usize, shape: &[usize]) -> Vec<usize> {
    let mut index = vec![0; shape.len()];
    for (i, &size) in index.iter_mut().zip(shape).rev() {
        (*i, flat) = (flat % size.max(1), flat / size.max(1));
    }
    index
}
