//! Judges the fields that a family's rules did not read, so that none changes attention unseen.

use serde_json::Value;

use super::fields::Fields;
use crate::{Error, Result};

/// Fields that change attention in some families, and that a reader would expect to count.
const EXPECTED_TO_COUNT: &[&str] = &[
    "attention_chunk_size",
    "attn_logit_softcapping",
    "layer_types",
    "n_embd",
    "n_head",
    "n_layer",
    "query_pre_attn_scalar",
    "sliding_window",
];

/// The attention fields that Llama's rules read.
const COVERED: &[&str] = &["head_dim", "is_causal", "num_attention_heads", "num_key_value_heads"];

/// A field is about attention, or about layers that replace it, if its name holds one of these.
#[rustfmt::skip]
const ATTENTION_WORDS: &[&str] = &[
    "alibi", "attention", "attn", "bidirectional", "block_types", "causal", "chunk", "conv",
    "encoder", "head", "hybrid", "kv", "layer_type", "local", "lora_rank", "mamba", "mup",
    "position_bias", "position_embedding_type", "qk", "query", "relative", "sink", "sliding",
    "softcap", "ssm", "type_vocab_size", "window",
];

/// Unless it also holds one of these: work on weights or outside the kernel, and bookkeeping.
#[rustfmt::skip]
const HARMLESS_WORDS: &[&str] = &[
    "attention_bias", "attn_bias", "chunk_size_feed_forward", "clip_qkv", "dropout", "expert",
    "final_logit", "implementation", "lm_head", "mlp_", "norm", "output_attentions", "pdrop",
    "qkv_bias", "use_flash",
];

/// A note on the fields that a known family has no use for.
pub(super) fn ignored(fields: &Fields<'_>, model_type: &str) -> Option<String> {
    let names = in_effect(fields, |name| EXPECTED_TO_COUNT.contains(&name))?;
    Some(format!("{model_type} models ignore {names}, as they do in transformers"))
}

/// Refuses a model of an unknown type if Llama's rules would miss something about its attention.
pub(super) fn refuse_uncovered(fields: &Fields<'_>, unknown: &str) -> Result<()> {
    let window_is_off = fields.unread().contains(&("use_sliding_window", &Value::Bool(false)));
    let uncovered = in_effect(fields, |name| {
        let name = name.to_lowercase();
        let holds_any = |words: &[&str]| words.iter().any(|word| name.contains(word));
        let is_covered = COVERED.contains(&&*name) || (window_is_off && name.contains("window"));
        holds_any(ATTENTION_WORDS) && !holds_any(HARMLESS_WORDS) && !is_covered
    });
    let encoder = || looks_like_an_encoder(fields).then(|| "what looks like an encoder".into());
    uncovered.or_else(encoder).map_or(Ok(()), |names| {
        Err(Error::Unsupported(format!("{unknown}, and Llama's rules do not cover {names}")))
    })
}

/// Some encoders have just Llama's fields, and only their names say that they are not causal.
fn looks_like_an_encoder(fields: &Fields<'_>) -> bool {
    let names = ["model_type", "architectures"].into_iter().filter_map(|name| fields.get(name));
    let names = String::from_iter(names.map(Value::to_string)).to_lowercase();
    names.contains("bert") || names.contains("maskedlm")
}

/// The names of the unread fields that `matters` picks and that are not turned off.
fn in_effect(fields: &Fields<'_>, matters: impl Fn(&str) -> bool) -> Option<String> {
    let unread = fields.unread().into_iter();
    let picked = unread.filter(|&(name, value)| matters(name) && !is_off(name, value));
    let names: Vec<_> = picked.map(|(name, _)| fields.path(name)).collect();
    (!names.is_empty()).then(|| names.join(", "))
}

fn is_off(name: &str, value: &Value) -> bool {
    match value {
        Value::Null => true,
        // Llama is causal and scales its scores, so for those two it is false that differs.
        Value::Bool(on) => *on == (name.contains("causal") || name == "scale_attn_weights"),
        Value::Array(entries) => entries.iter().all(|entry| entry == "full_attention"),
        Value::Object(entries) => entries.is_empty(),
        Value::Number(_) | Value::String(_) => false,
    }
}
