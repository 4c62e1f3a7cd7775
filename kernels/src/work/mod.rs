//! The work planner, which cuts a step into items for any device.
//!
//! A *row* is a token and one query head of a KV head's group, so K and V are read once for the
//! whole group. An *item* is a tile of rows and a *split* of their keys; a device runs it once for
//! each KV head. Where a sequence has several splits, each leaves a *partial* result for each row,
//! and a reduction joins them. A [`Job`] is a grid of tiles and splits whose items are found by
//! arithmetic, so a plan's size does not grow with the lengths.
//!
//! Which kernel serves a sequence depends on that sequence alone, and splits fall at multiples of
//! a power of two, counted in absolute positions. A kernel must add one thing for a sequence's
//! bits to be the same in any batch: a row's arithmetic may not depend on the rest of its tile.

#[cfg(any(test, feature = "cuda"))]
mod bounds;
mod job;
mod policy;
mod prefix;
#[cfg(any(test, feature = "cuda"))]
mod segments;
#[cfg(test)]
mod tests;

use std::{cmp::Reverse, ops::Range};

use heedful_hal::{DeviceError, reserve};
pub use job::{Item, Job, Row};
use job::{parts, position_of_first_key};
pub use policy::{FewRows, Joins, KernelPolicy, Policy};
use prefix::{Candidate, Prefixes};

use crate::{CheckedBatch, CheckedSequence, Phase, Spec};

/// The work of one step. Its memory is kept for the next.
#[derive(Debug)]
pub struct Work {
    spec: Spec,
    /// One for each of the batch's sequences.
    pub sequences: Vec<SequenceWork>,
    /// Those with the longest items first. A job's own items read the same keys, so they stay
    /// together.
    pub jobs: Vec<Job>,
    members: Vec<Member>,
    /// The partial results for one KV head: one for each row and split of the split sequences.
    pub partials: usize,
    prefixes: Prefixes,
}

/// How one sequence is served.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct SequenceWork {
    /// The kernel.
    pub phase: Phase,
    /// Its rows for one KV head.
    pub rows: usize,
    /// How many splits its keys are in. With just one, its items write the output themselves.
    pub splits: usize,
    /// The length of a split, unless its keys are left whole.
    pub split_keys: Option<usize>,
    /// Row `r` leaves the result of split `s` in partial `first_partial + r * splits + s`.
    pub first_partial: usize,
    /// The keys that no job has yet been made for.
    rest: Range<usize>,
}

/// One of the sequences whose rows a job has.
#[derive(Debug, Clone, Copy)]
struct Member {
    sequence: usize,
    /// How many of the job's rows come before its own.
    first_row: usize,
}

impl Work {
    pub fn new(spec: Spec) -> Self {
        let (sequences, jobs, members, partials, prefixes) = Default::default();
        Self { spec, sequences, jobs, members, partials, prefixes }
    }

    /// Plans `batch` in place of the step before.
    pub fn refill(&mut self, batch: &CheckedBatch, policy: &Policy) -> Result<(), DeviceError> {
        self.jobs.clear();
        self.members.clear();
        self.sequences.clear();
        reserve(&mut self.sequences, batch.sequences.len())?;
        let (spec, group_size) = (&self.spec, self.spec.group_size());
        self.sequences
            .extend(batch.sequences.iter().map(|each| serve(spec, group_size, each, policy)));

        self.add_shared_prefixes(batch, policy)?;
        for index in 0..self.sequences.len() {
            let SequenceWork { rows, split_keys, ref rest, .. } = self.sequences[index];
            // A sequence with no keys still has an item, which writes its zeros.
            if rows > 0 && (!rest.is_empty() || self.sequences[index].splits == 0) {
                self.add_jobs(batch, policy, &[index], rest.clone(), split_keys)?;
            }
        }

        self.partials = 0;
        for sequence in self.sequences.iter_mut().filter(|sequence| sequence.splits > 1) {
            sequence.first_partial = self.partials;
            self.partials = self.partials.saturating_add(sequence.rows * sequence.splits);
        }
        // A stable sort would allocate.
        self.jobs.sort_unstable_by_key(|job| {
            (Reverse(job.most_rows() * job.most_keys()), job.members.start, job.keys.start)
        });
        Ok(())
    }

    /// The memory that it holds, in bytes.
    pub fn bytes(&self) -> usize {
        size_of_val(&*self.sequences) + size_of_val(&*self.jobs) + size_of_val(&*self.members)
    }

    /// Gives each sequence's own jobs no more rows to a tile than `most_rows` says.
    pub fn limit_tiles(&mut self, most_rows: impl Fn(usize, Phase) -> usize) {
        for job in &mut self.jobs {
            if let [member] = self.members[job.members.clone()] {
                job.tile_rows = job.tile_rows.min(most_rows(member.sequence, job.phase));
            }
        }
    }

    /// The indices of the sequences whose rows a job has.
    #[cfg(feature = "wgpu")]
    pub fn sequences_of(&self, job: &Job) -> impl Iterator<Item = usize> + use<'_> {
        self.members[job.members.clone()].iter().map(|member| member.sequence)
    }

    /// The rows of an item, in order.
    pub fn rows(&self, item: &Item<'_>) -> impl Iterator<Item = Row> + Clone + use<'_> {
        let (members, split) = (&self.members[item.job.members.clone()], item.split);
        let mut member = members.partition_point(|member| member.first_row <= item.rows.start) - 1;
        let group_size = self.spec.group_size();
        let mut row = item.rows.start - members[member].first_row;
        let (mut query, mut head) = (row / group_size, row % group_size);
        item.rows.clone().map(move |_| {
            if row == self.sequences[members[member].sequence].rows {
                (member, row, query, head) = (member + 1, 0, 0, 0);
            } else if head == group_size {
                (query, head) = (query + 1, 0);
            }
            let sequence = members[member].sequence;
            let work = &self.sequences[sequence];
            let partial = (work.splits > 1).then(|| work.first_partial + row * work.splits + split);
            (row, head) = (row + 1, head + 1);
            Row { sequence, query, head: head - 1, partial }
        })
    }

    fn add_shared_prefixes(
        &mut self,
        batch: &CheckedBatch,
        policy: &Policy,
    ) -> Result<(), DeviceError> {
        let (Some(page_size), None) = (self.spec.page_size, self.spec.key_lists) else {
            return Ok(());
        };
        let mut prefixes = std::mem::take(&mut self.prefixes);
        prefixes.find(batch, page_size, |index| {
            let work = &self.sequences[index];
            // Sharing gains nothing unless a tile has room for a second sequence.
            let has_room = work.rows > 0 && 2 * work.rows <= policy.kernel(work.phase).shared_rows;
            let step = policy.joins.sharing_step(work.split_keys).filter(|_| has_room)?;
            Some(Candidate::new(batch, index, work.phase, step))
        })?;
        for (members, keys) in prefixes.iter() {
            let SequenceWork { phase, split_keys, .. } = self.sequences[members[0]];
            let split_keys = match policy.joins {
                Joins::InOrder => split_keys,
                Joins::AsTree { .. } => {
                    let rows: usize = members.iter().map(|&i| self.sequences[i].rows).sum();
                    let tiles = rows.div_ceil(policy.kernel(phase).shared_rows);
                    // Together they have the rows of a prefill.
                    Some(policy.prefill.split_len(tiles * self.spec.kv_heads, rows, keys.len()))
                }
            };
            self.add_jobs(batch, policy, members, keys, split_keys)?;
        }
        self.prefixes = prefixes;
        Ok(())
    }

    /// Adds the jobs in which `sequences`, which have had the same splits so far, attend to `keys`.
    fn add_jobs(
        &mut self,
        batch: &CheckedBatch,
        policy: &Policy,
        sequences: &[usize],
        keys: Range<usize>,
        split_keys: Option<usize>,
    ) -> Result<(), DeviceError> {
        reserve(&mut self.members, sequences.len())?;
        let (first_member, mut rows) = (self.members.len(), 0);
        for &sequence in sequences {
            self.members.push(Member { sequence, first_row: rows });
            rows += self.sequences[sequence].rows;
        }
        let first = &batch.sequences[sequences[0]];
        let SequenceWork { phase, mut splits, .. } = self.sequences[sequences[0]];
        let (kernel, is_shared) = (policy.kernel(phase), sequences.len() > 1);
        let origin = origin(&self.spec, first);
        // Each token has a key list of its own, so no tile spans two.
        let (bands, band_rows) = match self.spec.key_lists {
            Some(_) => (first.queries.len, self.spec.group_size()),
            None => (1, rows),
        };
        let cuts = [splits > 0, is_shared];
        for (keys, split_keys) in policy.joins.even_runs(origin, keys.clone(), split_keys, cuts) {
            let job = Job {
                phase,
                members: first_member..self.members.len(),
                rows,
                tile_rows: if is_shared { kernel.shared_rows } else { kernel.rows },
                bands,
                band_rows,
                keys,
                origin,
                split_keys,
                first_split: splits,
            };
            splits += job.splits();
            reserve(&mut self.jobs, 1)?;
            self.jobs.push(job);
        }
        for &sequence in sequences {
            let work = &mut self.sequences[sequence];
            (work.splits, work.rest.start) = (splits, keys.end);
        }
        Ok(())
    }
}

/// Chooses a sequence's kernel and the length of its splits, by that sequence alone.
#[inline]
fn serve(
    spec: &Spec,
    group_size: usize,
    sequence: &CheckedSequence,
    policy: &Policy,
) -> SequenceWork {
    let rows = sequence.queries.len * group_size;
    let (bands, band_rows, keys) = match spec.key_lists {
        Some(lists) => (sequence.queries.len, group_size, 0..lists.entries * lists.index_block),
        None => (1, rows, sequence.visible.clone()),
    };
    let phase = policy.phase(band_rows, keys.len());
    let kernel = policy.kernel(phase);
    let tiles = bands * parts(band_rows, kernel.rows);
    let len = kernel.split_len(tiles * spec.kv_heads, band_rows, keys.len());
    let len = len.max((kernel.keys_per_row * rows).next_power_of_two());
    // Joined in order, splits decide the rounding, so an invariant row must always meet the same.
    let is_split = keys.len() > len || (spec.invariant && policy.joins == Joins::InOrder);
    let stays_whole = kernel.joins_within_item && tiles * spec.kv_heads >= kernel.items_wanted;
    let split_keys = (is_split && !stays_whole).then_some(len);
    SequenceWork { phase, rows, splits: 0, split_keys, first_partial: 0, rest: keys }
}

/// What is added to a key's index to give the position at which splits and tiles are anchored.
///
/// With key lists, an index is a place in the list, and is its own position.
fn origin(spec: &Spec, sequence: &CheckedSequence) -> usize {
    if spec.key_lists.is_some() { 0 } else { position_of_first_key(sequence) }
}
