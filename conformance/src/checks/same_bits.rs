//! Reproducibility: what must not change a single bit of a sequence's results.

use heedful::{Backend, Error, KvLayout, Result, Runtime};

use super::require::unflatten;
use crate::{Case, Results, Staging, case::Piece, run::StagedCase};

pub(super) fn whatever_the_batch_mates<D: Backend>(
    case: &Case,
    runtime: &Runtime<D>,
    results: &Results,
) -> Result<()> {
    let all = (0..case.sequences.len()).map(|seq| case.whole(seq));
    for (seq, piece) in all.clone().map(|piece| [piece]).enumerate() {
        let alone = case.select(&piece)?.run(runtime)?;
        require_same(case, results, &piece, &alone, &format!("with sequence {seq} alone"))?;
    }
    let reversed: Vec<_> = all.rev().collect();
    let again = case.select(&reversed)?.run(runtime)?;
    require_same(case, results, &reversed, &again, "with the batch reversed")
}

pub(super) fn whatever_the_page_order<D: Backend>(
    case: &Case,
    runtime: &Runtime<D>,
    results: &Results,
) -> Result<()> {
    let other = match case.paged {
        Some(KvLayout::HeadMajor) => KvLayout::TokenMajor,
        _ => KvLayout::HeadMajor,
    };
    let again = case.poisoned(other, 0, &mut fastrand::Rng::with_seed(0))?.run(runtime)?;
    require_all_same(case, results, &again, "with the pages moved and transposed")
}

pub(super) fn whatever_the_bucket<D: Backend>(
    case: &Case,
    runtime: &Runtime<D>,
    results: &Results,
) -> Result<()> {
    let (staged, bucket) = (StagedCase::new(runtime, case)?, case.shape());
    let again = staged.run(&mut staged.plan(&staged.all(), bucket)?, &staged.all(), true)?;
    require_all_same(case, results, &again, &format!("in the bucket {bucket}"))
}

pub(super) fn whatever_the_layout<D: Backend>(
    case: &Case,
    runtime: &Runtime<D>,
    results: &Results,
) -> Result<()> {
    let mut plain = case.clone();
    plain.staging.retain(|&staging| matches!(staging, Staging::RoomyBucket | Staging::NoLse));
    require_all_same(case, results, &plain.run(runtime)?, "with contiguous tensors")
}

/// The batch shrinks and grows again, so that stale work and stale scratch would both show.
pub(super) fn whatever_the_plan_ran_before<D: Backend>(
    case: &Case,
    runtime: &Runtime<D>,
    results: &Results,
) -> Result<()> {
    let staged = StagedCase::new(runtime, case)?;
    let all = staged.all();
    let some: Vec<_> = all.iter().copied().skip(1).step_by(2).rev().collect();
    let mut plan = staged.plan(&all, staged.bucket()?)?;
    let out = staged.run(&mut plan, &all, false)?.out;
    require_all_same(case, results, &Results { out, ..results.clone() }, "without lse")?;
    for seqs in [&some, &all] {
        plan.refill(&staged.batch(seqs)?)?;
        let again = staged.run(&mut plan, seqs, true)?;
        let pieces: Vec<_> = seqs.iter().map(|&seq| case.whole(seq)).collect();
        require_same(case, results, &pieces, &again, "after a refill")?;
    }
    Ok(())
}

fn require_all_same(case: &Case, results: &Results, again: &Results, how: &str) -> Result<()> {
    let all: Vec<_> = (0..case.sequences.len()).map(|seq| case.whole(seq)).collect();
    require_same(case, results, &all, again, how)
}

/// `again` holds just `pieces`, in that order. One NaN is as good as another.
pub(super) fn require_same(
    case: &Case,
    results: &Results,
    pieces: &[Piece],
    again: &Results,
    how: &str,
) -> Result<()> {
    let tokens = case.tokens_of(pieces);
    for (name, first, second) in
        [("out", &results.out, &again.out), ("lse", &results.lse, &again.lse)]
    {
        let (values, width) = (first.to_f32(), first.shape()[1..].iter().product::<usize>());
        let indices = tokens.iter().flat_map(|token| token * width..(token + 1) * width);
        for (index, other) in indices.zip(second.to_f32()) {
            let value = values[index];
            if value.to_bits() != other.to_bits() && !(value.is_nan() && other.is_nan()) {
                let at = unflatten(index, first.shape());
                return Err(Error::SelfCheck(format!(
                    "{name}{at:?} is {value:?}, but {other:?} {how}"
                )));
            }
        }
    }
    Ok(())
}
