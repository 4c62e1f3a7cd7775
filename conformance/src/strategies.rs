//! Proptest strategies that aim at the edges of tiles, pages, windows, chunks and key splits.
//!
//! ```
//! use heedful_conformance::strategies;
//! use proptest::prelude::*;
//!
//! let runtime = heedful::Runtime::cpu()?;
//! let recipes = strategies::specs().prop_flat_map(strategies::recipes);
//! proptest!(ProptestConfig::with_cases(4), |(recipe in recipes)| {
//!     recipe.case()?.verify(&runtime)?;
//! });
//! # Ok::<(), heedful::Error>(())
//! ```

use std::collections::BTreeSet;

use heedful::{DType, KvLayout, Mask, Spec};
use proptest::{bool::weighted, collection::vec, option, prelude::*, sample::select};

use crate::{
    CaseSequence, Check, Recipe, Staging, Values,
    staging::{ROOMY_KEYS, ROOMY_SEQS, ROOMY_TOKENS},
};

/// Multiply-adds in a usual case. One in eight may have four times as many, or sixteen times if it
/// is a single sequence.
const WORK: usize = 1 << 22;

/// Elements of K and V in a usual case, which take as long to make as several multiply-adds each.
const KV_ELEMENTS: usize = 1 << 20;

/// Numbers up to `max`: mostly on or beside a power of two, or a multiple of one of `units`.
pub fn boundaries(max: usize, units: &[usize]) -> impl Strategy<Value = usize> + use<> {
    let powers = (3..usize::BITS).map(|bit| 1 << bit).flat_map(|p: usize| [p, p + p / 2]);
    let multiples = units.iter().flat_map(|unit| [1, 2, 3].map(|n| unit.saturating_mul(n)));
    let edges: Vec<_> = [1].into_iter().chain(powers).chain(multiples).collect();
    let edges: Vec<_> = edges.into_iter().filter(|&edge| edge <= max.max(1)).collect();
    let beside = |(edge, side): (usize, usize)| edge.saturating_add(side).saturating_sub(1);
    prop_oneof![
        2 => 0..=max.min(9),
        5 => (select(edges), 0..=2usize).prop_map(beside),
        1 => 0..=max.min(300),
    ]
    .prop_map(move |number| number.min(max))
}

/// Kinds of layer: any types, groups, head sizes and page size, and any features together.
pub fn specs() -> impl Strategy<Value = Spec> {
    let heads = (select(&[1, 1, 2, 2, 3, 4][..]), select(&[1, 1, 2, 3, 4, 5, 7, 8, 16, 33][..]));
    let dim = || {
        prop_oneof![
            4 => select(&[16, 32, 64, 64, 80, 96, 128][..]),
            3 => 1..=40usize,
            1 => boundaries(576, &[192]).prop_map(|dim| dim.max(1)),
        ]
    };
    let dims = (dim(), option::weighted(0.3, dim()));
    let stored = |probability| option::weighted(probability, select(DType::FLOATS));
    let dtypes = (select(&[DType::F32, DType::F16, DType::BF16][..]), stored(0.4), stored(0.15));
    let page_size = option::weighted(0.6, select(&[16, 16, 1, 2, 3, 7, 32, 48, 64, 128, 256][..]));
    (heads, dims, dtypes, page_size, [weighted(0.2); 5]).prop_map(
        |((kv_heads, group), (dim, v_dim), (dtype, kv_dtype, v_dtype), page_size, features)| {
            let mut spec = Spec::new(kv_heads * group, kv_heads, dim, dtype)
                .with_v_head_dim(v_dim.unwrap_or(dim))
                .with_kv_dtype(kv_dtype.unwrap_or(dtype));
            (spec.v_dtype, spec.page_size) = (v_dtype.unwrap_or(spec.v_dtype), page_size);
            [spec.softcap, spec.sinks, spec.alibi, spec.mask, spec.bias] = features;
            spec
        },
    )
}

/// Causal and bidirectional masks, with any windows and chunks together.
pub fn masks() -> impl Strategy<Value = Mask> {
    let size = |probability| {
        let sizes = prop_oneof![
            12 => boundaries(130, &[]),
            3 => boundaries(1100, &[]),
            1 => select(&[u32::MAX as usize, usize::MAX][..]),
        ];
        option::weighted(probability, sizes)
    };
    (weighted(0.65), size(0.35), size(0.2), size(0.2)).prop_map(|(causal, left, right, chunk)| {
        let mut mask = Mask::full();
        (mask.causal, mask.window_left, mask.window_right) = (causal, left, right);
        mask.chunk = chunk.map(|positions| positions.max(1));
        mask
    })
}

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

/// Everything else that makes a case for one spec. All use [`Staging::RoomyBucket`], so that a
/// device compiles few programs however many are drawn.
pub fn recipes(spec: Spec) -> impl Strategy<Value = Recipe> {
    let batch = masks().prop_flat_map(move |mask| (Just(mask), batches(spec, mask)));
    let values = prop_oneof![
        4 => Just(Values::Random),
        3 => Just(Values::Scaled),
        1 => Just(Values::FarScores),
        1 => Just(Values::NanQuery),
        4 => Just(Values::Probe),
    ];
    let paged = spec.page_size.is_some();
    let applies = |check: &Check| match check {
        Check::Exact => false,
        Check::Append | Check::PageOrder => paged,
        _ => true,
    };
    let checks: Vec<_> = Check::ALL.iter().copied().filter(applies).collect();
    let check = option::weighted(0.9, select(checks));
    let cache = (any::<bool>(), weighted(0.25));
    (batch, values, check, stagings(spec), cache, any::<u64>().no_shrink()).prop_map(
        move |((mask, sequences), values, check, staging, (head_major, shares), seed)| Recipe {
            kv_layout: if paged && head_major { KvLayout::HeadMajor } else { KvLayout::TokenMajor },
            shares_pages: paged && shares,
            check: if values == Values::Probe { Some(Check::Exact) } else { check },
            values,
            staging,
            seed,
            ..Recipe::new(spec, mask, sequences)
        },
    )
}

fn stagings(spec: Spec) -> impl Strategy<Value = BTreeSet<Staging>> {
    use Staging::*;
    let one_of =
        |probability, choices: Vec<Staging>| option::weighted(probability, select(choices));
    let can_share = spec.k_dtype == spec.v_dtype && spec.v_head_dim <= spec.head_dim;
    let sharing = if can_share { vec![Fused, Latent, HeadsFirst] } else { vec![Fused, HeadsFirst] };
    let choices = [
        one_of(0.45, vec![PaddedLeft, PaddedRight, Scattered]),
        one_of(0.5, sharing),
        one_of(0.35, vec![Strided, OddStrides]),
        one_of(0.25, vec![Misaligned]),
        one_of(0.2, vec![Broadcast]),
    ];
    choices.prop_map(move |chosen| {
        let applies = |&staging: &Staging| staging != Broadcast || spec.mask || spec.bias;
        chosen.into_iter().flatten().filter(applies).chain([RoomyBucket]).collect()
    })
}
