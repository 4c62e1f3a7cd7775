//! Runs a case on a device, with guards around its outputs.

use heedful::{Attention, Backend, Batch, Bucket, Plan, Result, Runtime};

use crate::{
    Case, Comparison, HostTensor, Staging, compare_lse, compare_out,
    staging::{StagedInputs, StagedOutputs, roomy_bucket},
};

/// What a device gave for a case.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Results {
    /// `[tokens, q_heads, v_head_dim]` in Q's type.
    pub out: HostTensor,
    /// `[tokens, q_heads]` in f32.
    pub lse: HostTensor,
}

impl Results {
    /// Compares `out`, then `lse`, with the case's expected values, where it has them.
    pub fn compare(&self, case: &Case) -> [Option<Comparison>; 2] {
        let dtype = self.out.dtype();
        [
            case.expected_out.as_ref().map(|out| compare_out(dtype, &self.out.to_f32(), out)),
            case.expected_lse.as_ref().map(|lse| compare_lse(dtype, &self.lse.to_f32(), lse)),
        ]
    }
}

impl Case {
    /// Uploads the case, runs it in a bucket that fits it, and downloads the results.
    ///
    /// A write outside the outputs' rows is an [`Error::SelfCheck`](heedful::Error::SelfCheck).
    pub fn run<D: Backend>(&self, runtime: &Runtime<D>) -> Result<Results> {
        let staged = StagedCase::new(runtime, self)?;
        let all = staged.all();
        staged.run(&mut staged.plan(&all, staged.bucket()?)?, &all, true)
    }
}

/// A case on a device, any of whose sequences can be planned and run.
pub(crate) struct StagedCase<'a, D: Backend> {
    case: &'a Case,
    attention: Attention<D>,
    inputs: StagedInputs<'a, D>,
}

impl<'a, D: Backend> StagedCase<'a, D> {
    pub fn new(runtime: &Runtime<D>, case: &'a Case) -> Result<Self> {
        let spec = case.spec()?;
        let attention = Attention::new(runtime, spec)?;
        Ok(Self { case, attention, inputs: StagedInputs::new(runtime.device(), case, &spec)? })
    }

    /// The index of every sequence.
    pub fn all(&self) -> Vec<usize> {
        (0..self.case.sequences.len()).collect()
    }

    pub fn bucket(&self) -> Result<Bucket> {
        let shape = self.case.batch().shape();
        if self.case.staging.contains(&Staging::RoomyBucket) {
            return Ok(roomy_bucket(&shape));
        }
        self.attention.bucket_for(&shape)
    }

    pub fn batch(&self, seqs: &[usize]) -> Batch {
        let mut batch = Batch::new();
        for &seq in seqs {
            let (sequence, queries) = (&self.case.sequences[seq], self.inputs.queries.spans[seq]);
            let mut placed = sequence.to_sequence().queries_at(queries.row, queries.start);
            if let Some(keys) = &self.inputs.keys {
                placed = placed.keys_at(keys.spans[seq].row, keys.spans[seq].start);
            }
            batch.push_paged(placed, sequence.pages.iter().copied());
        }
        batch
    }

    pub fn plan(&self, seqs: &[usize], bucket: Bucket) -> Result<Plan<D>> {
        self.attention.plan_in(bucket, &self.batch(seqs), self.case.mask)
    }

    /// Runs a plan of `seqs`, and packs their results in that order.
    ///
    /// Without `with_lse`, the results' `lse` is what its memory held before.
    pub fn run(&self, plan: &mut Plan<D>, seqs: &[usize], with_lse: bool) -> Result<Results> {
        let (device, staging) = (self.attention.runtime().device(), &self.case.staging);
        let (spec, map) = (self.attention.spec(), &self.inputs.queries);
        let shape = map.shape(spec.q_heads, spec.v_head_dim);
        let mut outputs = StagedOutputs::new(device, spec.dtype, shape, staging)?;
        plan.run(self.inputs.inputs()?, outputs.outputs(with_lse)?)?;
        outputs.download(device, || seqs.iter().flat_map(|&seq| map.indices(seq, spec.q_heads)))
    }
}
