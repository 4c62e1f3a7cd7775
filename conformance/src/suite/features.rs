//! The rows of the report's table, and which of them a case exercises.

use heedful::{DType, KvLayout};

use crate::{CaseSequence, Check, Recipe, Staging, Values};

/// Every feature's name, and whether `recipe` has it. The names never depend on the recipe.
pub(super) fn of(recipe: &Recipe) -> Vec<(String, bool)> {
    let Recipe { spec, mask, sequences, .. } = recipe;
    let any = |has: fn(&CaseSequence) -> bool| sequences.iter().any(has);
    let stores = |dtype| spec.k_dtype == dtype || spec.v_dtype == dtype;
    let (decodes, prefills) = (any(|s| s.query_len == 1), any(|s| s.query_len > 1));
    let paged = spec.page_size.is_some();
    let of_the_call = [
        ("f32", spec.dtype == DType::F32),
        ("f16", spec.dtype == DType::F16),
        ("bf16", spec.dtype == DType::BF16),
        ("fp8 e4m3 keys or values", stores(DType::F8E4M3)),
        ("fp8 e5m2 keys or values", stores(DType::F8E5M2)),
        ("K's type differs from Q's", spec.k_dtype != spec.dtype),
        ("V's type differs from K's", spec.v_dtype != spec.k_dtype),
        ("grouped heads", spec.q_heads > spec.kv_heads),
        ("V's head size differs", spec.v_head_dim != spec.head_dim),
        ("odd head size", (spec.head_dim | spec.v_head_dim) % 2 == 1),
        ("head size over 256", spec.head_dim.max(spec.v_head_dim) > 256),
        ("no cache", !paged),
        ("token-major pages", paged && recipe.kv_layout == KvLayout::TokenMajor),
        ("head-major pages", paged && recipe.kv_layout == KvLayout::HeadMajor),
        ("shared pages", paged && recipe.shares_pages && sequences.len() > 1),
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
        ("softcap", spec.softcap),
        ("sinks", spec.sinks),
        ("ALiBi", spec.alibi),
        ("mask tensor", spec.mask),
        ("bias", spec.bias),
    ];
    let values = Values::ALL.iter().map(|&values| (values.to_string(), recipe.values == values));
    let stagings =
        Staging::ALL.iter().map(|s| (format!("staging: {s}"), recipe.staging.contains(s)));
    let checks = Check::ALL.iter().map(|&c| (format!("check: {c}"), recipe.check == Some(c)));
    let of_the_call = of_the_call.into_iter().map(|(name, has)| (name.to_owned(), has));
    of_the_call.chain(values).chain(stagings).chain(checks).collect()
}
