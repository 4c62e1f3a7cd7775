//! Decoders with grouped-query attention in every layer: Llama and its many relatives.

use crate::{
    Mask, Result,
    error::ensure,
    limits::{MAX_HEAD_DIM, MAX_HEADS, MAX_KEYS},
    model::{
        Layer,
        config::{Config, MAX_POSITIONS, Shape, USUAL_NAMES},
        patterns::{INDEXED, Layers, SLIDING, ends_period, resized, sliding},
    },
};

pub fn llama(config: &mut Config<'_>) -> Layers {
    let shape = config.shape(&USUAL_NAMES)?;
    let head_dim = config.head_dim()?;
    let kv_heads = config.kv_heads(shape, "num_key_value_heads")?;
    let head_dim = head_dim.map_or_else(|| config.exact_hidden_per_head(shape), Ok)?;
    Ok(vec![config.decoder_layer(shape, kv_heads, head_dim)?; shape.layers])
}

/// Like Llama, but the heads need not divide the hidden size.
pub fn plain(config: &mut Config<'_>) -> Layers {
    let (shape, full) = config.grouped_decoder()?;
    Ok(vec![full; shape.layers])
}

/// A family that does not read `layer_types`: the window is in every layer or in none.
pub fn all_sliding(config: &mut Config<'_>) -> Layers {
    let (shape, full) = config.grouped_decoder()?;
    let all_alike = || Ok(vec![with_window(full, config.sliding_window()?); shape.layers]);
    config.listed_windows((shape, full))?.map_or_else(all_alike, Ok)
}

pub fn with_window(full: Layer, keys: Option<usize>) -> Layer {
    full.with_mask(sliding(full, keys).unwrap_or(full.mask))
}

pub fn windowed(config: &mut Config<'_>, is_local: fn(usize) -> bool) -> Layers {
    let decoder = config.grouped_decoder()?;
    config.windowed_layers(decoder, is_local)
}

/// Unless `layer_types` says otherwise, every layer slides but the last of each run, whose length
/// is `sliding_window_pattern`.
pub fn periodic(
    config: &mut Config<'_>,
    decoder: (Shape, Layer),
    keys: Option<usize>,
    period: usize,
) -> Layers {
    config.fields.ignore(&["sliding_window_pattern"]);
    let is_listed = config.fields.list("layer_types")?.is_some();
    let period =
        if is_listed { period } else { config.period("sliding_window_pattern", period)? };
    config.sliding_layers(decoder, keys, |index| !ends_period(index, period))
}

pub fn exaone4(config: &mut Config<'_>) -> Layers {
    let decoder = config.grouped_decoder()?;
    match config.listed_windows(decoder)? {
        Some(layers) => Ok(layers),
        None => periodic(config, decoder, config.sliding_window()?, 4),
    }
}

pub fn granite_layer(config: &mut Config<'_>) -> Result<(Shape, Layer)> {
    config.fields.ignore(&["position_embedding_type"]);
    let (shape, full) = config.grouped_decoder()?;
    Ok((shape, full.with_scale(config.fields.positive("attention_multiplier", Some(1.0))? as f32)))
}

pub fn granite(config: &mut Config<'_>) -> Layers {
    granite_layer(config).map(|(shape, full)| vec![full; shape.layers])
}

pub fn gpt_oss(config: &mut Config<'_>) -> Layers {
    let (shape, full) = config.grouped_decoder()?;
    let full = full.with_spec(full.spec.with_sinks());
    config.windowed_layers((shape, full), |index| index.is_multiple_of(2))
}

fn qwen_window(config: &Config<'_>) -> Result<Option<usize>> {
    // A window that is off may hold anything: transformers itself saves 0 there for Qwen2-MoE.
    config.fields.get("sliding_window");
    let is_on = config.fields.flag("use_sliding_window", false)?;
    let keys = || config.fields.nullable_count("sliding_window", Some(4096), 1..=MAX_POSITIONS);
    if is_on { keys() } else { Ok(None) }
}

/// `is_local` is given a layer's index and `max_window_layers`.
pub fn qwen(config: &mut Config<'_>, default: usize, is_local: fn(usize, usize) -> bool) -> Layers {
    let (decoder, keys) = (config.grouped_decoder()?, qwen_window(config)?);
    let limit = config.fields.count("max_window_layers", default, 0..=MAX_POSITIONS)?;
    config.sliding_layers(decoder, keys, |index| is_local(index, limit))
}

pub fn from_limit(index: usize, limit: usize) -> bool {
    index >= limit
}

pub fn qwen2_moe(config: &mut Config<'_>) -> Layers {
    qwen(config, 28, |index, limit| index < limit && index.is_multiple_of(2))
}

pub fn qwen3_moe(config: &mut Config<'_>) -> Layers {
    let (shape, full) = config.grouped_decoder()?;
    Ok(vec![with_window(full, qwen_window(config)?); shape.layers])
}

/// Which layers have RoPE: in spite of the field's name, those with a 1.
fn rope_layers(config: &Config<'_>, shape: Shape) -> Result<Vec<bool>> {
    let (fields, period) = (config.fields, config.period("no_rope_layer_interval", 4)?);
    let is_listed = fields.list("no_rope_layers")?.is_some_and(|entries| !entries.is_empty());
    let counts = is_listed && fields.list("layer_types")?.is_none();
    let listed = if counts { fields.layer_bits("no_rope_layers", shape.layers)? } else { None };
    Ok(listed.unwrap_or_else(|| (0..shape.layers).map(|i| !ends_period(i, period)).collect()))
}

pub fn llama4(config: &mut Config<'_>) -> Layers {
    let (decoder, fields) = (config.grouped_decoder()?, config.fields);
    // The temperature scales Q before attention.
    fields.ignore(&["attn_scale", "attn_temperature_tuning"]);
    let chunk = fields.nullable_count("attention_chunk_size", Some(8192), 1..=MAX_POSITIONS)?;
    let mask = chunk.map(|positions| Mask::causal().with_chunk(positions));
    let has_rope = rope_layers(config, decoder.0)?;
    config.mixed_layers(decoder, (&["chunked_attention"], mask), |index| has_rope[index])
}

pub fn smollm3(config: &mut Config<'_>) -> Layers {
    let (decoder, keys) = (config.grouped_decoder()?, config.sliding_window()?);
    let is_on = config.fields.flag("use_sliding_window", false)?;
    let has_rope = rope_layers(config, decoder.0)?;
    config.sliding_layers(decoder, keys, |index| is_on && !has_rope[index])
}

pub fn minimax_m2(config: &mut Config<'_>) -> Layers {
    let layers = plain(config)?;
    let is_full = config.fields.layer_bits("attn_type_list", layers.len())?;
    let why = "this model has full attention, which is 1, in every layer";
    config.fields.require(!is_full.unwrap_or_default().contains(&false), "attn_type_list", why)?;
    Ok(layers)
}

/// Sparse layers list blocks of keys. Its makers nest the fields that transformers has at the top.
pub fn minimax_m3(config: &mut Config<'_>) -> Layers {
    let ((shape, full), fields) = (config.grouped_decoder()?, config.fields);
    let nested = fields.nested("sparse_attention_config")?;
    let count = |flat, inner, default, most| {
        let flat = fields.count(flat, default, 1..=most)?;
        nested.as_ref().map_or(Ok(flat), |nested| nested.count(inner, flat, 1..=most))
    };
    let entries = count("index_topk_blocks", "sparse_topk_blocks", 16, MAX_KEYS)?;
    let index_block = count("index_block_size", "sparse_block_size", 128, MAX_KEYS)?;
    let lists = count("index_n_heads", "sparse_num_index_heads", 4, MAX_HEADS)?;
    let mut sparse = full.with_spec(full.spec.with_key_lists(entries, index_block));
    sparse.list_for_each_kv_head = true;

    // These shape the indexer, which fills the lists.
    fields.ignore(&["index_head_dim", "index_local_blocks"]);
    let mut is_sparse = None;
    if let Some(nested) = &nested {
        nested.ignore(&["index_dim", "index_value", "init_block", "local_block", "score_type"]);
        let is_on = nested.flag("use_sparse_attention", true)?;
        is_sparse = nested.layer_bits("sparse_attention_freq", shape.layers)?.filter(|_| is_on);
    }
    let is_sparse =
        config.pick_layers(shape, INDEXED, |i| is_sparse.as_ref().is_some_and(|is| is[i]))?;
    ensure!(
        lists == full.spec.kv_heads || !is_sparse.contains(&true),
        "the indexer has {lists} heads, but must have one for each of the {} KV heads",
        full.spec.kv_heads
    );
    Ok(is_sparse.into_iter().map(|is| if is { sparse } else { full }).collect())
}

/// transformers fixes what the makers' `swa_` fields and pattern state, so those are its defaults.
pub fn mimo_v2(config: &mut Config<'_>) -> Layers {
    let ((shape, mut full), fields) = (config.grouped_decoder()?, config.fields);
    // The first scales V before attention, and the second repeats the window.
    fields.ignore(&["attention_value_scale", "attention_chunk_size"]);
    full.spec.v_head_dim = fields.count("v_head_dim", 128, 1..=MAX_HEAD_DIM)?;
    let before_own = fields.nullable_count("sliding_window_size", None, 1..=MAX_POSITIONS)?;
    let mut local = with_window(full, before_own.map(|keys| keys + 1).or(config.sliding_window()?));
    local.spec.kv_heads *= 2;
    local = resized(
        local,
        fields,
        ["swa_num_attention_heads", "swa_num_key_value_heads", "swa_head_dim"],
    )?;
    local.spec.v_head_dim =
        fields.count("swa_v_head_dim", full.spec.v_head_dim, 1..=MAX_HEAD_DIM)?;
    local = Layer::new(local.spec, local.mask);
    local.spec.sinks = fields.flag("add_swa_attention_sink_bias", true)?;
    full.spec.sinks = fields.flag("add_full_attention_sink_bias", false)?;

    let pattern = fields.layer_bits("hybrid_layer_pattern", shape.layers)?;
    let is_local = |i| pattern.as_ref().map_or(i > 0 && !ends_period(i, 6), |is_local| is_local[i]);
    let is_local = config.pick_layers(shape, SLIDING, is_local)?;
    Ok(is_local.into_iter().map(|is| if is { local } else { full }).collect())
}

/// Sliding layers may have more query heads than full ones.
pub fn step3p5(config: &mut Config<'_>) -> Layers {
    let ((shape, full), fields) = (config.grouped_decoder()?, config.fields);
    let names = ["num_attention_heads", "num_attention_groups", "head_dim"];
    let scalar = fields.nullable_positive("query_pre_attn_scalar", None)?;
    let full = resized(full, fields, names)?;
    let full = scalar.map_or(full, |scalar| full.with_scale(scalar.sqrt().recip() as f32));

    let mut local = with_window(full, config.sliding_window()?);
    if let Some(other) = fields.nested("attention_other_setting")? {
        other.ignore(&["attention_type", "true_head_dim"]);
        local = resized(local, &other, names)?;
    }
    let heads = fields.nullable_count("num_sliding_attention_heads", None, 1..=MAX_HEADS)?;
    local.spec.q_heads = heads.unwrap_or(local.spec.q_heads);
    let is_local = config.pick_layers(shape, SLIDING, |_| false)?;
    let mut layers = Vec::from_iter(is_local.into_iter().map(|is| if is { local } else { full }));
    config.resize_layers(&mut layers)?;
    Ok(layers)
}
