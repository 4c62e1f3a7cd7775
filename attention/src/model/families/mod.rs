//! Each model family's rules and defaults, as transformers 5.27 has them.
//!
//! A family is a line of [`named`], and a short function if no other's rules serve. Those rules
//! read or [ignore](super::fields::Fields::ignore) every field about attention, since any that is
//! left is a refusal. `scripts/model_fixtures.py` records what transformers builds, and the tests
//! compare with that.

mod early;
mod gemma;
mod grouped;
mod hybrid;
mod latent;

use super::{
    config::{Config, Defaults},
    patterns::{Layers, ends_period},
};

type Family = (fn(&mut Config<'_>) -> Layers, Defaults);

/// A wrapper's name stands beside its text model's, for configs that leave the latter out.
#[rustfmt::skip]
pub(super) fn named(model_type: &str) -> Option<Family> {
    use self::{early::*, gemma::*, grouped::*, hybrid::*, latent::*};
    // Layers, hidden size, query heads and positions.
    let sizes = |layers, hidden, heads, positions| Defaults::new(layers, hidden, heads, Some(positions));
    Some(match model_type {
        "llama" => (llama, sizes(32, 4096, 32, 2048)),
        "llama4_text" => (llama4, sizes(48, 5120, 40, 131_072).kv(8).dim(128)),
        "mistral" | "ministral" => (|c| windowed(c, |_| true), sizes(32, 4096, 32, 131_072).kv(8).window(4096)),
        "ministral3" => (all_sliding, sizes(34, 4096, 32, 262_144).kv(8).dim(128)),
        "mixtral" | "phimoe" => (all_sliding, sizes(32, 4096, 32, 131_072).kv(8)),
        "mistral4" => (|c| all_latent(c, [64, 64, 128, 256], 128.0), sizes(36, 4096, 32, 1_048_576)),
        "phi" => (plain, sizes(24, 2048, 32, 2048)),
        "phi3" => (|c| all_sliding(c.ignoring(&["full_attn_mod"])), sizes(32, 3072, 32, 4096)),
        "starcoder2" => (all_sliding, sizes(30, 3072, 24, 4096).kv(2)),
        "gpt_oss" => (gpt_oss, sizes(36, 2880, 64, 131_072).kv(8).dim(64).window(128)),
        "smollm3" => (smollm3, sizes(36, 2048, 16, 32_768).kv(4)),

        "qwen2" => (|c| qwen(c, 28, from_limit), sizes(32, 4096, 32, 32_768).kv(32)),
        "qwen3" => (|c| qwen(c, 28, from_limit), sizes(32, 4096, 32, 32_768).kv(32).dim(128)),
        "qwen2_moe" => (qwen2_moe, sizes(24, 2048, 16, 32_768).kv(16)),
        "qwen3_moe" => (qwen3_moe, sizes(24, 2048, 32, 32_768).kv(4)),
        "qwen2_vl" | "qwen2_vl_text" | "qwen2_5_vl" | "qwen2_5_vl_text" => (|c| qwen(c, 80, from_limit), sizes(80, 8192, 64, 32_768).kv(8)),
        "qwen3_vl" | "qwen3_vl_text" => (plain, sizes(32, 4096, 32, 128_000).kv(32).dim(128)),
        "qwen3_vl_moe" | "qwen3_vl_moe_text" => (plain, sizes(24, 2048, 16, 128_000).kv(16)),
        "qwen3_next" => (qwen3_next, sizes(48, 2048, 16, 32_768).kv(2).dim(256)),
        "qwen3_5" | "qwen3_5_text" => (qwen3_next, sizes(32, 4096, 16, 32_768).kv(4).dim(256)),
        "qwen3_5_moe" | "qwen3_5_moe_text" => (qwen3_next, sizes(40, 2048, 16, 32_768).kv(2).dim(256)),

        "gemma" => (gemma, sizes(28, 3072, 16, 8192).kv(16).dim(256)),
        "gemma2" => (gemma2, sizes(26, 2304, 8, 8192).kv(4).dim(256).window(4096)),
        "gemma3_text" => (gemma3, sizes(26, 2304, 8, 131_072).kv(4).dim(256).window(4096)),
        "gemma3n" | "gemma3n_text" => (gemma3n, sizes(35, 2048, 8, 32_768).kv(2).dim(256).window(512)),
        "gemma4" | "gemma4_text" => (|c| gemma4(c, None), sizes(30, 2304, 8, 131_072).kv(4).dim(256).window(512)),
        "gemma4_unified" | "gemma4_unified_text" => (|c| gemma4(c, Some("vision")), sizes(30, 2304, 8, 262_144).kv(4).dim(256).window(1024)),

        "deepseek_v2" => (|c| all_latent(c, DEEPSEEK_HEADS, 1.0), sizes(32, 4096, 32, 2048)),
        "deepseek_v3" | "kimi_k2" | "kimi_k25" => (|c| all_latent(c, DEEPSEEK_HEADS, 1.0), sizes(61, 7168, 128, 4096)),
        "deepseek_v32" => (|c| indexed(c, DEEPSEEK_HEADS), sizes(61, 7168, 128, 163_840)),
        "deepseek_v4" | "deepseek_ref" => (deepseek_v4, sizes(43, 4096, 64, 1_048_576).kv(1).dim(512).window(128)),
        "kimi_linear" | "kimi_k3" => (kimi_linear, sizes(27, 2304, 32, 1_048_576)),

        "glm" | "glm4" => (plain, sizes(40, 4096, 32, 131_072).kv(2).dim(128)),
        "glm4_moe" => (plain, sizes(46, 4096, 96, 131_072).kv(8)),
        "glm4v" | "glm4v_text" => (plain, sizes(40, 4096, 32, 32_768).kv(2)),
        "glm4v_moe" | "glm4v_moe_text" => (plain, sizes(46, 4096, 96, 65_536).kv(8)),
        "glm4_moe_lite" => (|c| all_latent(c, GLM_HEADS, 1.0), sizes(47, 2048, 20, 202_752)),
        "glm_moe_dsa" => (|c| indexed(c, GLM_HEADS), sizes(78, 6144, 64, 202_752)),
        "glm5_next" | "glm5_next_text" => (glm5_next, sizes(45, 4096, 64, 1_048_576)),

        "minimax" => (minimax, sizes(32, 4096, 32, 131_072).kv(8)),
        "minimax_m2" => (minimax_m2, sizes(62, 3072, 48, 196_608).kv(8).dim(128)),
        "minimax_m3" | "minimax_m3_vl" | "minimax_m3_vl_text" => (minimax_m3, sizes(60, 6144, 64, 524_288).kv(4).dim(128)),
        "mimo_v2" | "mimo_v2_flash" => (mimo_v2, sizes(48, 4096, 64, 131_072).kv(4).dim(192).window(129)),
        "step3p5" | "step3p7" => (step3p5, sizes(45, 4096, 64, 128_000).kv(8).dim(128)),

        "nemotron" => (plain, sizes(32, 6144, 48, 4096)),
        "nemotron_h" => (nemotron_h, sizes(4, 4096, 32, 4096).kv(8).dim(128)),
        "nemotron-nas" => (nemotron_nas, Defaults::NONE),
        "granite" | "granitemoe" | "granitemoeshared" => (granite, sizes(32, 4096, 32, 2048)),
        "granitemoehybrid" => (granite_hybrid, sizes(32, 4096, 32, 2048)),
        "cohere" => (|c| plain(c.ignoring(&["position_embedding_type"])), sizes(40, 8192, 64, 8192)),
        "cohere2" => (|c| exaone4(c.ignoring(&["position_embedding_type"])), sizes(40, 8192, 64, 8192).window(4096)),
        "olmo" | "olmo2" => (plain, sizes(32, 4096, 32, 2048)),
        "olmoe" => (plain, sizes(16, 2048, 16, 4096)),
        "olmo3" => (|c| windowed(c, |layer| !ends_period(layer, 4)), sizes(32, 4096, 32, 2048).window(4096)),
        "olmo_hybrid" => (olmo_hybrid, sizes(32, 3840, 30, 65_536)),
        "exaone4" => (exaone4, sizes(32, 4096, 32, 2048).kv(32).window(4096)),

        "bert" | "roberta" | "xlm-roberta" | "camembert" => (bert, sizes(12, 768, 12, 512)),
        "distilbert" => (distilbert, sizes(6, 768, 12, 512)),
        "mpnet" => (mpnet, sizes(12, 768, 12, 512)),
        "modernbert" => (modernbert, sizes(22, 768, 12, 8192)),
        "gpt2" => (gpt2, sizes(12, 768, 12, 1024)),
        "bloom" => (bloom, Defaults::new(2, 64, 8, None)),
        "falcon" => (falcon, sizes(32, 4544, 71, 2048)),
        _ => return None,
    })
}

/// Whether transformers has the family, and so can say which of its fields are ignored.
pub(super) fn in_transformers(model_type: &str) -> bool {
    !matches!(model_type, "deepseek_ref" | "mimo_v2" | "nemotron-nas")
}

/// Whether a wrapper lets an image's tokens, or a whole prompt's, see each other in every layer.
pub(super) fn wraps_images(model_type: &str) -> bool {
    matches!(model_type, "gemma3" | "paligemma" | "shieldgemma2")
}
