//! The keys that each token of a workload sees, and the operations and bytes that follow from them.

use std::ops::Range;

use heedful::{KeyLists, Spec};

use super::{Placed, Workload};
use crate::{key_bytes, noise};

/// Sorted ranges of keys that do not overlap.
type Keys = Vec<Range<usize>>;

impl Workload {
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
    pub(crate) fn most_pairs(&self) -> u128 {
        let listed =
            self.spec().key_lists.map_or(usize::MAX, |lists| lists.entries * lists.index_block);
        self.within_mask().map(|keys| keys.len().min(listed) as u128).sum()
    }

    /// Whether anything but the plan's mask decides which keys are visible.
    pub(crate) fn is_sparse(&self) -> bool {
        let has_blocks = self.mask.block().or(self.bias.block()).is_some();
        has_blocks || self.key_ranges.is_some() || self.spec().key_lists.is_some()
    }

    /// The keys that a sequence's token sees through one of its key lists. A random mask tensor
    /// is not taken into account, since it hides no whole tile.
    pub(in crate::speed) fn seen(&self, seq: Placed, token: usize, list: usize) -> Keys {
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
    pub(in crate::speed) fn key_list(
        &self,
        size: KeyLists,
        seq: Placed,
        token: usize,
        list: usize,
    ) -> Vec<usize> {
        let seed = (seq.first_token + token) * self.lists_per_token() + list;
        noise::key_list(size, seq.visible_keys(&self.plan_mask(), token), seed as u64)
    }

    pub(crate) fn query_bytes(&self) -> u128 {
        let Spec { q_heads, head_dim, v_head_dim, dtype, .. } = self.spec();
        self.tokens() as u128 * (q_heads * (head_dim + v_head_dim) * dtype.size()) as u128
    }

    pub(crate) fn list_bytes(&self) -> u128 {
        let entries = self.spec().key_lists.map_or(0, |lists| lists.entries);
        (self.tokens() * self.lists_per_token()) as u128 * (entries * size_of::<i32>()) as u128
    }

    pub(crate) fn bytes_per_pair(&self) -> u128 {
        u128::from(self.spec().mask) + 4 * u128::from(self.spec().bias)
    }

    fn seen_by_each(&self, seq: Placed, list: usize) -> impl Iterator<Item = Range<usize>> {
        (0..seq.tokens).flat_map(move |token| self.seen(seq, token, list))
    }

    /// For each token, the keys that the plan's mask shows.
    pub(super) fn within_mask(&self) -> impl Iterator<Item = Range<usize>> {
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

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use crate::speed::workload::tests::with;

    /// Those of 4 heads over 2, of size 8, in f16.
    const PAIR: u64 = 4 * 4 * 8;
    const TOKEN: u64 = 2 * 4 * 8 * 2;
    const KEY: u64 = 2 * 2 * 8 * 2;

    fn work(fields: Value) -> (u64, u64) {
        let workload = with(fields).unwrap();
        (workload.operations(), workload.bytes())
    }

    #[test]
    fn only_visible_keys_count_as_work() {
        for (fields, pairs, tokens, keys) in [
            (json!({"causal": true, "seqs": [[4, 4], [0, 9]]}), 10, 4, 4),
            (json!({"seqs": [[2, 5]]}), 10, 2, 5),
            (json!({"causal": true, "window_left": 2, "seqs": [[2, 100]]}), 6, 2, 4),
            (json!({"causal": true, "chunk": 4, "seqs": [[3, 10]]}), 7, 3, 6),
            (json!({"causal": true, "seqs": [[5, 2]]}), 3, 5, 2),
            (json!({"key_ranges": {"first": 2, "window": 3}, "seqs": [[2, 100]]}), 10, 2, 6),
            (json!({"key_ranges": {"parents": [-1, 0, 0]}, "seqs": [[3, 13]]}), 35, 3, 13),
            (json!({"key_ranges": [[[0, 2], [1, 3], [7, 99]]]}), 5, 1, 5),
            (json!({"page_size": 4, "shared_prefix": 8, "seqs": [[1, 9], [1, 12]]}), 21, 2, 13),
        ] {
            assert_eq!(
                work(fields.clone()),
                (pairs * PAIR, tokens * TOKEN + keys * KEY),
                "{fields}"
            );
        }
    }

    #[test]
    fn lists_and_masks_count_their_own_bytes_and_only_the_keys_that_they_show() {
        let lists = json!({"count": 3, "index_block": 4, "per_kv_head": true});
        let listed = work(json!({"key_lists": lists, "seqs": [[1, 400]]}));
        assert_eq!(listed, (12 * PAIR, TOKEN + 12 * KEY + 2 * 3 * 4));
        let too_few = work(json!({"key_lists": {"count": 20}, "causal": true, "seqs": [[2, 5]]}));
        assert_eq!(too_few, (9 * PAIR, 2 * TOKEN + 5 * KEY + 2 * 20 * 4));
        let blocks = work(json!({"mask": {"block": 2}, "seqs": [[4, 8]]}));
        assert_eq!(blocks, (8 * PAIR, 4 * TOKEN + 4 * KEY + 4 * 8));
    }

    #[test]
    fn a_key_has_the_bytes_of_its_format() {
        for (mut fields, head_bytes) in [
            (json!({"kv_dtype": "f8e4m3"}), 64 + 64),
            (json!({"k_dtype": "q8_0", "v_dtype": "q4_0"}), 2 * 34 + 2 * 18),
            (json!({"kv_dtype": "i8/f32"}), 64 + 4 + 256),
            (json!({"latent": true}), 128),
        ] {
            fields["head_dim"] = json!(64);
            assert_eq!(work(fields).1, 8 * TOKEN + 9 * 2 * head_bytes);
        }
    }
}
