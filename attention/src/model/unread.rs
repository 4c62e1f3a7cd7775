//! Judges the fields that a family's rules did not read, so that none changes attention unseen.

use serde_json::Value;

use super::fields::{Fields, Use};
use crate::{Error, Result};

/// Fields that count in some families. Where transformers has a family whose rules do not read
/// one, it is known to have no effect.
#[rustfmt::skip]
const COUNT_ELSEWHERE: &[&str] = &[
    "attention_chunk_size", "attn_logit_softcapping", "head_dim", "is_causal", "layer_types",
    "n_embd", "n_head", "n_layer", "num_key_value_heads", "query_pre_attn_scalar",
    "sliding_window", "sliding_window_pattern", "sliding_window_size", "use_sliding_window",
];

/// A field is about attention, or about layers that replace it, if its name holds one of these.
#[rustfmt::skip]
const ATTENTION_WORDS: &[&str] = &[
    "alibi", "attention", "attn", "bidirectional", "block_config", "block_type", "causal", "chunk",
    "compress_ra", "conv", "encoder", "head", "hybrid", "index_k", "index_topk", "indexer", "kv",
    "layer_config", "layer_type", "local", "lora_rank", "mamba", "mla_", "mup", "no_op",
    "position_bias", "position_embedding_type", "qk", "query", "relative", "sink", "sliding",
    "softcap", "softmax_scale", "sparse_block", "ssm", "swa_", "type_vocab_size", "use_cla",
    "window",
];

/// Unless it also holds one of these: work on weights or outside the kernel, other parts of the
/// model, and bookkeeping. Nothing within such a field is judged.
#[rustfmt::skip]
const HARMLESS_WORDS: &[&str] = &[
    "attention_bias", "attn_bias", "attn_gate", "bias_add_qkv", "chunk_size_feed_forward",
    "clip_qkv", "dropout", "expert", "final_logit", "flash_attn", "implementation", "lm_head",
    "max_window_layers", "mlp_", "norm", "out_bias", "output_attentions", "output_gate", "pdrop",
    "qkv_bias", "rope_local", "rope_parameters", "rope_scaling", "rope_theta", "sinkhorn",
    "softmax_in_fp32", "use_flash",
    // Towers and heads, and the layers that draft further tokens.
    "audio", "image", "medusa", "mm_", "mtp", "pooler", "projector", "query_tokens", "reward",
    "speech", "video", "vision", "visual",
    // Bookkeeping.
    "_plan", "auto_map", "compression_config", "convers", "convert", "id2label", "label2id",
    "local_files", "ngram", "quant", "task_specific_params", "transformers.js", "unsloth",
];

/// A message names this many fields, and counts the rest.
const NAMED: usize = 8;

/// The fields, at any depth, that may change attention and that nothing has read.
pub(super) struct Unread<'a> {
    /// Any object of the config: each knows what has been read in them all.
    fields: &'a Fields<'a>,
    /// The text model's own fields that are among [`COUNT_ELSEWHERE`].
    count_elsewhere: Vec<String>,
    others: Vec<String>,
    unnamed: usize,
}

/// Where a value lies. It is spelt out only for the few that are reported.
type Path<'a> = &'a dyn Fn() -> String;

impl<'a> Unread<'a> {
    /// `text` is the text model's part of `outer`, or all of it.
    pub fn find(outer: &'a Fields<'a>, text: &Fields<'_>) -> Self {
        let mut unread =
            Self { fields: outer, count_elsewhere: vec![], others: vec![], unnamed: 0 };
        let window_is_off =
            text.iter().any(|field| field == ("use_sliding_window", &Value::Bool(false)));
        for (name, value) in
            text.iter().filter(|(name, _)| !(window_is_off && name.contains("window")))
        {
            if !COUNT_ELSEWHERE.contains(&name) {
                unread.judge_field(&|| text.path(name), name, value, false);
            } else if text.use_of(value).is_none() && !is_off(name, value) {
                unread.count_elsewhere.push(text.path(name));
            }
        }
        // A wrapper may repeat its text model's fields, which are the ones that count.
        let is_wrappers_own = |name: &str| {
            name != "text_config"
                && !text.has(name)
                && !COUNT_ELSEWHERE.contains(&name)
                && name != "num_attention_heads"
        };
        for (name, value) in outer.iter().filter(|(name, _)| is_wrappers_own(name)) {
            unread.judge_field(&|| outer.path(name), name, value, false);
        }
        unread
    }

    /// Within an object that is about attention, every field is.
    fn judge_field(&mut self, path: Path<'_>, name: &str, value: &Value, in_attention: bool) {
        let name = name.to_lowercase();
        let holds_any = |words: &[&str]| words.iter().any(|word| name.contains(word));
        if holds_any(HARMLESS_WORDS) {
            return;
        }
        let is_attention = in_attention || holds_any(ATTENTION_WORDS);
        match self.fields.use_of(value) {
            Some(Use::Read) => {}
            None if is_off(&name, value) => {}
            None if is_attention && self.others.len() < NAMED => self.others.push(path()),
            None if is_attention => self.unnamed += 1,
            None | Some(Use::Opened) => self.judge_within(path, value, is_attention),
        }
    }

    fn judge_within(&mut self, path: Path<'_>, value: &Value, in_attention: bool) {
        for (name, value) in value.as_object().into_iter().flatten() {
            self.judge_field(&|| format!("{}.{name}", path()), name, value, in_attention);
        }
        for (index, entry) in value.as_array().into_iter().flatten().enumerate() {
            self.judge_within(&|| format!("{}[{index}]", path()), entry, in_attention);
        }
    }

    /// Refuses the fields that are not understood, and gives a note on those that
    /// transformers is known to ignore.
    pub fn judge(self, model_type: &str, in_transformers: bool) -> Result<Option<String>> {
        let (ignored, mut refused) = match in_transformers {
            true => (self.count_elsewhere.join(", "), self.others),
            false => (String::new(), [self.count_elsewhere, self.others].concat()),
        };
        refused.extend((self.unnamed > 0).then(|| format!("and {} more", self.unnamed)));
        if !refused.is_empty() {
            return Err(Error::Unsupported(format!(
                "{} may change attention, but the rules of {model_type} models do not cover that",
                refused.join(", ")
            )));
        }
        let note = format!("{model_type} models ignore {ignored}, as they do in transformers");
        Ok((!ignored.is_empty()).then_some(note))
    }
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
