//! Draws key ranges and key lists: what models ask for, and all else that a caller may pass.

use fastrand::Rng;
use heedful::{KeyLists, Result};

use crate::{Case, CaseSequence, HostTensor, visibility::own_key};

/// How the queries of one sequence choose their ranges.
enum Pattern {
    /// Unsorted, overlapping, empty, reversed or past the end, and unlike the neighbours'.
    Scattered {
        widest: usize,
    },
    FirstKeysAndWindow {
        first: usize,
        window: usize,
    },
    /// Causal, but every other run of `len` keys is an image whose tokens see each other.
    Spans {
        len: usize,
    },
    /// The context, the query's own key and some earlier drafts.
    Tree,
    /// The same for all queries, which leaves keys and whole pages that none of them sees.
    Islands(Vec<[usize; 2]>),
}

impl Pattern {
    fn draw(keys: usize, count: usize, rng: &mut Rng) -> Self {
        let mut size = || [3, 17, 70, keys / 4 + 1, keys + 1][rng.usize(..5)];
        let (a, b) = (size(), size());
        match rng.u8(..6) {
            0 => Self::FirstKeysAndWindow { first: a.min(4 + keys / 16), window: b },
            1 => Self::Spans { len: a },
            2 => Self::Tree,
            3 => {
                let mut edge = || (rng.usize(..=keys) / 16 * 16 + rng.usize(..3)).saturating_sub(1);
                let mut edges: Vec<_> = (0..2 * count).map(|_| edge()).collect();
                edges.sort_unstable();
                Self::Islands(edges.as_chunks().0.to_vec())
            }
            _ => Self::Scattered { widest: a },
        }
    }

    /// Up to `count` ranges, for the query whose own key is `own`.
    fn ranges(
        &self,
        of: &CaseSequence,
        own: usize,
        count: usize,
        rng: &mut Rng,
    ) -> Vec<[usize; 2]> {
        let mut ranges = match *self {
            Self::Scattered { widest } => {
                let given = rng.usize(..=2 * count).min(count);
                let range = |_| {
                    let start = rng.usize(..=of.seq_len + 1);
                    match rng.u8(..12) {
                        0 => [start, start / 2],
                        1 => [start, i32::MAX as usize],
                        _ => [start, start + rng.usize(..=widest)],
                    }
                };
                (0..given).map(range).collect()
            }
            Self::FirstKeysAndWindow { first, window } => {
                vec![[(own + 1).saturating_sub(window), own + 1], [0, first]]
            }
            Self::Spans { len } if own / len % 2 == 1 => vec![[0, (own / len + 1) * len]],
            Self::Spans { .. } => vec![[0, own + 1]],
            Self::Tree => {
                let context = of.seq_len.saturating_sub(of.query_len).min(own);
                let ancestors = std::iter::repeat_with(|| rng.usize(context..=own)).take(count);
                let drafts = [own].into_iter().chain(ancestors).map(|key| [key, key + 1]);
                [[0, context]].into_iter().chain(drafts).collect()
            }
            Self::Islands(ref ranges) => ranges.clone(),
        };
        ranges.resize(count, [0, 0]);
        rng.shuffle(&mut ranges);
        ranges
    }
}

impl Case {
    /// `[tokens, count, 2]`.
    pub(crate) fn draw_key_ranges(&self, count: usize, rng: &mut Rng) -> Result<HostTensor> {
        let mut bounds = Vec::new();
        for sequence in &self.sequences {
            let pattern = Pattern::draw(sequence.seq_len, count, rng);
            for query in 0..sequence.query_len {
                let ranges = pattern.ranges(sequence, own_key(sequence, query), count, rng);
                bounds.extend(ranges.as_flattened().iter().map(|&bound| bound as i32));
            }
        }
        HostTensor::from_i32(&[self.q.shape()[0], count, 2], &bounds)
    }

    /// `[tokens, heads, entries]`: entries in no order, some of them repeated, among others that must
    /// be skipped. Some lists are padded with their last entry, as vLLM pads them.
    pub(crate) fn draw_key_lists(
        &self,
        KeyLists { entries, index_block, .. }: KeyLists,
        heads: usize,
        rng: &mut Rng,
    ) -> Result<HostTensor> {
        let mut lists = Vec::new();
        for sequence in &self.sequences {
            let mut blocks: Vec<_> = (0..sequence.seq_len.div_ceil(index_block) as i32).collect();
            let wild = wild_entries(blocks.len(), index_block);
            for _ in 0..sequence.query_len * heads {
                let wild_in_eight = [0, 0, 0, 1, 1, 2, 4, 8][rng.usize(..8)];
                let repeats_in_eight = [0, 0, 1, 4][rng.usize(..4)];
                let (first, mut unused) = (lists.len(), &mut blocks[..]);
                for _ in 0..entries {
                    if unused.is_empty() || rng.u8(..8) < wild_in_eight {
                        lists.push(wild[rng.usize(..wild.len())]);
                    } else if lists.len() > first && rng.u8(..8) < repeats_in_eight {
                        lists.push(lists[rng.usize(first..lists.len())]);
                    } else {
                        unused.swap(0, rng.usize(..unused.len()));
                        lists.push(unused[0]);
                        unused = &mut unused[1..];
                    }
                }
                rng.shuffle(&mut lists[first..]);
                if entries > 0 && rng.u8(..6) == 0 {
                    let last = rng.usize(first..lists.len());
                    let entry = lists[last];
                    lists[last..].fill(entry);
                }
            }
        }
        HostTensor::from_i32(&[self.q.shape()[0], heads, entries], &lists)
    }
}

/// Entries that name no key, though some would if their product with the block wrapped round.
fn wild_entries(blocks: usize, index_block: usize) -> Vec<i32> {
    let wraps = |bits: u32| (1u64 << bits).div_ceil(index_block as u64);
    let beyond = [blocks as u64, blocks as u64 + 1, 1 << 16, wraps(31), wraps(32), wraps(32) + 1];
    let beyond = beyond.into_iter().filter(|&entry| entry >= blocks as u64);
    let beyond = beyond.filter_map(|entry| i32::try_from(entry).ok());
    [-1, -1, -2, i32::MIN, i32::MIN + 1, i32::MAX].into_iter().chain(beyond).collect()
}
