//! The planner's work as the records that `shaders/cuda/step.cuh` describes, and how many of them
//! a bucket can need.

use std::ops::Range;

use bytemuck::{Pod, Zeroable};
use heedful_hal::DeviceError;

use super::policy::{self, LONG_SPAN, policy};
use crate::{
    Bucket, CheckedBatch, Phase, Spec, Tile,
    work::{self, Job, Policy, Work},
};

/// The order of everything that there is one of for each phase.
pub const PHASES: [Phase; 2] = [Phase::Prefill, Phase::Decode];

pub fn index_of(phase: Phase) -> usize {
    usize::from(phase == Phase::Decode)
}

/// A start and an end.
pub type Pair = [i32; 2];

fn pair(range: &Range<usize>) -> Pair {
    [range.start as i32, range.end as i32]
}

#[derive(Debug, Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Query {
    q_row: i32,
    token: i32,
    seen: Pair,
    nearest_key: i32,
    gap: f32,
    first_state: i32,
    splits: i32,
}

#[derive(Debug, Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Segment {
    keys: Pair,
    is_whole: i32,
    unused: i32,
}

#[derive(Debug, Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Item {
    first_member: i32,
    first_head: i32,
    rows: i32,
    split: i32,
    keys: Pair,
    common: Pair,
    key_row: i32,
    key_base: i32,
    origin: i32,
    first_word: i32,
}

/// The tables of one step.
#[derive(Debug, Default)]
pub struct Tables {
    pub items: [Vec<Item>; 2],
    /// The queries whose keys are split.
    pub split_queries: Vec<i32>,
    pub queries: Vec<Query>,
    /// Every query in order, and then those of each tile that sequences share.
    pub members: Vec<i32>,
    pub ranges: Vec<Pair>,
    pub segments: Vec<Segment>,
}

/// Makes a step's tables, and keeps their memory for the next.
#[derive(Debug)]
pub struct Recorder {
    pub tables: Tables,
    spec: Spec,
    tiles: [Tile; 2],
    policy: Policy,
    work: Work,
    /// An item with all its keys for each tile of one job.
    unsplit: Vec<Item>,
}

impl Recorder {
    pub fn new(spec: &Spec, tiles: [Tile; 2]) -> Self {
        let (tables, unsplit) = Default::default();
        let policy = policy(spec, tiles[0].rows, tiles[1].rows);
        Self { tables, spec: *spec, tiles, policy, work: Work::new(*spec), unsplit }
    }

    pub fn record(&mut self, batch: &CheckedBatch) -> Result<(), DeviceError> {
        self.work.refill(batch, &self.policy)?;
        let Self { tables, spec, tiles, work, unsplit, .. } = self;
        tables.start(spec, batch, work);
        let mut words = 0;
        for job in &work.jobs {
            let phase = index_of(job.phase);
            unsplit.clear();
            unsplit
                .extend((0..job.tiles()).map(|tile| tables.unsplit(spec, batch, work, job, tile)));
            // Neighbours read the same keys. Under a causal mask later tiles are longer, and go first.
            for split in 0..job.splits() {
                for (tile, whole) in unsplit.iter().enumerate().rev() {
                    let mut item = tables.split(spec, batch, work, &job.item(tile, split), whole);
                    item.first_word = words;
                    if policy::is_surveyed(spec) {
                        words += item.survey_words(tiles[phase].keys);
                    }
                    tables.items[phase].push(item);
                }
            }
        }
        Ok(())
    }
}

impl Item {
    /// A word has a bit for each of 32 tiles, the first of which may start before the keys do.
    fn survey_words(&self, tile_keys: usize) -> i32 {
        let [start, end, origin] = [self.keys[0], self.keys[1], self.origin].map(|x| x as usize);
        ((origin + start) % tile_keys + end - start).div_ceil(32 * tile_keys) as i32
    }
}

impl Tables {
    /// Empties the tables, and adds all that there is one of for each query.
    fn start(&mut self, spec: &Spec, batch: &CheckedBatch, work: &Work) {
        let Self { items, split_queries, queries, members, ranges, segments } = self;
        items.iter_mut().for_each(Vec::clear);
        split_queries.clear();
        queries.clear();
        segments.clear();
        for (sequence, served) in batch.sequences.iter().zip(&work.sequences) {
            for token in 0..sequence.queries.len {
                let (index, (nearest_key, gap)) = (queries.len(), sequence.nearest_key(token));
                let seen = match spec.key_ranges {
                    Some(_) => batch.key_range_starts[index]..batch.key_range_starts[index + 1],
                    None => sequence.visible_keys(&batch.mask, token),
                };
                let first_state = served.first_partial + token * spec.group_size() * served.splits;
                split_queries.extend((served.splits > 1).then_some(index as i32));
                queries.push(Query {
                    q_row: sequence.queries.row as i32,
                    token: (sequence.queries.start + token) as i32,
                    seen: pair(&seen),
                    nearest_key: nearest_key as i32,
                    gap: gap as f32,
                    first_state: first_state as i32,
                    splits: served.splits as i32,
                });
            }
        }
        members.clear();
        members.extend(0..queries.len() as i32);
        ranges.clear();
        ranges.extend(batch.key_ranges.iter().map(|keys| [keys.start as i32, keys.end as i32]));
    }

    /// A tile's rows, with all the keys that a mask shows them.
    fn unsplit(
        &mut self,
        spec: &Spec,
        batch: &CheckedBatch,
        work: &Work,
        job: &Job,
        tile: usize,
    ) -> Item {
        let item = job.item(tile, 0);
        let query_of = |row: work::Row| batch.sequences[row.sequence].first_query + row.query;
        let first = work.rows(&item).next().expect("a tile has a row");
        let (sequence, queries) =
            (&batch.sequences[first.sequence], work.tokens(&item).map(query_of));
        let first_member = if job.is_shared() { self.members.len() } else { query_of(first) };
        if job.is_shared() {
            self.members.extend(queries.clone().map(|query| query as i32));
        }
        let (mut keys, mut common) = ([i32::MAX, 0], [0, i32::MAX]);
        for [start, end] in queries.map(|query| self.queries[query].seen) {
            common = [common[0].max(start), common[1].min(end)];
            if start < end {
                keys = [keys[0].min(start), keys[1].max(end)];
            }
        }
        let key_base = match spec.page_size {
            Some(size) => sequence.pages.start as i32 - (sequence.visible.start / size) as i32,
            None => sequence.keys.start as i32,
        };
        Item {
            first_member: first_member as i32,
            first_head: first.head as i32,
            rows: item.rows.len() as i32,
            keys,
            common,
            key_row: sequence.keys.row as i32,
            key_base,
            origin: (job.origin % LONG_SPAN) as i32,
            ..Item::zeroed()
        }
    }

    /// The part of `whole` that is `item`. Key lists and key ranges replace what the mask shows.
    fn split(
        &mut self,
        spec: &Spec,
        batch: &CheckedBatch,
        work: &Work,
        item: &work::Item<'_>,
        whole: &Item,
    ) -> Item {
        let [start, end] = pair(&item.keys);
        let (keys, common) = match (spec.key_lists, spec.key_ranges) {
            (Some(_), _) => ([start, end], [0, 0]),
            (None, Some(_)) => {
                let (found, first) = (work.segments(batch, item), self.segments.len());
                self.segments.extend(found.iter().map(|segment| Segment {
                    keys: pair(&segment.keys),
                    is_whole: segment.is_whole.into(),
                    unused: 0,
                }));
                let ends = found.first().zip(found.last());
                let keys = ends.map_or(0..0, |(first, last)| first.keys.start..last.keys.end);
                (pair(&keys), pair(&(first..self.segments.len())))
            }
            (None, None) => {
                let keys = [whole.keys[0].max(start), whole.keys[1].min(end)];
                (if keys[0] < keys[1] { keys } else { [0, 0] }, whole.common)
            }
        };
        Item { split: item.split as i32, keys, common, ..*whole }
    }
}

/// The most entries of each table that a batch in one bucket can need. Each fits an `i32`.
#[derive(Debug, Clone, Copy)]
pub struct Capacities {
    pub items: [usize; 2],
    pub split_queries: usize,
    pub members: usize,
    pub ranges: usize,
    pub segments: usize,
    pub pages: usize,
    /// These two are for one KV head.
    pub states: usize,
    pub survey_words: usize,
}

impl Capacities {
    pub fn new(spec: &Spec, bucket: &Bucket, tiles: [Tile; 2]) -> Result<Self, DeviceError> {
        let (policy, group) = (policy(spec, tiles[0].rows, tiles[1].rows), spec.group_size());
        // Each sequence may end in a page that is not full.
        let pages =
            spec.page_size.map_or(0, |size| bucket.keys.min(bucket.keys / size + bucket.seqs));
        let pages = indexed("pages", pages)?;
        let ranges = indexed("key ranges", bucket.tokens * spec.key_ranges.unwrap_or(0))?;
        let states = indexed("partial results", policy.most_partials(spec, bucket))?;

        let (mut items, mut members, mut segments) = ([0; 2], bucket.tokens, 0);
        // A bit for each entry of a key list.
        let mut words =
            spec.key_lists.map_or(0, |lists| bucket.tokens * lists.entries.div_ceil(32));
        for (phase, tile) in PHASES.into_iter().zip(tiles) {
            let bounds = policy.bounds(spec, bucket, phase);
            indexed("blocks", bounds.items.saturating_mul(spec.kv_heads))?;
            items[index_of(phase)] = bounds.items;
            if spec.key_lists.is_some() {
                continue;
            }
            if spec.page_size.is_some() {
                members += bounds.items * (tile.rows / group + 2);
            }
            if spec.key_ranges.is_some() {
                // A segment starts with its item, or at an end of a range of one of its tokens.
                segments += bounds.items + 2 * ranges * (group.div_ceil(tile.rows) + 1);
            }
            if policy::is_surveyed(spec) {
                words += bounds.keys / (32 * tile.keys) + 2 * bounds.items;
            }
        }
        Ok(Self {
            items,
            split_queries: bucket.tokens.min(states / (2 * group)),
            members: indexed("entries for tokens", members)?,
            ranges,
            segments: indexed("segments of keys", segments)?,
            pages,
            states,
            survey_words: indexed("words to survey its masks or lists", words)?,
        })
    }
}

/// The kernels index with 32 bits.
pub fn indexed(what: &str, count: usize) -> Result<usize, DeviceError> {
    let limit = i32::MAX;
    i32::try_from(count).map(|_| count).map_err(|_| {
        let message = format!("the bucket needs {count} {what}, but CUDA's limit is {limit}");
        DeviceError::Unsupported(message)
    })
}
