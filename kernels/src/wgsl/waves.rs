//! Turns the planner's jobs into waves of records, each of whose states fit the scratch memory.
//!
//! A wave is a run of tokens with all their splits. Where one ends decides only which rows share a
//! tile, and that changes no bit.

use std::ops::Range;

use super::{
    policy::SPLIT_KEYS,
    records::{Item, Run, Token, Wave, hull},
};
use crate::{
    CheckedBatch, CheckedSequence, Phase, Spec,
    work::{Job, Work},
};

/// What one wave may hold. It has at least one token, whatever that needs.
#[derive(Debug, Clone, Copy)]
pub struct Room {
    pub tokens: usize,
    /// Whether the list has room for that many even if there are fewer.
    pub is_static: bool,
    pub table_words: usize,
    pub scratch_bytes: usize,
    /// What each slot and each token takes of the scratch.
    pub slot_bytes: usize,
    pub token_bytes: usize,
}

/// Deals out into waves the share of a planned step that one kernel serves.
pub struct Dealer<'a> {
    spec: &'a Spec,
    batch: &'a CheckedBatch,
    work: &'a Work,
    tile_rows: usize,
    /// Each token's sequence and query, in the order of the waves.
    tokens: Vec<(&'a CheckedSequence, usize)>,
    /// Each job, and its range of those tokens.
    jobs: Vec<(&'a Job, Range<usize>)>,
}

impl<'a> Dealer<'a> {
    pub fn new(
        spec: &'a Spec,
        batch: &'a CheckedBatch,
        work: &'a Work,
        phase: Phase,
        tile_rows: usize,
    ) -> Self {
        let (mut tokens, mut first_token) = (Vec::new(), vec![0; batch.sequences.len()]);
        for index in sharers_together(work, phase) {
            let sequence = &batch.sequences[index];
            first_token[index] = tokens.len();
            tokens.extend((0..sequence.queries.len).map(|query| (sequence, query)));
        }
        let tokens_of = |i: usize| first_token[i]..first_token[i] + batch.sequences[i].queries.len;
        let jobs = work.jobs.iter().filter(|job| job.phase == phase);
        let jobs = jobs.map(|job| (job, hull(work.sequences_of(job).map(tokens_of)))).collect();
        Self { spec, batch, work, tile_rows, tokens, jobs }
    }

    pub fn waves(&self, room: Room) -> Vec<Wave> {
        let mut waves = self.deal_tokens(room);
        for (job, tokens) in &self.jobs {
            let first = waves.partition_point(|(first, _)| *first <= tokens.start) - 1;
            for (first, wave) in waves[first..].iter_mut().take_while(|wave| wave.0 < tokens.end) {
                let end = tokens.end.min(*first + wave.tokens.len());
                self.add_run(wave, *first, job, tokens.start.max(*first)..end);
            }
        }
        waves.into_iter().map(|(_, wave)| wave).collect()
    }

    fn ranges(&self, token: usize) -> impl Iterator<Item = Range<usize>> + Clone + use<'a> {
        let (sequence, query) = self.tokens[token];
        self.batch.ranges_of(sequence, query)
    }

    /// What a token needs of its jobs' keys: with key lists, every place unless it sees nothing.
    fn places(&self, token: usize, job: &Job) -> impl Iterator<Item = Range<usize>> + use<'a> {
        let listed = self.spec.key_lists.map(|_| job.keys.clone());
        let count = if listed.is_some() { 1 } else { usize::MAX };
        self.ranges(token).take(count).map(move |keys| listed.clone().unwrap_or(keys))
    }

    /// For each token, how many splits hold any of its keys.
    fn slots(&self) -> Vec<usize> {
        let mut slots = vec![0; self.tokens.len()];
        for (job, tokens) in &self.jobs {
            for token in tokens.clone() {
                let mut counted = 0;
                for splits in self.places(token, job).map(|keys| job.splits_of(&keys)) {
                    slots[token] += (splits.start.max(counted)..splits.end).len();
                    counted = counted.max(splits.end);
                }
            }
        }
        slots
    }

    /// Waves that have only their tokens, each with the index of its first.
    fn deal_tokens(&self, room: Room) -> Vec<(usize, Wave)> {
        let (mut waves, mut bytes, mut words) = (Vec::<(usize, Wave)>::new(), 0, 0);
        for (token, slots) in self.slots().into_iter().enumerate() {
            let (sequence, query) = self.tokens[token];
            // A token with no keys takes no slot, but counts as one so that waves stay bounded.
            let token_bytes = slots.max(1) * room.slot_bytes + room.token_bytes;
            let has_room = waves.last().is_some_and(|(_, wave)| {
                wave.tokens.len() < room.tokens
                    && bytes + token_bytes <= room.scratch_bytes
                    && words <= room.table_words
            });
            if !has_room {
                waves.push((token, Wave::default()));
                (bytes, words) = (0, 0);
            }
            let (_, wave) = waves.last_mut().expect("a wave has just been started");
            let gaps = self.add_token(wave, token, slots);
            wave.token_room = if room.is_static { room.tokens } else { wave.tokens.len() };
            bytes += token_bytes;
            words += 2 * gaps + if query == 0 || !has_room { sequence.pages.len() } else { 0 };
        }
        waves
    }

    /// Returns the number of gaps in the token's keys.
    fn add_token(&self, wave: &mut Wave, token: usize, slots: usize) -> usize {
        let ((sequence, query), ranges) = (self.tokens[token], self.ranges(token));
        let (keys, (nearest, distance)) = (hull(ranges.clone()), sequence.nearest_key(query));
        let gaps_at = wave.tables.len();
        let gaps = ranges.clone().zip(ranges.skip(1));
        wave.tables
            .extend(gaps.flat_map(|(before, after)| [before.end as u32, after.start as u32]));
        let gaps = (wave.tables.len() - gaps_at) / 2;
        wave.tokens.push(Token {
            row: sequence.queries.row as u32,
            index: (sequence.queries.start + query) as u32,
            key_start: keys.start as u32,
            key_end: keys.end as u32,
            gaps_at: gaps_at as u32,
            gaps: gaps as u32,
            nearest_key: nearest as u32,
            distance: distance as f32,
            first_slot: wave.slots as u32,
            slots: slots as u32,
        });
        wave.slots += slots;
        gaps
    }

    /// Adds the items in which `tokens` do their part of `job`. The wave starts at token `first`.
    fn add_run(&self, wave: &mut Wave, first: usize, job: &Job, tokens: Range<usize>) {
        let (first_item, group) = (wave.items.len(), self.spec.group_size());
        let index = self.work.sequences_of(job).next().expect("a job has a sequence");
        let (sequence, split_keys) =
            (&self.batch.sequences[index], self.work.sequences[index].split_keys);
        // Later tiles see more keys, so they are started first.
        for rows in self.tiles(&tokens).into_iter().rev() {
            for keys in self.keys_by_split(job, rows.start / group..rows.end.div_ceil(group)) {
                wave.items.push(Item {
                    first_token: (rows.start / group - first) as u32,
                    first_head: (rows.start % group) as u32,
                    rows: rows.len() as u32,
                    key_start: keys.start as u32,
                    key_end: keys.end as u32,
                    origin: (job.origin % SPLIT_KEYS.end()) as u32,
                    split_shift: split_keys.map_or(u32::BITS - 1, usize::ilog2),
                    key_row: sequence.keys.row as u32,
                    key_index: sequence.keys.start as u32,
                });
            }
        }
        let items = &mut wave.items[first_item..];
        if items.is_empty() {
            return;
        }
        // Workgroups that run together then read the same keys.
        items.sort_by_key(Item::split);

        let keys = match self.spec.key_lists {
            Some(_) => hull(tokens.flat_map(|token| self.ranges(token))),
            None => hull(items.iter().map(Item::keys)),
        };
        let first_page = wave.tables.len();
        if let Some(page_size) = self.spec.page_size {
            let columns = keys.start / page_size..keys.end.div_ceil(page_size);
            let skipped = columns.start - sequence.visible.start / page_size;
            wave.tables
                .extend(&self.batch.pages[sequence.pages.clone()][skipped..][..columns.len()]);
            let key_index = first_page.wrapping_sub(columns.start) as u32;
            items.iter_mut().for_each(|item| item.key_index = key_index);
        }
        let (items, pages) = (first_item..wave.items.len(), first_page..wave.tables.len());
        wave.runs.push(Run { items, keys, pages });
    }

    /// The rows of each tile of `tokens`. With key lists no tile spans two, since each has its own.
    fn tiles(&self, tokens: &Range<usize>) -> Vec<Range<usize>> {
        let group = self.spec.group_size();
        let band = self.spec.key_lists.map_or(tokens.len() * group, |_| group);
        let tiles_of = |start: usize| {
            let firsts = (start..start + band).step_by(self.tile_rows);
            firsts.map(move |first| first..(first + self.tile_rows).min(start + band))
        };
        (tokens.start * group..tokens.end * group).step_by(band).flat_map(tiles_of).collect()
    }

    /// For each split that `tokens` need, the first to the last key that they need of it.
    fn keys_by_split(&self, job: &Job, tokens: Range<usize>) -> Vec<Range<usize>> {
        let mut needed: Vec<_> = tokens.flat_map(|token| self.places(token, job)).collect();
        needed.sort_unstable_by_key(|keys| keys.start);
        let (mut found, mut done, mut last_split) = (Vec::<Range<usize>>::new(), 0, None);
        for keys in needed {
            let fresh = keys.start.max(done)..keys.end;
            done = done.max(keys.end);
            for split in job.splits_of(&fresh) {
                let whole = job.item(0, split).keys;
                let keys = fresh.start.max(whole.start)..fresh.end.min(whole.end);
                match found.last_mut().filter(|_| last_split == Some(split)) {
                    Some(earlier) => earlier.end = keys.end,
                    None => found.push(keys),
                }
                last_split = Some(split);
            }
        }
        found
    }
}

/// The sequences of `phase`, in an order in which those of any one job are neighbours.
fn sharers_together(work: &Work, phase: Phase) -> Vec<usize> {
    // Prefixes nest, so sorting by each sequence's list of them, outermost first, is enough.
    let mut shared: Vec<_> = work.jobs.iter().filter(|job| job.is_shared()).collect();
    shared.sort_by_key(|job| job.keys.start);
    let mut prefixes = vec![Vec::new(); work.sequences.len()];
    for (prefix, job) in shared.into_iter().enumerate() {
        work.sequences_of(job).for_each(|sequence| prefixes[sequence].push(prefix));
    }
    let mut order: Vec<_> =
        (0..work.sequences.len()).filter(|&index| work.sequences[index].phase == phase).collect();
    order.sort_by_key(|&index| &prefixes[index]);
    order
}
