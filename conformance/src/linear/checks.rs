//! Judges a device on one case.

use heedful::{
    Backend, Result, Runtime,
    linear::{StateBatch, StateSequence},
};

use super::{DeltaTensors, LinearCase, LinearCheck, LinearStaging, LinearTensors, staged::Staged};
use crate::{
    Comparison, HostTensor,
    checks::{found, require, require_bits},
    compare_out, ensure,
};

/// Where sequences are cut, if they are longer: a decode, and parts within and over usual tiles.
const CUTS: [usize; 5] = [1, 3, 4, 41, 128];

/// Checks run a case many times over, so they are for cases of a test's size.
const MAX_CHECKED_SEQS: usize = 1 << 10;

impl LinearCase {
    /// Uploads the case, runs it, and downloads the output and the final states.
    ///
    /// A write to anything else is an [`Error::SelfCheck`](heedful::Error::SelfCheck).
    pub fn run<D: Backend>(&self, runtime: &Runtime<D>) -> Result<[HostTensor; 2]> {
        // Expected values are a better judge than the self-check, and say where a fault lies.
        let trusting = self.expected_out.as_ref().map(|_| runtime.with_self_check(false));
        let mut staged = Staged::new(trusting.as_ref().unwrap_or(runtime), self, 0)?;
        staged.step(&staged.sequences().collect())?;
        staged.results()
    }

    /// Runs the case, compares with its expected values, and makes its [`check`](Self::check).
    /// A case that has none is compared with the [reference](Self::reference).
    ///
    /// A wrong result is an [`Error::SelfCheck`](heedful::Error::SelfCheck) that says what is wrong.
    pub fn verify<D: Backend>(&self, runtime: &Runtime<D>) -> Result<()> {
        if self.expected_out.is_none() && self.expected_state.is_none() {
            return self.clone().with_expected()?.verify(runtime);
        }
        self.judge(runtime, &self.run(runtime)?)
    }

    /// Compares the results of [`run`](Self::run) with the expected values, where there are any.
    pub fn compare(&self, results: &[HostTensor; 2]) -> [Option<Comparison>; 2] {
        let expected = [&self.expected_out, &self.expected_state];
        [0, 1].map(|i| Some(compare_out(self.dtype(), &results[i].to_f32(), expected[i].as_ref()?)))
    }

    /// Compares the results of [`run`](Self::run) with any expected values, and makes the check.
    pub fn judge<D: Backend>(&self, runtime: &Runtime<D>, results: &[HostTensor; 2]) -> Result<()> {
        require(named(results), self.compare(results))?;
        let Some(check) = self.check else { return Ok(()) };
        let (runtime, seqs) = (&runtime.with_self_check(false), self.lengths.len());
        ensure!(
            seqs <= MAX_CHECKED_SEQS,
            "check is {check} on {seqs} sequences, but the limit is {MAX_CHECKED_SEQS}"
        );
        let same = |again: Result<_>| same_results(&again?, results);
        let outcome = match check {
            LinearCheck::BatchMates => same(self.one_by_one(runtime)),
            LinearCheck::Cuts => same(self.in_steps(runtime, |_, _| Ok(()))),
            LinearCheck::Saves => same(self.with_saves(runtime)),
            LinearCheck::Forks => self.check_forks(runtime),
            LinearCheck::Layers => same(self.after_another_layer(runtime)),
        };
        outcome.map_err(|error| found(format_args!("the {check} check fails:"), error))
    }

    fn one_by_one<D: Backend>(&self, runtime: &Runtime<D>) -> Result<[HostTensor; 2]> {
        let mut staged = Staged::new(runtime, self, 0)?;
        for sequence in Vec::from_iter(staged.sequences()) {
            staged.step(&StateBatch::from_iter([sequence]))?;
        }
        staged.results()
    }

    /// The sequences that go on past a cut.
    fn longer_than(&self, cut: usize) -> impl Iterator<Item = usize> {
        (0..self.lengths.len()).filter(move |&seq| self.lengths[seq] > cut)
    }

    /// Runs up to each cut in turn, and there gives `at_cut` the cut's index.
    fn in_steps<D: Backend>(
        &self,
        runtime: &Runtime<D>,
        mut at_cut: impl FnMut(usize, &Staged<'_, D>) -> Result<()>,
    ) -> Result<[HostTensor; 2]> {
        let mut staged = Staged::new(runtime, self, 0)?;
        let (mut plan, mut first) = (staged.plan(&staged.sequences().collect())?, 0);
        for (index, cut) in CUTS.into_iter().chain([usize::MAX]).enumerate() {
            let due = self.lengths.iter().zip(0..).filter(|&(&len, _)| first == 0 || len > first);
            let part = |(&len, seq): (&usize, _)| staged.part(seq, first, len.min(cut) - first);
            let batch = due.map(part).collect();
            plan.refill(&batch)?;
            staged.run(&mut plan, &batch)?;
            staged.drop_second_pool();
            if self.longer_than(cut).next().is_none() {
                break;
            }
            at_cut(index, &staged)?;
            first = cut;
        }
        staged.results()
    }

    fn with_saves<D: Backend>(&self, runtime: &Runtime<D>) -> Result<[HostTensor; 2]> {
        let (mut saving, mut batch) = (Staged::new(runtime, self, CUTS.len())?, StateBatch::new());
        let slots = saving.slots();
        for (seq, sequence) in saving.sequences().enumerate() {
            let saves = CUTS.into_iter().enumerate().filter(|&(_, cut)| cut < sequence.tokens);
            batch.push_saving(sequence, saves.map(|(index, cut)| (cut, slots.save(seq, index))));
        }
        saving.step(&batch)?;
        self.in_steps(runtime, |index, cut| {
            let seqs = || self.longer_than(CUTS[index]);
            let saved = saving.states(seqs().map(|seq| slots.save(seq, index)))?;
            let left = cut.states(seqs().map(|seq| cut.slots().end(seq)))?;
            require_bits(
                ("state", &left),
                0..,
                &saved,
                &format!("when saved after {} tokens", CUTS[index]),
            )
        })?;
        saving.results()
    }

    fn check_forks<D: Backend>(&self, runtime: &Runtime<D>) -> Result<()> {
        let mut copies = self.clone();
        let firsts = vec![0; self.lengths.len()];
        copies.state = self.state.as_ref().map(|state| state.gather(&firsts)).transpose()?;
        copies.staging.insert(LinearStaging::Moved);
        let mut staged = Staged::new(runtime, &copies, 0)?;
        let from = staged.sequences().next().and_then(|first| first.from);
        staged.step(
            &staged.sequences().map(|sequence| StateSequence { from, ..sequence }).collect(),
        )?;
        same_results(&staged.results()?, &copies.run(runtime)?)
    }

    fn after_another_layer<D: Backend>(&self, runtime: &Runtime<D>) -> Result<[HostTensor; 2]> {
        let mut other = self.clone();
        let tensors = match &mut other.layer {
            LinearTensors::Delta(DeltaTensors { q, k, v, g, beta, scale, .. }) => {
                *scale = Some(0.37);
                vec![Some(q), Some(k), Some(v), g.as_mut(), beta.as_mut()]
            }
            LinearTensors::Conv(it) => {
                vec![Some(&mut it.x), Some(&mut it.weight), it.bias.as_mut()]
            }
        };
        for tensor in tensors.into_iter().flatten() {
            *tensor = tensor.gather(&Vec::from_iter((0..tensor.shape()[0]).rev()))?;
        }
        let (mut before, mut staged) =
            (Staged::new(runtime, &other, 0)?, Staged::new(runtime, self, 0)?);
        let batch = staged.sequences().collect();
        let mut plan = staged.plan(&batch)?;
        before.run(&mut plan, &batch)?;
        staged.run(&mut plan, &batch)?;
        staged.results()
    }
}

fn named([out, state]: &[HostTensor; 2]) -> [(&str, &HostTensor); 2] {
    [("out", out), ("state", state)]
}

fn same_results(again: &[HostTensor; 2], first: &[HostTensor; 2]) -> Result<()> {
    let same = |(first, again)| require_bits(first, 0.., again, "when run the other way");
    named(first).into_iter().zip(again).try_for_each(same)
}
