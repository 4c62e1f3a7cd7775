//! Finds the sequences whose block tables begin with the same pages.
//!
//! Sequences are sorted by their first page, which settles a batch that shares nothing. Those that
//! agree then walk along their tables together, a step at a time, and part into smaller groups
//! where they differ. So each page is compared about once, and prefixes may nest.

use std::ops::Range;

use heedful_hal::{DeviceError, reserve};

use super::job::position_of_first_key;
use crate::{CheckedBatch, Phase};

/// A shorter prefix stays in the processor's caches, and is not worth its partial results.
const MIN_SHARED_KEYS: usize = 256;

/// A sequence that may share its first keys.
#[derive(Debug, Clone, Copy)]
pub struct Candidate {
    sequence: usize,
    kind: Kind,
    /// Where the run of keys ends that starts at the first visible one, and has no gap. Any other
    /// key may hold NaN, which must not reach a sequence that would not have read it.
    end: usize,
}

/// What sequences must agree in, besides their pages, to share items and keep their bits.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Kind {
    first_key: usize,
    origin: usize,
    step: usize,
    decodes: bool,
}

impl Candidate {
    /// A prefix of the sequence may end at any position that is a multiple of `step`.
    pub fn new(batch: &CheckedBatch, index: usize, phase: Phase, step: usize) -> Self {
        let sequence = &batch.sequences[index];
        let Range { start: first_key, mut end } = sequence.visible;
        if !batch.key_range_starts.is_empty() {
            let firsts =
                (0..sequence.queries.len).filter_map(|i| batch.ranges_of(sequence, i).next());
            let leading = firsts.filter(|keys| keys.start == first_key);
            end = leading.map(|keys| keys.end).max().unwrap_or(first_key);
        }
        let (origin, decodes) = (position_of_first_key(sequence), phase == Phase::Decode);
        Self { sequence: index, kind: Kind { first_key, origin, step, decodes }, end }
    }

    /// The first place after `key` where a prefix may end.
    fn step_after(&self, key: usize) -> usize {
        ((self.kind.origin + key) | (self.kind.step - 1)) + 1 - self.kind.origin
    }
}

/// The shared runs of keys in a batch. Its memory is kept for the next.
#[derive(Debug, Default)]
pub struct Prefixes {
    /// Ranges of `members`, and the keys that they share. A nested run follows the one before it.
    runs: Vec<(Range<usize>, Range<usize>)>,
    members: Vec<usize>,
    /// Each sequence's first page in the high half, and its index in the low half.
    by_page: Vec<u64>,
    /// Candidates that begin with the same page, and ranges of them that agree up to some key.
    group: Vec<Candidate>,
    pending: Vec<(Range<usize>, usize)>,
}

impl Prefixes {
    /// `candidate` is asked only about sequences whose first page another has too.
    pub fn find(
        &mut self,
        batch: &CheckedBatch,
        page_size: usize,
        candidate: impl Fn(usize) -> Option<Candidate>,
    ) -> Result<(), DeviceError> {
        self.runs.clear();
        self.members.clear();
        let mut by_page = std::mem::take(&mut self.by_page);
        let long =
            batch.sequences.iter().zip(0..).filter(|(x, _)| x.visible.len() >= MIN_SHARED_KEYS);
        by_page.clear();
        reserve(&mut by_page, batch.sequences.len())?;
        by_page.extend(
            long.map(|(each, index)| u64::from(batch.pages[each.pages.start]) << 32 | index),
        );
        by_page.sort_unstable();
        for same in by_page.chunk_by(|a, b| a >> 32 == b >> 32).filter(|same| same.len() > 1) {
            self.group.clear();
            reserve(&mut self.group, same.len())?;
            self.group.extend(same.iter().filter_map(|&tag| candidate(tag as u32 as usize)));
            self.walk(batch, page_size)?;
        }
        self.by_page = by_page;
        Ok(())
    }

    /// The sequences of each shared run, and its keys.
    pub fn iter(&self) -> impl Iterator<Item = (&[usize], Range<usize>)> {
        self.runs.iter().map(|(members, keys)| (&self.members[members.clone()], keys.clone()))
    }

    fn walk(&mut self, batch: &CheckedBatch, page_size: usize) -> Result<(), DeviceError> {
        let Self { runs, members, group, pending, .. } = self;
        // The crowds that wait never overlap.
        pending.clear();
        reserve(pending, group.len() / 2)?;
        group.sort_unstable_by_key(|each| (each.kind, each.sequence));
        for same in crowds(group, |each| Some(each.kind)) {
            pending.push((same.clone(), group[same.start].kind.first_key));
        }
        // The pages that hold `keys`, if the candidate has all those keys.
        let pages = |each: &Candidate, keys: &Range<usize>| {
            let table = &batch.pages[batch.sequences[each.sequence].pages.clone()];
            let column = |key: usize| key / page_size - each.kind.first_key / page_size;
            (keys.end <= each.end).then(|| &table[column(keys.start)..=column(keys.end - 1)])
        };
        while let Some((crowd, mut start)) = pending.pop() {
            let (offset, crowd) = (crowd.start, &mut group[crowd]);
            let mut step = start..crowd[0].step_after(start);
            while pages(&crowd[0], &step)
                .is_some_and(|first| crowd[1..].iter().all(|x| pages(x, &step) == Some(first)))
            {
                step = step.end..crowd[0].step_after(step.end);
            }
            // A run that is too short is left to the smaller crowds, or to each sequence.
            if step.start - start >= MIN_SHARED_KEYS {
                let first = members.len();
                reserve(members, crowd.len())?;
                reserve(runs, 1)?;
                members.extend(crowd.iter().map(|each| each.sequence));
                runs.push((first..members.len(), start..step.start));
                start = step.start;
            }
            crowd.sort_unstable_by_key(|each| (pages(each, &step), each.sequence));
            let smaller = crowds(crowd, |each| pages(each, &step));
            pending.extend(smaller.map(|same| (offset + same.start..offset + same.end, start)));
        }
        Ok(())
    }
}

/// The runs of two or more candidates that have the same key.
fn crowds<'a, K: PartialEq>(
    sorted: &'a [Candidate],
    key: impl Fn(&Candidate) -> Option<K> + 'a,
) -> impl Iterator<Item = Range<usize>> {
    let runs = sorted.chunk_by(move |a, b| key(a).is_some_and(|a| Some(a) == key(b)));
    let ranges = runs.scan(0, |end, run| {
        *end += run.len();
        Some(*end - run.len()..*end)
    });
    ranges.filter(|run| run.len() > 1)
}
