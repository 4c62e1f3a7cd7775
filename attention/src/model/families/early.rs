//! Encoders, and the decoders from before Llama, whose fields have names of their own.

use crate::{
    Result,
    model::{
        Layer,
        config::{Config, MAX_POSITIONS, Names, USUAL_NAMES},
        patterns::Layers,
    },
};

fn note_cross_attention(config: &mut Config<'_>) -> Result<()> {
    if config.fields.flag("add_cross_attention", false)? {
        config.note("add_cross_attention is true, but only self-attention is described".into());
    }
    Ok(())
}

pub fn bert(config: &mut Config<'_>) -> Layers {
    config.fields.ignore(&["type_vocab_size"]);
    let shape = config.shape(&USUAL_NAMES)?;
    let positions = "position_embedding_type";
    let is_known = matches!(config.fields.text(positions)?, None | Some("absolute" | "rotary"));
    config.fields.require(is_known, positions, "the bias that it adds to scores is not known")?;
    note_cross_attention(config)?;
    let head_dim = config.exact_hidden_per_head(shape)?;
    let layer = match config.fields.flag("is_decoder", false)? {
        true => config.decoder_layer(shape, shape.heads, head_dim)?,
        false => config.encoder_layer(shape, shape.heads, head_dim),
    };
    Ok(vec![layer; shape.layers])
}

pub fn distilbert(config: &mut Config<'_>) -> Layers {
    let shape = config.shape(&Names {
        layers: &["num_hidden_layers", "n_layers"],
        hidden: &["hidden_size", "dim"],
        heads: &["num_attention_heads", "n_heads"],
        ..USUAL_NAMES
    })?;
    let layer = config.encoder_layer(shape, shape.heads, config.exact_hidden_per_head(shape)?);
    Ok(vec![layer; shape.layers])
}

/// Every layer adds the same learned bias, which depends on the head and on a key's distance.
pub fn mpnet(config: &mut Config<'_>) -> Layers {
    config.fields.ignore(&["relative_attention_num_buckets", "type_vocab_size"]);
    let shape = config.shape(&USUAL_NAMES)?;
    let layer = config.encoder_layer(shape, shape.heads, config.exact_hidden_per_head(shape)?);
    Ok(vec![layer.with_spec(layer.spec.with_bias()); shape.layers])
}

pub fn modernbert(config: &mut Config<'_>) -> Layers {
    config.fields.ignore(&["position_embedding_type", "causal_mask"]);
    let shape = config.shape(&USUAL_NAMES)?;
    let full = config.encoder_layer(shape, shape.heads, config.exact_hidden_per_head(shape)?);
    let both_ways = config.fields.count("local_attention", 128, 1..=MAX_POSITIONS)?;
    let each_way = config.sliding_window()?.unwrap_or(both_ways / 2);
    let period = config.period("global_attn_every_n_layers", 3)?;
    let is_local = |index: usize| !index.is_multiple_of(period);
    config.sliding_layers((shape, full), Some(each_way), is_local)
}

const GPT2_NAMES: Names = Names {
    layers: &["num_hidden_layers", "n_layer"],
    hidden: &["hidden_size", "n_embd"],
    heads: &["num_attention_heads", "n_head"],
    positions: &["max_position_embeddings", "n_positions"],
};

const BLOOM_HIDDEN: &[&str] = &["n_embed", "hidden_size"];

pub fn gpt2(config: &mut Config<'_>) -> Layers {
    config.fields.ignore(&["reorder_and_upcast_attn"]);
    let shape = config.shape(&GPT2_NAMES)?;
    note_cross_attention(config)?;
    let layer = config.decoder_layer(shape, shape.heads, config.exact_hidden_per_head(shape)?)?;
    let scale = if config.fields.flag("scale_attn_weights", true)? { layer.scale } else { 1.0 };
    let by_depth = config.fields.flag("scale_attn_by_inverse_layer_idx", false)?;
    let scale = |depth: usize| if by_depth { scale / depth as f32 } else { scale };
    Ok((1..=shape.layers).map(|depth| layer.with_scale(scale(depth))).collect())
}

pub fn bloom(config: &mut Config<'_>) -> Layers {
    config.fields.ignore(&["offset_alibi"]);
    let names = Names { hidden: BLOOM_HIDDEN, ..GPT2_NAMES };
    let shape = config.shape(&names)?;
    let layer = config.decoder_layer(shape, shape.heads, config.exact_hidden_per_head(shape)?)?;
    Ok(vec![with_alibi(config, layer)?; shape.layers])
}

pub fn falcon(config: &mut Config<'_>) -> Layers {
    config.fields.ignore(&["parallel_attn", "num_kv_heads"]);
    let names = Names { hidden: BLOOM_HIDDEN, ..USUAL_NAMES };
    let shape = config.shape(&names)?;
    let fields = config.fields;
    let is_new = fields.flag("new_decoder_architecture", false)?;
    let has_one = fields.flag("multi_query", true)? && !is_new;
    let kv_heads = if has_one { 1 } else { config.kv_heads(shape, "num_kv_heads")? };
    let mut layer = config.decoder_layer(shape, kv_heads, config.exact_hidden_per_head(shape)?)?;
    if fields.flag("alibi", false)? {
        layer = Layer { falcon_alibi: true, ..with_alibi(config, layer)? };
    }
    Ok(vec![layer; shape.layers])
}

fn with_alibi(config: &Config<'_>, layer: Layer) -> Result<Layer> {
    let why = "this model's ALiBi holds only for past keys";
    config.fields.require(layer.mask.causal, "is_causal", why)?;
    Ok(layer.with_spec(layer.spec.with_alibi()))
}
