//! Draws the lengths and positions of a batch, within a budget of work.

use heedful::{Mask, Spec};
use proptest::{bool::weighted, collection::vec, option, prelude::*, sample::select};

use super::boundaries;
use crate::{
    CaseSequence,
    staging::{ROOMY_KEYS, ROOMY_SEQS, ROOMY_TOKENS},
};

/// Multiply-adds in a usual case. One in eight may have four times as many, or sixteen times if it
/// is a single sequence.
const WORK: usize = 1 << 22;

/// Elements of K and V in a usual case, which take as long to make as several multiply-adds each.
const KV_ELEMENTS: usize = 1 << 20;

/// Batches for one spec and mask: decode, prefill, cached prefixes, cross attention and mixes.
pub fn batches(spec: Spec, mask: Mask) -> impl Strategy<Value = Vec<CaseSequence>> {
    let units = [spec.page_size, mask.window_left, mask.window_right, mask.chunk];
    let units: Vec<_> = units.into_iter().flatten().collect();
    let keys = || prop_oneof![3 => boundaries(260, &units), 1 => boundaries(4100, &units)];
    let tokens = || boundaries(ROOMY_TOKENS - 1, &units);
    let decode = || (Just(1), keys());
    let any_kind = prop_oneof![
        2 => decode(),
        3 => tokens().prop_map(|tokens| (tokens, tokens)),
        2 => (tokens(), keys()).prop_map(|(tokens, cached)| (tokens, tokens + cached)),
        2 => (2..=9usize, keys()),
        1 => (tokens(), keys()),
    ];
    let edge = select(&[512, 768, 1024, 1536, 2048, 3072, 4096][..]);
    let long = (edge, 0..=2usize).prop_map(|(edge, side): (usize, _)| edge + side - 1);
    let split = (prop_oneof![2 => Just(1), 1 => 2..=9usize], long);
    let lens = prop_oneof![
        4 => vec((split, offsets()), 1..=2),
        6 => vec((decode(), offsets()), 1..=ROOMY_SEQS),
        14 => vec((any_kind.clone(), offsets()), 1..=4),
        3 => vec((any_kind, offsets()), 0..=ROOMY_SEQS),
    ];
    (lens, weighted(0.35), weighted(0.125)).prop_map(move |(drawn, with_offsets, large)| {
        let share = match (large, drawn.len()) {
            (true, 1) => 16.0,
            (true, seqs) => 4.0 / seqs as f64,
            (false, seqs) => 1.0 / seqs as f64,
        };
        let (seqs, mut room) = (drawn.len(), (ROOMY_TOKENS, ROOMY_KEYS));
        let sequence = |(seq, (lens, (k_offset, shift))): (usize, (_, (i64, Option<i64>)))| {
            let later = seqs - 1 - seq;
            let (tokens, keys) = fit(&spec, lens, share, (room.0 - later, room.1 - later));
            room = (room.0 - tokens, room.1 - keys);
            let mut sequence = CaseSequence::new(tokens, keys);
            if with_offsets {
                (sequence.k_offset, sequence.q_offset) = (k_offset, shift.map(|by| k_offset + by));
            }
            sequence
        };
        drawn.into_iter().enumerate().map(sequence).collect()
    })
}

/// A key offset, and perhaps how far past it the first query stands. Some overflow 32 bits.
fn offsets() -> impl Strategy<Value = (i64, Option<i64>)> + Clone {
    let k_offset = prop_oneof![
        3 => Just(0),
        4 => -40..300i64,
        1 => select(&[(1 << 31) - 5, (1 << 32) - 3, 1 << 59, -(1 << 40)][..]),
    ];
    let shift =
        prop_oneof![2 => Just(0), 6 => -20..150i64, 1 => select(&[1 << 32, -(1 << 32)][..])];
    (k_offset, option::weighted(0.5, shift))
}

/// Halves lengths until they fit a share of the budget. One past an edge stays one past an edge.
fn fit(spec: &Spec, lens: (usize, usize), share: f64, room: (usize, usize)) -> (usize, usize) {
    let dims = spec.head_dim + spec.v_head_dim;
    let budget = |whole: usize| (whole as f64 * share) as usize;
    let most_keys =
        (budget(KV_ELEMENTS).min(4 * KV_ELEMENTS) / (spec.kv_heads * dims)).clamp(1, room.1);
    // A score costs about as much as 16 multiply-adds, whatever the head size.
    let most_pairs = (budget(WORK) / (spec.q_heads * (dims + 16))).max(1);
    let (mut tokens, mut keys) = lens;
    while tokens > room.0 || keys > most_keys || tokens * keys > most_pairs {
        let square = tokens == keys;
        let keys_must = keys > most_keys || (tokens <= room.0 && tokens <= 3 && keys > 1);
        if square || !keys_must {
            tokens = tokens.div_ceil(2);
        }
        if square || keys_must {
            keys = keys.div_ceil(2);
        }
    }
    (tokens, keys)
}
