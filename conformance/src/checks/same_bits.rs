//! Reproducibility: what must not change a single bit of a sequence's results.

use heedful::{Backend, KvLayout, Result, Runtime};

use super::require_bits;
use crate::{Case, Results, Staging, case::Piece, run::StagedCase};

/// A case's first results, with which every other way of running it must agree.
pub(super) struct SameBits<'a, D: Backend> {
    pub case: &'a Case,
    pub runtime: &'a Runtime<D>,
    pub results: &'a Results,
}

impl<D: Backend> SameBits<'_, D> {
    pub fn whatever_the_batch_mates(&self) -> Result<()> {
        let mut all = self.whole();
        for (seq, alone) in all.chunks(1).enumerate() {
            self.in_pieces(alone, &format!("with sequence {seq} alone"))?;
        }
        all.reverse();
        self.in_pieces(&all, "with the batch reversed")
    }

    pub fn whatever_the_page_order(&self) -> Result<()> {
        let other = match self.case.paged {
            Some(KvLayout::HeadMajor) => KvLayout::TokenMajor,
            _ => KvLayout::HeadMajor,
        };
        let moved = self.case.poisoned(other, 0, &mut fastrand::Rng::with_seed(0))?;
        self.require(
            &self.whole(),
            &moved.run(self.runtime)?,
            "with the pages moved and transposed",
        )
    }

    pub fn whatever_the_bucket(&self) -> Result<()> {
        let (staged, bucket) = (StagedCase::new(self.runtime, self.case)?, self.case.shape());
        let again = staged.run(&mut staged.plan(&staged.all(), bucket)?, &staged.all(), true)?;
        self.require(&self.whole(), &again, &format!("in the bucket {bucket}"))
    }

    pub fn whatever_the_layout(&self) -> Result<()> {
        let mut plain = self.case.clone();
        plain.staging.retain(|&staging| matches!(staging, Staging::RoomyBucket | Staging::NoLse));
        self.require(&self.whole(), &plain.run(self.runtime)?, "with contiguous tensors")
    }

    /// The batch shrinks and grows again, so that stale work and stale scratch would both show.
    pub fn whatever_the_plan_ran_before(&self) -> Result<()> {
        let staged = StagedCase::new(self.runtime, self.case)?;
        let all = staged.all();
        let some: Vec<_> = all.iter().copied().skip(1).step_by(2).rev().collect();
        let mut plan = staged.plan(&all, staged.bucket()?)?;
        let out = staged.run(&mut plan, &all, false)?.out;
        self.require(&self.whole(), &Results { out, ..self.results.clone() }, "without lse")?;
        for seqs in [&some, &all] {
            plan.refill(&staged.batch(seqs)?)?;
            let pieces: Vec<_> = seqs.iter().map(|&seq| self.case.whole(seq)).collect();
            self.require(&pieces, &staged.run(&mut plan, seqs, true)?, "after a refill")?;
        }
        Ok(())
    }

    /// Runs `pieces` as a step of their own.
    pub fn in_pieces(&self, pieces: &[Piece], how: &str) -> Result<()> {
        self.require(pieces, &self.case.select(pieces)?.run(self.runtime)?, how)
    }

    fn whole(&self) -> Vec<Piece> {
        (0..self.case.sequences.len()).map(|seq| self.case.whole(seq)).collect()
    }

    /// `again` holds just `pieces`, in that order.
    fn require(&self, pieces: &[Piece], again: &Results, how: &str) -> Result<()> {
        let tokens = self.case.tokens_of(pieces);
        for ((name, first), (_, second)) in self.results.named().into_iter().zip(again.named()) {
            let width = first.shape()[1..].iter().product::<usize>();
            let indices = tokens.iter().flat_map(|token| token * width..(token + 1) * width);
            require_bits((name, first), indices, second, how)?;
        }
        Ok(())
    }
}
