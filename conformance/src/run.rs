//! Runs a case on a device, with guards around its outputs.

use heedful::{Attention, Backend, Batch, Bucket, Plan, Result, Runtime, Spec};

use crate::{
    Case, Results, Staging,
    staging::{StagedInputs, StagedOutputs, far_pages, roomy_bucket},
};

impl Case {
    /// Uploads the case, runs it in a bucket that fits it, and downloads the results.
    ///
    /// A write outside the outputs' rows is an [`Error::SelfCheck`](heedful::Error::SelfCheck).
    pub fn run<D: Backend>(&self, runtime: &Runtime<D>) -> Result<Results> {
        // Expected values are a better judge than the self-check, and say where a fault lies.
        let trusting = self.expected_out.as_ref().map(|_| runtime.with_self_check(false));
        let staged = StagedCase::new(trusting.as_ref().unwrap_or(runtime), self)?;
        let all = staged.all();
        staged.run(&mut staged.plan(&all, staged.bucket()?)?, &all, true)
    }

    pub(crate) fn asks_for_lse(&self) -> bool {
        !self.staging.contains(&Staging::NoLse)
    }

    pub(crate) fn judged_lse(&self) -> Option<&Vec<f64>> {
        self.expected_lse.as_ref().filter(|_| self.asks_for_lse())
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
        let (spec, roomy) = (case.spec()?, case.staging.contains(&Staging::RoomyBucket));
        let attention = Attention::new(runtime, if roomy { with_room(spec) } else { spec })?;
        Ok(Self { case, attention, inputs: StagedInputs::new(runtime.device(), case)? })
    }

    /// The index of every sequence.
    pub fn all(&self) -> Vec<usize> {
        (0..self.case.sequences.len()).collect()
    }

    pub fn bucket(&self) -> Result<Bucket> {
        let shape = self.case.shape();
        if self.case.staging.contains(&Staging::RoomyBucket) {
            return Ok(roomy_bucket(&shape));
        }
        self.attention.bucket_for(&shape)
    }

    pub fn batch(&self, seqs: &[usize]) -> Result<Batch> {
        let (mut batch, first_page) = (Batch::new(), far_pages(self.case) as i64);
        for &seq in seqs {
            let (sequence, queries) = (&self.case.sequences[seq], self.inputs.queries.spans[seq]);
            let mut placed = sequence.to_sequence().queries_at(queries.row, queries.start);
            if let Some(keys) = &self.inputs.keys {
                placed = placed.keys_at(keys.spans[seq].row, keys.spans[seq].start);
            }
            batch.push_paged(placed, sequence.pages.iter().map(|p| p.saturating_add(first_page)));
        }
        let placed: Vec<_> = self.case.placed().collect();
        if let Some(ranges) = self.case.ranges_of(seqs.iter().map(|&seq| placed[seq]))? {
            batch.set_key_ranges(ranges);
        }
        Ok(batch)
    }

    pub fn plan(&self, seqs: &[usize], bucket: Bucket) -> Result<Plan<D>> {
        self.attention.plan_in(bucket, &self.batch(seqs)?, self.case.mask)
    }

    /// Runs a plan of `seqs`, and packs their results in that order.
    ///
    /// Without `with_lse`, the results' `lse` is what its memory held before.
    pub fn run(&self, plan: &mut Plan<D>, seqs: &[usize], with_lse: bool) -> Result<Results> {
        let mut outputs = self.outputs()?;
        self.launch(plan, seqs, &mut outputs, with_lse)?;
        self.download(&outputs, seqs)
    }

    pub fn outputs(&self) -> Result<StagedOutputs<D>> {
        let (device, spec) = (self.attention.runtime().device(), self.attention.spec());
        let shape = self.inputs.queries.shape(spec.q_heads, spec.v_head_dim);
        StagedOutputs::new(device, spec.dtype, shape, &self.case.staging)
    }

    pub fn launch(
        &self,
        plan: &mut Plan<D>,
        seqs: &[usize],
        outputs: &mut StagedOutputs<D>,
        with_lse: bool,
    ) -> Result<()> {
        plan.run(self.inputs.inputs(seqs)?, outputs.outputs(with_lse && self.case.asks_for_lse())?)
    }

    pub fn download(&self, outputs: &StagedOutputs<D>, seqs: &[usize]) -> Result<Results> {
        let (map, heads) = (&self.inputs.queries, self.attention.spec().q_heads);
        let rows = || seqs.iter().flat_map(|&seq| map.indices(seq, heads));
        outputs.download(self.attention.runtime().device(), rows)
    }
}

/// A spec's counts of ranges and of entries are upper bounds, as a bucket's sizes are.
fn with_room(spec: Spec) -> Spec {
    let mut roomy = spec;
    roomy.key_ranges = spec.key_ranges.map(usize::next_power_of_two);
    if let Some(lists) = &mut roomy.key_lists {
        lists.entries = lists.entries.next_power_of_two();
    }
    if heedful::limits::check_spec(&roomy).is_ok() { roomy } else { spec }
}
