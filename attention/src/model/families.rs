//! Each model family's rules and defaults, as transformers 5.27 has them.
//!
//! `scripts/model_fixtures.py` records what transformers builds, and the tests compare with that.

use super::{
    Layer,
    config::{Config, Defaults, Local, MAX_POSITIONS, Names, Shape, USUAL_NAMES},
    fields::abridged,
};
use crate::{Error, Mask, Result, error::ensure, limits::MAX_HEAD_DIM};

type Layers = Result<Vec<Layer>>;

pub(super) fn named(model_type: &str) -> Option<fn(&mut Config<'_>) -> Layers> {
    Some(match model_type {
        "llama" => |config| llama(config, Defaults::new(32, 4096, 32).positions(2048)),
        "mistral" | "ministral" => mistral,
        "mixtral" => mixtral,
        "phi3" => phi3,
        "qwen2" => |config| qwen(config, None),
        "qwen3" => |config| qwen(config, Some(128)),
        "qwen2_moe" => qwen2_moe,
        "qwen3_moe" => qwen3_moe,
        "gemma" => gemma,
        "gemma2" => gemma2,
        "gemma3_text" => gemma3,
        "llama4_text" => llama4,
        "gpt_oss" => gpt_oss,
        "deepseek_v2" => |config| deepseek(config, Defaults::new(32, 4096, 32).positions(2048)),
        "deepseek_v3" => |config| deepseek(config, Defaults::new(61, 7168, 128).positions(4096)),
        "bert" | "roberta" | "xlm-roberta" => bert,
        "modernbert" => modernbert,
        "gpt2" => gpt2,
        "bloom" => bloom,
        "falcon" => falcon,
        _ => return None,
    })
}

/// Llama's rules without its sizes, which another model has no reason to share.
pub(super) fn unknown(config: &mut Config<'_>) -> Layers {
    llama(config, Defaults::default())
}

fn llama(config: &mut Config<'_>, defaults: Defaults) -> Layers {
    let shape = config.shape(&USUAL_NAMES, defaults)?;
    let head_dim = config.head_dim(None)?;
    let kv_heads = config.kv_heads(shape, "num_key_value_heads", None)?;
    let head_dim = head_dim.map_or_else(|| config.exact_hidden_per_head(shape), Ok)?;
    Ok(vec![config.decoder_layer(shape, kv_heads, head_dim)?; shape.layers])
}

/// The shape and the full layer of a decoder whose fields have the usual names.
fn grouped_decoder(
    config: &mut Config<'_>,
    defaults: Defaults,
    default_kv_heads: Option<usize>,
    default_head_dim: Option<usize>,
) -> Result<(Shape, Layer)> {
    let shape = config.shape(&USUAL_NAMES, defaults)?;
    let kv_heads = config.kv_heads(shape, "num_key_value_heads", default_kv_heads)?;
    let head_dim = config.head_dim(default_head_dim)?;
    let head_dim = head_dim.map_or_else(|| config.hidden_per_head(shape), Ok)?;
    Ok((shape, config.decoder_layer(shape, kv_heads, head_dim)?))
}

/// Layers that see `keys` keys ending with their own, or in an encoder `keys` each way.
fn sliding(full: Layer, keys: Option<usize>) -> Local {
    let mask = |keys| match full.mask.causal {
        true => Mask::sliding_window(keys),
        false => Mask::full().with_window_left(keys).with_window_right(keys),
    };
    Local { layer_type: "sliding_attention", mask: keys.map(mask) }
}

fn sliding_window(config: &Config<'_>, default: Option<usize>) -> Result<Option<usize>> {
    config.fields.nullable_count("sliding_window", default, 1..=MAX_POSITIONS)
}

/// A family that does not read `layer_types`: the window is in every layer or in none.
fn all_sliding(shape: Shape, full: Layer, keys: Option<usize>) -> Layers {
    Ok(vec![full.with_mask(sliding(full, keys).mask.unwrap_or(full.mask)); shape.layers])
}

fn mistral(config: &mut Config<'_>) -> Layers {
    let defaults = Defaults::new(32, 4096, 32).positions(131_072);
    let (shape, full) = grouped_decoder(config, defaults, Some(8), None)?;
    let local = sliding(full, sliding_window(config, Some(4096))?);
    config.mixed_layers(shape, full, local, |_| true)
}

fn mixtral(config: &mut Config<'_>) -> Layers {
    let defaults = Defaults::new(32, 4096, 32).positions(131_072);
    let (shape, full) = grouped_decoder(config, defaults, Some(8), None)?;
    all_sliding(shape, full, sliding_window(config, None)?)
}

fn phi3(config: &mut Config<'_>) -> Layers {
    let defaults = Defaults::new(32, 3072, 32).positions(4096);
    let (shape, full) = grouped_decoder(config, defaults, None, None)?;
    all_sliding(shape, full, sliding_window(config, None)?)
}

fn qwen_window(config: &Config<'_>) -> Result<Option<usize>> {
    // A window that is off may hold anything: transformers itself saves 0 there for Qwen2-MoE.
    config.fields.get("sliding_window");
    let is_on = config.fields.flag("use_sliding_window", false)?;
    if is_on { sliding_window(config, Some(4096)) } else { Ok(None) }
}

fn max_window_layers(config: &Config<'_>) -> Result<usize> {
    config.fields.count("max_window_layers", 28, 0..=MAX_POSITIONS)
}

fn qwen(config: &mut Config<'_>, default_head_dim: Option<usize>) -> Layers {
    let defaults = Defaults::new(32, 4096, 32).positions(32_768);
    let (shape, full) = grouped_decoder(config, defaults, Some(32), default_head_dim)?;
    let (local, first_local) = (sliding(full, qwen_window(config)?), max_window_layers(config)?);
    config.mixed_layers(shape, full, local, |index| index >= first_local)
}

fn qwen2_moe(config: &mut Config<'_>) -> Layers {
    let defaults = Defaults::new(24, 2048, 16).positions(32_768);
    let (shape, full) = grouped_decoder(config, defaults, Some(16), None)?;
    let (local, end) = (sliding(full, qwen_window(config)?), max_window_layers(config)?);
    config.mixed_layers(shape, full, local, |index| index < end && index.is_multiple_of(2))
}

fn qwen3_moe(config: &mut Config<'_>) -> Layers {
    let defaults = Defaults::new(24, 2048, 32).positions(32_768);
    let (shape, full) = grouped_decoder(config, defaults, Some(4), None)?;
    all_sliding(shape, full, qwen_window(config)?)
}

/// With this switch, Gemma 1 and 2 tell their kernel one thing and their mask another.
fn refuse_bidirectional_switch(config: &Config<'_>) -> Result<()> {
    let (name, why) =
        ("use_bidirectional_attention", "this model's masks stay causal in spite of it");
    if config.fields.flag(name, false)? { Err(config.unsupported(name, why)) } else { Ok(()) }
}

fn gemma(config: &mut Config<'_>) -> Layers {
    refuse_bidirectional_switch(config)?;
    let defaults = Defaults::new(28, 3072, 16).positions(8192);
    let (shape, full) = grouped_decoder(config, defaults, Some(16), Some(256))?;
    Ok(vec![full; shape.layers])
}

fn scaled_gemma(config: &mut Config<'_>, positions: usize) -> Result<(Shape, Layer)> {
    let defaults = Defaults::new(26, 2304, 8).positions(positions);
    let (shape, full) = grouped_decoder(config, defaults, Some(4), Some(256))?;
    let scalar = config.fields.positive("query_pre_attn_scalar", Some(256.0))?;
    Ok((shape, full.with_scale(scalar.sqrt().recip() as f32)))
}

fn gemma2(config: &mut Config<'_>) -> Layers {
    refuse_bidirectional_switch(config)?;
    let (shape, full) = scaled_gemma(config, 8192)?;
    let softcap = config.fields.nullable_positive("attn_logit_softcapping", Some(50.0))?;
    let full = softcap.map_or(full, |softcap| full.with_softcap(softcap as f32));
    let local = sliding(full, sliding_window(config, Some(4096))?);
    config.mixed_layers(shape, full, local, |index| index.is_multiple_of(2))
}

/// Gemma 3 keeps an `attn_logit_softcapping` field, but never applies it.
fn gemma3(config: &mut Config<'_>) -> Layers {
    let (shape, mut full) = scaled_gemma(config, 131_072)?;
    let mut keys = sliding_window(config, Some(4096))?;
    if config.fields.flag("use_bidirectional_attention", false)? {
        (full, keys) = (full.with_mask(Mask::full()), keys.map(|both_ways| both_ways / 2));
    }
    let period = config.fields.count("sliding_window_pattern", 6, 1..=MAX_POSITIONS)?;
    let is_local = |index: usize| !(index + 1).is_multiple_of(period);
    config.mixed_layers(shape, full, sliding(full, keys), is_local)
}

fn llama4(config: &mut Config<'_>) -> Layers {
    let defaults = Defaults::new(48, 5120, 40).positions(131_072);
    let (shape, full) = grouped_decoder(config, defaults, Some(8), Some(128))?;
    let fields = config.fields;
    let chunk = fields.nullable_count("attention_chunk_size", Some(8192), 1..=MAX_POSITIONS)?;
    let mask = chunk.map(|positions| Mask::causal().with_chunk(positions));
    let period = fields.count("no_rope_layer_interval", 4, 1..=MAX_POSITIONS)?;

    // In spite of the name, a 1 marks a layer with RoPE, and those are the chunked ones.
    let listed = fields.list("no_rope_layers")?.is_some_and(|entries| !entries.is_empty());
    let mut has_rope = None;
    if listed && fields.list("layer_types")?.is_none() {
        has_rope = config.per_layer(shape, "no_rope_layers", |path, entry| {
            let bit = entry.as_u64().filter(|&bit| bit <= 1).map(|bit| bit == 1);
            let refusal = || format!("{path} is {}, but must be 0 or 1", abridged(entry));
            bit.ok_or_else(|| Error::Invalid(refusal()))
        })?;
    }
    let is_local = |index: usize| match &has_rope {
        Some(has_rope) => has_rope[index],
        None => !(index + 1).is_multiple_of(period),
    };
    config.mixed_layers(shape, full, Local { layer_type: "chunked_attention", mask }, is_local)
}

fn gpt_oss(config: &mut Config<'_>) -> Layers {
    let defaults = Defaults::new(36, 2880, 64).positions(131_072);
    let (shape, full) = grouped_decoder(config, defaults, Some(8), Some(64))?;
    let full = full.with_spec(full.spec.with_sinks());
    let local = sliding(full, sliding_window(config, Some(128))?);
    config.mixed_layers(shape, full, local, |index| index.is_multiple_of(2))
}

/// Latent attention in its expanded form, where each query head has a key and a value.
fn deepseek(config: &mut Config<'_>, defaults: Defaults) -> Layers {
    let (shape, fields) = (config.shape(&USUAL_NAMES, defaults)?, config.fields);
    let head_dim = fields.count("qk_nope_head_dim", 128, 0..=MAX_HEAD_DIM)?
        + fields.count("qk_rope_head_dim", 64, 0..=MAX_HEAD_DIM)?;
    ensure!(
        (1..=MAX_HEAD_DIM).contains(&head_dim),
        "qk_nope_head_dim + qk_rope_head_dim is {head_dim}, but must be from 1 to {MAX_HEAD_DIM}"
    );
    let v_head_dim = fields.count("v_head_dim", 128, 1..=MAX_HEAD_DIM)?;
    let layer = config.decoder_layer(shape, shape.heads, head_dim)?;
    let scale = yarn_magnitude(config)?.powi(2) / (head_dim as f64).sqrt();
    let layer = layer.with_spec(layer.spec.with_v_head_dim(v_head_dim)).with_scale(scale as f32);
    Ok(vec![layer; shape.layers])
}

/// The factor by which YaRN lengthens both queries and keys, beyond what RoPE itself applies.
fn yarn_magnitude(config: &Config<'_>) -> Result<f64> {
    let rope = config.fields.nested("rope_scaling")?.or(config.fields.nested("rope_parameters")?);
    let Some(rope) = rope else { return Ok(1.0) };
    let is_scaled = rope.text(rope.pick(&["rope_type", "type"]))?.is_some_and(|t| t != "default");
    match rope.number("mscale_all_dim")? {
        Some(weight) if is_scaled && weight != 0.0 => {
            Ok(1.0 + 0.1 * weight * rope.positive("factor", None)?.max(1.0).ln())
        }
        _ => Ok(1.0),
    }
}

fn note_cross_attention(config: &mut Config<'_>) -> Result<()> {
    if config.fields.flag("add_cross_attention", false)? {
        config.note("add_cross_attention is true, but only self-attention is described".into());
    }
    Ok(())
}

fn bert(config: &mut Config<'_>) -> Layers {
    let shape = config.shape(&USUAL_NAMES, Defaults::new(12, 768, 12).positions(512))?;
    let positions = "position_embedding_type";
    if config.fields.text(positions)?.is_some_and(|kind| !matches!(kind, "absolute" | "rotary")) {
        return Err(config.unsupported(positions, "the bias that it adds to scores is not known"));
    }
    note_cross_attention(config)?;
    let head_dim = config.exact_hidden_per_head(shape)?;
    let layer = match config.fields.flag("is_decoder", false)? {
        true => config.decoder_layer(shape, shape.heads, head_dim)?,
        false => config.encoder_layer(shape, shape.heads, head_dim),
    };
    Ok(vec![layer; shape.layers])
}

fn modernbert(config: &mut Config<'_>) -> Layers {
    let shape = config.shape(&USUAL_NAMES, Defaults::new(22, 768, 12).positions(8192))?;
    let full = config.encoder_layer(shape, shape.heads, config.exact_hidden_per_head(shape)?);
    let both_ways = config.fields.count("local_attention", 128, 1..=MAX_POSITIONS)?;
    let each_way = sliding_window(config, None)?.unwrap_or(both_ways / 2);
    let period = config.fields.count("global_attn_every_n_layers", 3, 1..=MAX_POSITIONS)?;
    let is_local = |index: usize| !index.is_multiple_of(period);
    config.mixed_layers(shape, full, sliding(full, Some(each_way)), is_local)
}

const GPT2_NAMES: Names = Names {
    layers: &["num_hidden_layers", "n_layer"],
    hidden: &["hidden_size", "n_embd"],
    heads: &["num_attention_heads", "n_head"],
    positions: &["max_position_embeddings", "n_positions"],
};

const BLOOM_HIDDEN: &[&str] = &["n_embed", "hidden_size"];

fn gpt2(config: &mut Config<'_>) -> Layers {
    let shape = config.shape(&GPT2_NAMES, Defaults::new(12, 768, 12).positions(1024))?;
    note_cross_attention(config)?;
    let layer = config.decoder_layer(shape, shape.heads, config.exact_hidden_per_head(shape)?)?;
    let scale = if config.fields.flag("scale_attn_weights", true)? { layer.scale } else { 1.0 };
    let by_depth = config.fields.flag("scale_attn_by_inverse_layer_idx", false)?;
    let scale = |depth: usize| if by_depth { scale / depth as f32 } else { scale };
    Ok((1..=shape.layers).map(|depth| layer.with_scale(scale(depth))).collect())
}

fn bloom(config: &mut Config<'_>) -> Layers {
    let names = Names { hidden: BLOOM_HIDDEN, ..GPT2_NAMES };
    let shape = config.shape(&names, Defaults::new(2, 64, 8))?;
    let layer = config.decoder_layer(shape, shape.heads, config.exact_hidden_per_head(shape)?)?;
    Ok(vec![with_alibi(config, layer)?; shape.layers])
}

fn falcon(config: &mut Config<'_>) -> Layers {
    let names = Names { hidden: BLOOM_HIDDEN, ..USUAL_NAMES };
    let shape = config.shape(&names, Defaults::new(32, 4544, 71).positions(2048))?;
    let fields = config.fields;
    let is_new = fields.flag("new_decoder_architecture", false)?;
    let has_one = fields.flag("multi_query", true)? && !is_new;
    let kv_heads = if has_one { 1 } else { config.kv_heads(shape, "num_kv_heads", None)? };
    let mut layer = config.decoder_layer(shape, kv_heads, config.exact_hidden_per_head(shape)?)?;
    if fields.flag("alibi", false)? {
        layer = Layer { falcon_alibi: true, ..with_alibi(config, layer)? };
    }
    Ok(vec![layer; shape.layers])
}

fn with_alibi(config: &Config<'_>, layer: Layer) -> Result<Layer> {
    match layer.mask.causal {
        true => Ok(layer.with_spec(layer.spec.with_alibi())),
        false => {
            Err(config.unsupported("is_causal", "this model's ALiBi holds only for past keys"))
        }
    }
}
