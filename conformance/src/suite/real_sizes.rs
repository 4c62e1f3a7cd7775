//! Cases with the sizes of real models. Each is large along one axis and small along the others,
//! so that a slow device can afford them all.

use fastrand::Rng;
use heedful::{DType, KvFormat, KvLayout, Mask, Spec};

use crate::{CaseSequence, Check, Recipe, Staging, Values};

/// The most elements of K and V, and multiply-adds, that one of these may take with a user's spec.
const MAX_KV_ELEMENTS: usize = 1 << 25;
const MAX_WORK: usize = 1 << 29;

/// Every size, in f16.
pub(super) fn all(large_offsets: bool) -> Vec<Recipe> {
    let far = |check| Recipe {
        staging: [Staging::FarPages, Staging::Fused].into(),
        check: Some(check),
        ..causal(heads(4, 2, 64).paged(16), [(1, 600), (40, 90)])
    };
    let far = [far(Check::Append), far(Check::Refill)].into_iter().filter(|_| large_offsets);
    far.chain(of_dense_attention()).chain(of_later_features()).collect()
}

fn of_dense_attention() -> Vec<Recipe> {
    let (thin, mixed) = (heads(1, 1, 16), [(1, 150), (35, 70), (3, 40)]);
    let probe = |recipe| Recipe { values: Values::Probe, check: Some(Check::Exact), ..recipe };
    let appending = |recipe| Recipe { check: Some(Check::Append), ..recipe };
    let varied_lens = (0..70).map(|seq| ([1, 1, 5, 1, 18][seq % 5], 18 + seq * 7 % 90));
    let local = [(1, 9000), (20, 8200), (1, 4097), (3, 4098)];
    vec![
        appending(causal(heads(32, 8, 128).paged(16), mixed)),
        causal(heads(4, 2, 256).paged(16), mixed),
        appending(causal(heads(2, 1, 16).paged(16), varied_lens)),
        appending(recipe(thin.paged(16), Mask::sliding_window(40), [(4200, 4200), (300, 310)])),
        causal(heads(1, 1, 8).paged(64), [(1, 131_100), (17, 66_000)]),
        probe(recipe(heads(2, 1, 16).paged(16), Mask::sliding_window(4096), local)),
        appending(Recipe { first_page: 1 << 16, ..causal(heads(2, 1, 8).paged(16), mixed) }),
        sharing(heads(4, 1, 16).paged(16), (0..24).map(|seq| (1, 1100 + 3 * seq))),
        causal(heads(40, 40, 16), mixed),
        recipe(heads(2, 2, 256), Mask::full(), mixed),
        causal(heads(4, 1, 16).paged(16), (0..300).map(|seq| (1, 1 + seq * 11 % 50))),
        causal(heads(1, 1, 8), [(2100, 2100)]),
        recipe(heads(2, 1, 8), Mask::full(), [(1, 70_000), (9, 33_000)]),
        probe(recipe(thin, Mask::causal().with_chunk(8192), local)),
        causal(heads(128, 1, 16), mixed),
        sharing(heads(2, 2, 8).paged(48).with_sinks(), prompts_and_drafts(4200)),
    ]
}

fn of_later_features() -> Vec<Recipe> {
    let spec = heads(4, 1, 32).paged(16);
    let cutting = |recipe| Recipe { check: Some(Check::Cuts), ..recipe };
    let invariant = heads(2, 1, 16).paged(16).with_invariant();
    let long = [(1, 9000), (20, 2100)];
    vec![
        causal(heads(2, 1, 16).paged(16).with_key_ranges(2), [(1, 20_000), (150, 2100), (7, 9000)]),
        causal(heads(16, 1, 16).paged(64).with_key_lists(2048, 1), [(1, 16_384), (5, 4100)]),
        cutting(causal(invariant, [(140, 4150), (5, 9000)])),
        cutting(recipe(invariant, Mask::sliding_window(1500), [(70, 4150), (5, 3000)])),
        causal(spec.with_kv_format(KvFormat::Q8_0), long),
        causal(heads(8, 2, 16).paged(16).with_key_lists(16, 128), [(1, 16_384), (9, 4100)]),
        sharing(heads(4, 1, 16).paged(16).with_invariant(), prompts_and_drafts(2100)),
        causal(spec.with_k_format(KvFormat::Q8_0).with_v_format(KvFormat::Q4_0), long),
        sharing(
            spec.with_kv_dtype(DType::I8).with_kv_format(KvFormat::Scaled { groups: 1 }),
            prompts_and_drafts(1100),
        ),
    ]
}

fn heads(q_heads: usize, kv_heads: usize, dim: usize) -> Spec {
    Spec::new(q_heads, kv_heads, dim, DType::F16)
}

fn prompts_and_drafts(prefix: usize) -> impl Iterator<Item = (usize, usize)> {
    (0..10).map(move |seq| ([1, 1, 3, 1, 20][seq % 5], prefix + 13 * seq))
}

fn recipe(spec: Spec, mask: Mask, lens: impl IntoIterator<Item = (usize, usize)>) -> Recipe {
    let sequences = lens.into_iter().map(|(tokens, keys)| CaseSequence::new(tokens, keys));
    Recipe::new(spec, mask, sequences.collect())
}

fn causal(spec: Spec, lens: impl IntoIterator<Item = (usize, usize)>) -> Recipe {
    recipe(spec, Mask::causal(), lens)
}

/// Prefixes that are long enough for whole splits of keys to be shared.
fn sharing(spec: Spec, lens: impl IntoIterator<Item = (usize, usize)>) -> Recipe {
    Recipe { shares_pages: true, check: Some(Check::BatchMates), ..causal(spec, lens) }
}

/// The same size, with a type, a layout and values that follow from `seed`.
pub(super) fn varied(size: &Recipe, seed: u64) -> Recipe {
    let (mut recipe, mut rng) = (Recipe { seed, ..size.clone() }, Rng::with_seed(seed));
    let drawn = [DType::F32, DType::F16, DType::BF16][rng.usize(..3)];
    let Spec { dtype, k_dtype, v_dtype, .. } = &mut recipe.spec;
    [dtype, k_dtype, v_dtype].into_iter().filter(|d| **d == DType::F16).for_each(|d| *d = drawn);
    if size.spec.page_size.is_some() && rng.bool() {
        recipe.kv_layout = KvLayout::HeadMajor;
    }
    // Sequences that run alone then share the batch's programs.
    recipe.staging.extend(recipe.shares_pages.then_some(Staging::RoomyBucket));
    recipe
}

/// The same batch for a user's spec, if that makes sense and is affordable.
pub(super) fn for_spec(size: Recipe, spec: Spec) -> Option<Recipe> {
    let is_alike = size.spec.page_size.is_some() == spec.page_size.is_some()
        && size.check.is_none_or(|check| check.suits(&spec))
        && (size.check != Some(Check::Exact) || spec.v_format == KvFormat::Elements);
    let recipe = Recipe { spec, ..size };
    let pairs: usize = recipe.sequences.iter().map(|s| s.query_len * s.seq_len).sum();
    // A mask or a bias is as large as all the scores, hidden ones included.
    let per_pair = if spec.mask || spec.bias { 256 } else { 0 } + spec.head_dim + spec.v_head_dim;
    let work = pairs.saturating_mul(spec.q_heads * per_pair);
    (is_alike && work <= MAX_WORK && kv_elements(&recipe) <= MAX_KV_ELEMENTS).then_some(recipe)
}

/// About how many elements K and V have together.
pub(super) fn kv_elements(Recipe { spec, sequences, first_page, .. }: &Recipe) -> usize {
    let page_size = spec.page_size.unwrap_or(1);
    let pages: usize = sequences.iter().map(|s| s.seq_len.div_ceil(page_size)).sum();
    let keys = (first_page + pages).saturating_mul(page_size);
    keys.saturating_mul(spec.kv_heads * (spec.head_dim + spec.v_head_dim))
}
