//! The rows of the report's table, and which of them a case exercises.

use heedful::{DType, Feature, KvFormat, KvLayout, Mask, Spec};
use strum::VariantArray;

use crate::{
    CaseSequence, Check, Recipe, Staging, Values,
    strategies::{SWITCHES, feature_of},
};

pub(super) struct Trait {
    pub name: String,
    /// What a device must claim for the row to be drawn.
    pub needs: Option<Feature>,
    has: bool,
}

/// Every row, in the table's order.
pub(super) fn all() -> Vec<Trait> {
    rows(&Recipe::new(Spec::new(1, 1, 1, DType::F32), Mask::full(), Vec::new()))
}

/// The names of the rows that `recipe` has.
pub(super) fn of(recipe: &Recipe) -> Vec<String> {
    rows(recipe).into_iter().filter(|row| row.has).map(|row| row.name).collect()
}

pub(super) fn staging_row(staging: Staging) -> String {
    format!("staging: {staging}")
}

pub(super) fn check_row(check: Check) -> String {
    format!("check: {check}")
}

fn rows(recipe: &Recipe) -> Vec<Trait> {
    let row = |name: String, needs, has| Trait { name, needs, has };
    let for_all = of_any_call(recipe).into_iter().map(|(name, has)| row(name.into(), None, has));
    let claimed = of_claimed_features(recipe).into_iter();
    let claimed = claimed.map(|(name, needs, has)| row(name.into(), Some(needs), has));
    let values = Values::VARIANTS.iter().map(|&v| row(v.to_string(), None, recipe.values == v));
    let stagings = Staging::VARIANTS.iter().map(|&staging| {
        let needs = (staging == Staging::FarPages).then_some(Feature::Paged);
        row(staging_row(staging), needs, recipe.staging.contains(&staging))
    });
    let checks = Check::VARIANTS.iter();
    let checks = checks.map(|&it| row(check_row(it), it.needs(), recipe.check == Some(it)));
    let sizes = of_real_sizes(recipe);
    let any_size = row("real sizes".into(), None, sizes.iter().any(|&(.., has)| has));
    let sizes = sizes.into_iter().map(|(name, needs, has)| row(name.into(), needs, has));
    let of_the_call = for_all.chain(claimed).chain([any_size]).chain(sizes);
    of_the_call.chain(values).chain(stagings).chain(checks).collect()
}

fn of_any_call(Recipe { spec, mask, sequences, .. }: &Recipe) -> Vec<(&'static str, bool)> {
    let any = |has: fn(&CaseSequence) -> bool| sequences.iter().any(has);
    let (decodes, prefills) = (any(|s| s.query_len == 1), any(|s| s.query_len > 1));
    vec![
        ("f32", spec.dtype == DType::F32),
        ("f16", spec.dtype == DType::F16),
        ("bf16", spec.dtype == DType::BF16),
        ("K's type differs from Q's", spec.k_dtype != spec.dtype),
        ("V's type differs from K's", spec.v_dtype != spec.k_dtype),
        ("grouped heads", spec.q_heads > spec.kv_heads),
        ("8 KV heads or more", spec.kv_heads >= 8),
        ("V's head size differs", spec.v_head_dim != spec.head_dim),
        ("odd head size", (spec.head_dim | spec.v_head_dim) % 2 == 1),
        ("head size 256", spec.head_dim == 256 || spec.v_head_dim == 256),
        ("head size over 256", spec.head_dim.max(spec.v_head_dim) > 256),
        ("no cache", spec.page_size.is_none()),
        ("decode", decodes),
        ("prefill", prefills),
        ("prefill on a prefix", any(|s| s.query_len > 1 && s.seq_len > s.query_len)),
        ("mixed step", decodes && prefills),
        ("over 1,024 keys", any(|s| s.query_len > 0 && s.seq_len > 1024)),
        ("no queries or no keys", sequences.is_empty() || any(|s| s.query_len * s.seq_len == 0)),
        ("query offsets", any(|s| s.q_offset.is_some())),
        ("key offsets", any(|s| s.k_offset != 0)),
        ("causal", mask.causal),
        ("bidirectional", !mask.causal),
        ("left window", mask.window_left.is_some()),
        ("right window", mask.window_right.is_some() && !mask.causal),
        ("chunks", mask.chunk.is_some()),
    ]
}

fn of_claimed_features(recipe: &Recipe) -> Vec<(&'static str, Feature, bool)> {
    use Feature::*;
    let spec = &recipe.spec;
    let uses = |feature| spec.features().any(|used| used == feature);
    let plain = |name, feature| (name, feature, uses(feature));
    let stores = |dtype| spec.k_dtype == dtype || spec.v_dtype == dtype;
    let is_grouped = |format| matches!(format, KvFormat::Scaled { groups: 2.. });
    let blocks = KvFormat::BLOCKS.iter().map(|&format| feature_of(format));
    [
        ("token-major pages", Paged, uses(Paged) && recipe.kv_layout == KvLayout::TokenMajor),
        ("head-major pages", Paged, uses(Paged) && recipe.kv_layout == KvLayout::HeadMajor),
        ("shared pages", Paged, shares_pages(recipe)),
        ("mask that hides tiles", Mask, spec.mask && recipe.hides_tiles),
        ("bias that hides tiles", Bias, spec.bias && recipe.hides_tiles),
        plain("key ranges", KeyRanges),
        plain("key lists", KeyLists),
        ("key lists by block", KeyLists, spec.key_lists.is_some_and(|l| l.index_block > 1)),
        ("fp8 e4m3 keys or values", Fp8, stores(DType::F8E4M3)),
        ("fp8 e5m2 keys or values", Fp8, stores(DType::F8E5M2)),
        plain("i8", Int8),
        plain("scale tensors", Scales),
        ("scales in groups", Scales, is_grouped(spec.k_format) || is_grouped(spec.v_format)),
        ("broadcast scales", Scales, uses(Scales) && recipe.broadcasts_scales),
    ]
    .into_iter()
    .chain(blocks.map(|feature| plain(feature.name(), feature)))
    .chain(SWITCHES.map(|(name, feature, _)| plain(name, feature)))
    .collect()
}

/// Sizes that are beyond the budget of an ordinary case.
fn of_real_sizes(recipe: &Recipe) -> Vec<(&'static str, Option<Feature>, bool)> {
    let Recipe { mask, sequences, .. } = recipe;
    let keys = sequences.iter().map(|s| s.seq_len).max().unwrap_or(0);
    let tokens: usize = sequences.iter().map(|s| s.query_len).sum();
    let mut local = [mask.window_left, mask.chunk].into_iter().flatten();
    let is_long = |sequence: &&CaseSequence| sequence.seq_len > 1024;
    let long_prefixes = shares_pages(recipe) && sequences.iter().filter(is_long).count() > 8;
    vec![
        ("dozens of sequences", None, sequences.len() >= 24),
        ("thousands of tokens", None, tokens >= 2000),
        ("over 8,192 keys", None, keys > 8192),
        ("over 65,536 keys", None, keys > 65_536),
        ("window of 4,096 or more", None, local.any(|size| (4095..keys).contains(&size))),
        ("page ids past 65,535", Some(Feature::Paged), recipe.first_page > 0),
        ("long shared prefixes", Some(Feature::Paged), long_prefixes),
    ]
}

fn shares_pages(recipe: &Recipe) -> bool {
    recipe.spec.page_size.is_some() && recipe.shares_pages && recipe.sequences.len() > 1
}
