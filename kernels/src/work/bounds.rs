//! The most work that a bucket can hold, for a device whose grids and buffers never change.
//!
//! A sequence whose `k` keys are cut every `len` has `x = (k - 1) / len` *cuts*, and at most
//! `x + 2` splits, since both its ends may be short. Sharing adds nothing, as long as a shared tile
//! is no smaller than any other. All of this holds for [`Joins::InOrder`](super::Joins::InOrder).

use super::Policy;
use crate::{Bucket, Phase, Spec};

/// Upper bounds for one kernel and one KV head. They saturate.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Bounds {
    pub items: usize,
    pub partials: usize,
    /// The sum of the items' keys.
    pub keys: usize,
}

/// Tiles or rows: how many there are in all, in one sequence that may be split, and in a tile.
struct Units {
    total: u128,
    of_a_sequence: u128,
    of_a_tile: u128,
}

impl Policy {
    /// The bounds on the sequences that `phase` serves. Only its own part of the policy counts.
    pub fn bounds(&self, spec: &Spec, bucket: &Bucket, phase: Phase) -> Bounds {
        let Some(bucket) = self.part_of(spec, bucket, phase) else { return Bounds::default() };
        let kernel = self.kernel(phase);
        let [seqs, tokens, query_len, group, tile_rows] =
            [bucket.seqs, bucket.tokens, bucket.query_len, spec.group_size(), kernel.rows]
                .map(wide);
        let (shortest, longest) =
            (wide(*kernel.split_keys.start()), wide(*kernel.split_keys.end()));

        let (keys, cuts, tiles, sequence_tiles) = match spec.key_lists {
            Some(lists) => {
                let (places, tiles) =
                    (wide(lists.entries * lists.index_block), group.div_ceil(tile_rows));
                let cuts = seqs * (places.saturating_sub(1) / shortest);
                (seqs * places, cuts, tokens * tiles, query_len * tiles)
            }
            None => {
                let (keys, most) = (wide(bucket.keys), (query_len * group).div_ceil(tile_rows));
                let tiles = (tokens * group + seqs * (tile_rows - 1)) / tile_rows;
                (keys, keys.saturating_sub(1) / shortest, tiles.min(seqs * most), most)
            }
        };
        // With this many tiles a sequence has all the items that it wants.
        let enough = wide(kernel.items_wanted.div_ceil(spec.kv_heads));
        let split_tiles = match kernel.joins_within_item {
            true => sequence_tiles.min(enough.saturating_sub(1)),
            false => sequence_tiles,
        };
        // The sum of each sequence's units times its cuts, and the units that are split at all.
        let extra = |Units { total, of_a_sequence, of_a_tile }| {
            // A sequence's share is below both `wanted` and `units * cuts`, and so their geometric mean.
            let wanted = enough * of_a_tile;
            let chosen = (seqs * wanted).min((wanted * total * cuts).isqrt());
            let by_rows = keys.checked_div(wide(kernel.keys_per_row)).unwrap_or(u128::MAX);
            let cut =
                (of_a_sequence * cuts).min(chosen + of_a_sequence * keys / longest).min(by_rows);
            // An invariant sequence is split wherever it crosses a boundary, however short it is.
            (cut, total.min(if spec.invariant { seqs * of_a_sequence } else { cut }))
        };
        let (cut_tiles, split_tiles_in_all) =
            extra(Units { total: tiles, of_a_sequence: split_tiles, of_a_tile: 1 });
        let of_a_sequence = (query_len * group).min(split_tiles * tile_rows);
        let (cut_rows, split_rows) =
            extra(Units { total: tokens * group, of_a_sequence, of_a_tile: tile_rows });
        Bounds {
            items: narrow(tiles + cut_tiles + split_tiles_in_all),
            partials: narrow(cut_rows + 2 * split_rows),
            keys: narrow(sequence_tiles * keys),
        }
    }

    /// The most partial results of both kernels together.
    pub fn most_partials(&self, spec: &Spec, bucket: &Bucket) -> usize {
        let [prefill, decode] =
            [Phase::Prefill, Phase::Decode].map(|phase| self.bounds(spec, bucket, phase).partials);
        // The two share the bucket's keys.
        let keys_per_row = self.prefill.keys_per_row.min(self.decode.keys_per_row);
        let cut = bucket.keys.checked_div(keys_per_row).filter(|_| spec.key_lists.is_none());
        let shared = cut.map(|cut| cut.saturating_add(2 * bucket.tokens * spec.group_size()));
        prefill.saturating_add(decode).min(shared.unwrap_or(usize::MAX))
    }

    /// The sequences and tokens of `bucket` that `phase` may be given, unless there are none.
    fn part_of(&self, spec: &Spec, bucket: &Bucket, phase: Phase) -> Option<Bucket> {
        let most_decoded = match (self.most_decode_rows / spec.group_size(), spec.key_lists) {
            (1.., Some(_)) => bucket.tokens,
            (tokens, _) => tokens,
        };
        let (fewest, most) = match phase {
            Phase::Decode => (1, bucket.query_len.min(most_decoded)),
            Phase::Prefill => (most_decoded + 1, bucket.query_len),
        };
        let (seqs, query_len) = (bucket.seqs.min(bucket.tokens / fewest), most.min(bucket.tokens));
        let tokens = bucket.tokens.min(seqs.saturating_mul(query_len));
        (seqs > 0 && fewest <= query_len).then(|| Bucket::new(seqs, tokens, query_len, bucket.keys))
    }
}

fn wide(count: usize) -> u128 {
    count as u128
}

fn narrow(count: u128) -> usize {
    count.try_into().unwrap_or(usize::MAX)
}
