//! Proptest strategies that aim at the edges of tiles, pages, windows, chunks and key splits.
//!
//! ```
//! use heedful_conformance::strategies;
//! use proptest::prelude::*;
//!
//! let runtime = heedful::Runtime::cpu()?;
//! let recipes = strategies::specs_with(runtime.features()).prop_flat_map(strategies::recipes);
//! proptest!(ProptestConfig::with_cases(4), |(recipe in recipes)| {
//!     recipe.case()?.verify(&runtime)?;
//! });
//! # Ok::<(), heedful::Error>(())
//! ```

mod batches;

use std::collections::BTreeSet;

pub use batches::batches;
use heedful::{DType, Feature, KvFormat, KvLayout, Mask, Spec};
use proptest::{bool::weighted, option, prelude::*, sample::select};
use strum::VariantArray;

use crate::{Check, Recipe, Staging, Values, recipe::can_be_latent};

/// The field of a spec that turns an option on.
pub(crate) type Switch = fn(&mut Spec) -> &mut bool;

/// The options that are just on or off, each with its row in a report. The suite draws, counts and
/// shrinks whatever is here.
pub(crate) const SWITCHES: [(&str, Feature, Switch); 6] = [
    ("softcap", Feature::Softcap, |spec| &mut spec.softcap),
    ("sinks", Feature::Sinks, |spec| &mut spec.sinks),
    ("ALiBi", Feature::Alibi, |spec| &mut spec.alibi),
    ("mask tensor", Feature::Mask, |spec| &mut spec.mask),
    ("bias", Feature::Bias, |spec| &mut spec.bias),
    ("invariant", Feature::Invariant, |spec| &mut spec.invariant),
];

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

/// Any types, groups and page size, and any head size that all of Heedful's devices take.
fn plain_specs() -> impl Strategy<Value = Spec> {
    let heads =
        (select(&[1, 1, 1, 2, 2, 2, 3, 4, 8][..]), select(&[1, 1, 2, 3, 4, 5, 7, 8, 16, 33][..]));
    let dim = || {
        prop_oneof![
            4 => select(&[16, 32, 64, 64, 80, 96, 128, 128, 256][..]),
            3 => 1..=40usize,
            1 => boundaries(576, &[192]).prop_map(|dim| dim.max(1)),
        ]
    };
    let dims = (dim(), option::weighted(0.3, dim()));
    let stored = |probability| option::weighted(probability, select(DType::FLOATS));
    let dtypes = (select(&[DType::F32, DType::F16, DType::BF16][..]), stored(0.4), stored(0.15));
    let page_size = option::weighted(0.6, select(&[16, 16, 1, 2, 3, 7, 32, 48, 64, 128, 256][..]));
    (heads, dims, dtypes, page_size).prop_map(
        |((kv_heads, group), (dim, v_dim), (dtype, k_dtype, v_dtype), page_size)| Spec {
            v_head_dim: v_dim.unwrap_or(dim),
            k_dtype: k_dtype.unwrap_or(dtype),
            v_dtype: v_dtype.or(k_dtype).unwrap_or(dtype),
            page_size,
            ..Spec::new(kv_heads * group, kv_heads, dim, dtype)
        },
    )
}

/// Kinds of layer, with any of [`Feature::BASELINE`] and of `features` together.
pub fn specs_with(features: &[Feature]) -> impl Strategy<Value = Spec> + use<> {
    let ranges = option::weighted(0.25, select(&[1, 1, 2, 2, 3, 5, 9][..]));
    let entries = select(&[1, 3, 8, 16, 24, 33, 70, 130, 300, 600][..]);
    let lists = option::weighted(0.25, (entries, select(&[1, 1, 1, 2, 3, 16, 24, 64, 128][..])));
    // The first stands in for a list of none, and is then dropped below as any unknown feature is.
    let mut blocks = KvFormat::BLOCKS.to_vec();
    blocks.retain(|&it| it == KvFormat::BLOCKS[0] || features.contains(&feature_of(it)));
    let storage = || {
        let groups = select(&[1, 1, 2, 4, 8][..]).prop_map(|groups| KvFormat::Scaled { groups });
        prop_oneof![
            6 => select(blocks.clone()).prop_map(|format| (format, DType::U8)),
            1 => Just((KvFormat::Elements, DType::I8)),
            6 => (groups, select(&[DType::I8, DType::I8, DType::F8E4M3, DType::F8E5M2][..])),
        ]
    };
    let stored = prop_oneof![
        6 => Just([None; 2]),
        3 => storage().prop_map(|both| [Some(both); 2]),
        2 => [option::weighted(0.7, storage()), option::weighted(0.7, storage())],
    ];
    let known = [features, Feature::BASELINE].concat();
    let drawn = (plain_specs(), [weighted(0.2); SWITCHES.len()], ranges, lists, stored);
    drawn.prop_map(move |(mut spec, switches, ranges, lists, [k, v])| {
        for ((_, feature, switch), is_on) in SWITCHES.into_iter().zip(switches) {
            *switch(&mut spec) = is_on && known.contains(&feature);
        }
        let options: [&dyn Fn(Spec) -> Spec; 4] = [
            &|spec| ranges.map_or(spec, |count| spec.with_key_ranges(count)),
            &|spec| lists.map_or(spec, |(entries, block)| spec.with_key_lists(entries, block)),
            &|spec| {
                let Some((k_format, k_dtype)) = k else { return spec };
                let head_dim = in_whole_groups(spec.head_dim, k_format);
                Spec { k_format, k_dtype, head_dim, ..spec }
            },
            &|spec| {
                let Some((v_format, v_dtype)) = v else { return spec };
                let v_head_dim = in_whole_groups(spec.v_head_dim, v_format);
                Spec { v_format, v_dtype, v_head_dim, ..spec }
            },
        ];
        let is_known = |spec: &Spec| spec.features().all(|feature| known.contains(&feature));
        options.iter().fold(spec, |spec, with| Some(with(spec)).filter(is_known).unwrap_or(spec))
    })
}

/// What a device claims to take a block format.
pub(crate) fn feature_of(blocks: KvFormat) -> Feature {
    let spec = Spec::new(1, 1, KvFormat::BLOCK_LEN, DType::F32).with_kv_format(blocks);
    spec.features().next().expect("each block format has a feature")
}

/// The largest head size is a multiple of every unit here, so rounding up never passes it.
fn in_whole_groups(dim: usize, format: KvFormat) -> usize {
    dim.next_multiple_of(match format {
        KvFormat::Elements => 1,
        KvFormat::Scaled { groups } => groups,
        _ => KvFormat::BLOCK_LEN,
    })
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

/// Everything else that makes a case for one spec. All use [`Staging::RoomyBucket`], so that a
/// device compiles few programs however many are drawn.
pub fn recipes(spec: Spec) -> impl Strategy<Value = Recipe> {
    let batch = masks().prop_flat_map(move |mask| (Just(mask), batches(spec, mask)));
    // A device may round quantized keys and values to Q's type. That is within the tolerance, but
    // not for scores near 100, and it is not exact.
    let [exact_k, exact_v] = [spec.k_format, spec.v_format].map(|f| f == KvFormat::Elements);
    let values = prop_oneof![
        4 => Just(Values::Random),
        3 => Just(Values::Scaled),
        1 => Just(if exact_k { Values::FarScores } else { Values::Random }),
        1 => Just(Values::NanQuery),
        4 => Just(Values::Probe),
    ];
    let paged = spec.page_size.is_some();
    let is_scaled = spec.features().any(|feature| feature == Feature::Scales);
    let layouts = (any::<bool>(), weighted(0.3), weighted(0.4), weighted(0.4));
    let seed = any::<u64>().no_shrink();
    (batch, values, checks(spec), stagings(spec), layouts, seed).prop_map(
        move |((mask, sequences), values, check, staging, layouts, seed)| {
            let (head_major, shares, tiles, broadcasts) = layouts;
            let kv_layout =
                if paged && head_major { KvLayout::HeadMajor } else { KvLayout::TokenMajor };
            Recipe {
                kv_layout,
                shares_pages: paged && shares,
                hides_tiles: (spec.mask || spec.bias) && tiles,
                broadcasts_scales: is_scaled && broadcasts,
                check: if values == Values::Probe && exact_v { Some(Check::Exact) } else { check },
                values,
                staging,
                seed,
                ..Recipe::new(spec, mask, sequences)
            }
        },
    )
}

/// Any check that applies, and more often those that only a spec like this one can have.
fn checks(spec: Spec) -> impl Strategy<Value = Option<Check>> {
    let quantized = usize::from([spec.k_format, spec.v_format] != [KvFormat::Elements; 2]);
    let hides_by_tensor = spec.mask || spec.bias || spec.key_lists.is_some();
    let weight = |check: Check| match check {
        Check::Exact => 0,
        _ if !check.suits(&spec) => 0,
        Check::Append => 1 + 2 * quantized,
        Check::Cuts => 6,
        Check::HiddenKeys => 2 + 2 * usize::from(hides_by_tensor || spec.key_ranges.is_some()),
        _ => 1,
    };
    let checks =
        Check::VARIANTS.iter().flat_map(|&check| std::iter::repeat_n(check, weight(check)));
    option::weighted(0.9, select(checks.collect::<Vec<_>>()))
}

fn stagings(spec: Spec) -> impl Strategy<Value = BTreeSet<Staging>> {
    use Staging::*;
    let one_of =
        |probability, choices: Vec<Staging>| option::weighted(probability, select(choices));
    let sharing = if can_be_latent(&spec) {
        vec![Fused, Latent, HeadsFirst]
    } else {
        vec![Fused, HeadsFirst]
    };
    let choices = [
        one_of(0.45, vec![PaddedLeft, PaddedRight, Scattered]),
        one_of(0.5, sharing),
        one_of(0.35, vec![Strided, OddStrides]),
        one_of(0.25, vec![Misaligned]),
        one_of(0.2, vec![Broadcast]),
        one_of(0.08, vec![NoLse]),
    ];
    choices.prop_map(move |chosen| {
        let applies = |&staging: &Staging| staging != Broadcast || spec.mask || spec.bias;
        chosen.into_iter().flatten().filter(applies).chain([RoomyBucket]).collect()
    })
}
