//! The keys that each token of a workload sees, and the operations and bytes that follow from them.

use std::ops::Range;

use heedful::{KeyLists, Spec};

use super::work::{AttentionWork, Placed};
use crate::{key_bytes, noise};

/// Sorted ranges of keys that do not overlap.
type Keys = Vec<Range<usize>>;

impl AttentionWork {
    /// The useful floating-point operations of one layer: both products, over visible keys alone.
    pub fn operations(&self) -> u64 {
        let Spec { q_heads, head_dim, v_head_dim, .. } = self.spec();
        let of_list = |list| self.placed().flat_map(move |seq| self.seen_by_each(seq, list));
        let pairs = count((0..self.lists_per_token()).flat_map(of_list));
        (pairs * (2 * q_heads / self.lists_per_token() * (head_dim + v_head_dim)) as u128) as u64
    }

    /// The bytes that one layer must touch once: Q, the output, and whatever is visible.
    ///
    /// A key that several sequences share counts once, and so does V where it is a part of K.
    pub fn bytes(&self) -> u64 {
        let mut keys = 0;
        for list in 0..self.lists_per_token() {
            let mut shared = Keys::new();
            for seq in self.placed() {
                let seen = union(self.seen_by_each(seq, list));
                keys += count(cut(&seen, self.shared_prefix..usize::MAX));
                shared.extend(cut(&seen, 0..self.shared_prefix));
            }
            keys += count(union(shared));
        }
        let kv = keys * (key_bytes(&self.spec(), self.latent) / self.lists_per_token()) as u128;
        // A mask or bias has to be read even where it hides everything.
        let per_pair = count(self.within_mask()) * self.bytes_per_pair();
        (self.query_bytes() + kv + per_pair + self.list_bytes()) as u64
    }

    /// A quick bound on the pairs of a query and a visible key.
    pub fn most_pairs(&self) -> u128 {
        let listed =
            self.spec().key_lists.map_or(usize::MAX, |lists| lists.entries * lists.index_block);
        self.within_mask().map(|keys| keys.len().min(listed) as u128).sum()
    }

    /// Whether anything but the plan's mask decides which keys are visible.
    pub fn is_sparse(&self) -> bool {
        let has_blocks = self.mask.block().or(self.bias.block()).is_some();
        has_blocks || self.key_ranges.is_some() || self.spec().key_lists.is_some()
    }

    /// The keys that a sequence's token sees through one of its key lists. A random mask tensor
    /// is not taken into account, since it hides no whole tile.
    pub fn seen(&self, seq: Placed, token: usize, list: usize) -> Keys {
        let mut window = seq.visible_keys(&self.plan_mask(), token);
        for size in self.mask.block().into_iter().chain(self.bias.block()) {
            window = overlap(&window, &seq.diagonal_block(token, size));
        }
        let ranges = match &self.ranges {
            Some(all) => {
                let widen = |keys: &Range<u32>| keys.start as usize..keys.end as usize;
                let own = Vec::from_iter(all.of_query(seq.first_token + token).iter().map(widen));
                cut(&own, window).collect()
            }
            None => vec![window],
        };
        let Some(lists) = self.spec().key_lists else { return ranges };
        let entries = self.key_list(lists, seq, token, list).into_iter();
        let block = |entry| entry * lists.index_block..(entry + 1) * lists.index_block;
        let listed = union(entries.map(block));
        ranges.into_iter().flat_map(|range| cut(&listed, range)).collect()
    }

    /// The entries of one of a token's key lists, chosen from all that its mask shows.
    pub fn key_list(&self, size: KeyLists, seq: Placed, token: usize, list: usize) -> Vec<usize> {
        let seed = (seq.first_token + token) * self.lists_per_token() + list;
        noise::key_list(size, seq.visible_keys(&self.plan_mask(), token), seed as u64)
    }

    pub fn query_bytes(&self) -> u128 {
        let Spec { q_heads, head_dim, v_head_dim, dtype, .. } = self.spec();
        self.tokens() as u128 * (q_heads * (head_dim + v_head_dim) * dtype.size()) as u128
    }

    pub fn list_bytes(&self) -> u128 {
        let entries = self.spec().key_lists.map_or(0, |lists| lists.entries);
        (self.tokens() * self.lists_per_token()) as u128 * (entries * size_of::<i32>()) as u128
    }

    pub fn bytes_per_pair(&self) -> u128 {
        u128::from(self.spec().mask) + 4 * u128::from(self.spec().bias)
    }

    fn seen_by_each(&self, seq: Placed, list: usize) -> impl Iterator<Item = Range<usize>> {
        (0..seq.tokens).flat_map(move |token| self.seen(seq, token, list))
    }

    /// For each token, the keys that the plan's mask shows.
    pub fn within_mask(&self) -> impl Iterator<Item = Range<usize>> {
        let each = self.placed().flat_map(|seq| (0..seq.tokens).map(move |token| (seq, token)));
        each.map(|(seq, token)| seq.visible_keys(&self.plan_mask(), token))
    }
}

fn overlap(a: &Range<usize>, b: &Range<usize>) -> Range<usize> {
    a.start.max(b.start)..a.end.min(b.end)
}

/// The parts of `keys` that lie in `window`.
fn cut(keys: &[Range<usize>], window: Range<usize>) -> impl Iterator<Item = Range<usize>> {
    keys.iter().map(move |range| overlap(range, &window)).filter(|range| !range.is_empty())
}

/// Merges as it goes, since a prompt's key lists may have far more entries than it has keys.
fn union(ranges: impl IntoIterator<Item = Range<usize>>) -> Keys {
    let (mut ranges, mut keys) = (ranges.into_iter().peekable(), Keys::new());
    while ranges.peek().is_some() {
        keys.extend(ranges.by_ref().take(keys.len().max(1 << 16)));
        keys = merged(keys);
    }
    keys
}

fn merged(mut keys: Keys) -> Keys {
    keys.retain(|range| !range.is_empty());
    keys.sort_unstable_by_key(|range| range.start);
    keys.dedup_by(|next, last| {
        let touches = next.start <= last.end;
        if touches {
            last.end = last.end.max(next.end);
        }
        touches
    });
    keys
}

fn count(keys: impl IntoIterator<Item = Range<usize>>) -> u128 {
    keys.into_iter().map(|range| range.len() as u128).sum()
}
