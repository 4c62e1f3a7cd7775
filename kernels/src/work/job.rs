//! A job, and the arithmetic that finds its items and their rows.

use std::ops::Range;

use crate::{CheckedSequence, Phase};

/// Rows that read the same run of keys, as a grid of tiles and splits.
#[derive(Debug, Clone)]
pub struct Job {
    /// The kernel that its sequences would have alone.
    pub phase: Phase,
    pub(super) members: Range<usize>,
    /// Its rows for one KV head: sequence after sequence, and token after token.
    pub rows: usize,
    pub(super) tile_rows: usize,
    /// Its rows are in equal bands, and no tile has rows of two.
    pub(super) bands: usize,
    pub(super) band_rows: usize,
    /// Indices of keys. With key lists they are places instead: place `p` holds key
    /// `p % index_block` of entry `p / index_block`.
    pub keys: Range<usize>,
    /// Added to an index, this gives the position at which splits are anchored. A kernel must
    /// anchor its own tiles of keys likewise.
    pub origin: usize,
    pub(super) split_keys: Option<usize>,
    pub(super) first_split: usize,
}

/// One tile of a job's rows, and one split of its keys.
#[derive(Debug, Clone)]
pub struct Item<'a> {
    pub job: &'a Job,
    /// Which of the job's rows it has.
    pub rows: Range<usize>,
    /// The split's keys, of which these rows may see few or none.
    pub keys: Range<usize>,
    /// The split's number among those of each of its sequences.
    pub split: usize,
}

impl Item<'_> {
    /// The position of its first key, as its splits are anchored.
    pub fn first_position(&self) -> usize {
        self.job.origin + self.keys.start
    }
}

/// One row of an item.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Row {
    /// Its sequence's index in the batch.
    pub sequence: usize,
    /// Its token's index among the sequence's new ones.
    pub query: usize,
    /// Its query head's index within the KV head's group.
    pub head: usize,
    /// Where its result goes, unless that is the output.
    pub partial: Option<usize>,
}

impl Job {
    /// Whether its rows come from several sequences. The pages of any of them hold its keys.
    #[cfg(any(test, feature = "cuda", feature = "wgpu"))]
    pub fn is_shared(&self) -> bool {
        self.members.len() > 1
    }

    pub fn tiles(&self) -> usize {
        self.bands * parts(self.band_rows, self.tile_rows)
    }

    pub fn splits(&self) -> usize {
        self.splits_of(&self.keys).len().max(1)
    }

    /// The job's splits that hold any of `keys`.
    pub fn splits_of(&self, keys: &Range<usize>) -> Range<usize> {
        let keys = keys.start.max(self.keys.start)..keys.end.min(self.keys.end);
        match self.split_keys.map(usize::ilog2) {
            _ if keys.is_empty() => 0..0,
            None => 0..1,
            Some(shift) => {
                let split = |key: usize| (self.origin + key) >> shift;
                let first = split(self.keys.start);
                split(keys.start) - first..split(keys.end - 1) + 1 - first
            }
        }
    }

    /// The item of the job's `tile`th tile and `split`th split.
    pub fn item(&self, tile: usize, split: usize) -> Item<'_> {
        let per_band = parts(self.band_rows, self.tile_rows);
        let band = tile / per_band * self.band_rows;
        let first_row = band + tile % per_band * self.tile_rows;
        let keys = self.split_keys.map_or(self.keys.clone(), |len| {
            let (start, end) = (self.origin + self.keys.start, self.origin + self.keys.end);
            let first = (start & !(len - 1)) + split * len;
            first.max(start) - self.origin..(first + len).min(end) - self.origin
        });
        let rows = first_row..(first_row + self.tile_rows).min(band + self.band_rows);
        Item { job: self, rows, keys, split: self.first_split + split }
    }

    /// The rows of its largest item.
    pub fn most_rows(&self) -> usize {
        self.tile_rows.min(self.band_rows)
    }

    /// The keys of its largest item.
    pub fn most_keys(&self) -> usize {
        self.keys.len().min(self.split_keys.unwrap_or(usize::MAX))
    }
}

/// How many parts of `size` hold `count` things, or one if there are none. It is nearly always one
/// in decode, where dividing would be a third of the planning.
#[inline]
pub(super) fn parts(count: usize, size: usize) -> usize {
    if count <= size { 1 } else { count.div_ceil(size) }
}

/// The absolute position of key 0, moved by a power of two so that it is never negative.
pub(super) fn position_of_first_key(sequence: &CheckedSequence) -> usize {
    (sequence.k_offset + (1 << 62)) as usize
}
