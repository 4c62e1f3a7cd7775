//! DeepSeek's latent attention (MLA), and the families that took it up.
//!
//! Layers are read in the expanded form, where each query head has a key and a value.

use super::{
    grouped::with_window,
    hybrid::{RECURRENT_WORDS, linear_size},
};
use crate::{
    Error, Result,
    error::ensure,
    limits::{MAX_HEAD_DIM, MAX_KEYS},
    linear::Gate,
    model::{
        Compressed, Layer, MAX_LAYERS,
        config::{Config, MAX_POSITIONS, Names, Shape, USUAL_NAMES},
        fields::{Fields, abridged, whole},
        patterns::{FULL, INDEXED, LINEAR, Layers, SLIDING, ends_period},
    },
};

/// A family's values for `qk_nope_head_dim`, `qk_rope_head_dim`, `v_head_dim` and `kv_lora_rank`.
type HeadSizes = [usize; 4];

pub const DEEPSEEK_HEADS: HeadSizes = [128, 64, 128, 512];
pub const GLM_HEADS: HeadSizes = [192, 64, 256, 512];

fn latent_layer(
    config: &mut Config<'_>,
    names: &Names,
    defaults: HeadSizes,
) -> Result<(Shape, Layer)> {
    let (shape, fields) = (config.shape(names)?, config.fields);
    // These follow from the fields below, or shape only the weights.
    for name in ["head_dim", "qk_head_dim", "num_key_value_heads", "q_lora_rank"] {
        fields.get(name);
    }
    let [nope, rope, v_head_dim, rank] = defaults;
    let rope = fields.count("qk_rope_head_dim", rope, 0..=MAX_HEAD_DIM)?;
    let head_dim = fields.count("qk_nope_head_dim", nope, 0..=MAX_HEAD_DIM)? + rope;
    ensure!(
        (1..=MAX_HEAD_DIM).contains(&head_dim),
        "qk_nope_head_dim + qk_rope_head_dim is {head_dim}, but must be from 1 to {MAX_HEAD_DIM}"
    );
    let mut layer = config.decoder_layer(shape, shape.heads, head_dim)?;
    layer.spec.v_head_dim = fields.count("v_head_dim", v_head_dim, 1..=MAX_HEAD_DIM)?;

    let rank = fields.nullable_count("kv_lora_rank", Some(rank), 1..=MAX_POSITIONS)?;
    layer.latent_head_dims = rank.map(|rank| [rank + rope, rank]);
    if let Some([size, _]) = layer.latent_head_dims.take_if(|[size, _]| *size > MAX_HEAD_DIM) {
        config.note(format!(
            "the latent form is left out: its heads of {size} exceed {MAX_HEAD_DIM}"
        ));
    }
    Ok((shape, layer))
}

/// With the factor by which YaRN lengthens both queries and keys, beyond what RoPE itself applies.
/// `default` is the factor on the context in a config that says nothing of RoPE.
fn with_yarn(config: &Config<'_>, layer: Layer, default: f64) -> Result<Layer> {
    let rope = config.fields.nested("rope_scaling")?.or(config.fields.nested("rope_parameters")?);
    let (mut weight, mut factor) = (1.0, default);
    if let Some(rope) = rope {
        let is_scaled =
            rope.text(rope.pick(&["rope_type", "type"]))?.is_some_and(|t| t != "default");
        weight = rope.number("mscale_all_dim")?.filter(|_| is_scaled).unwrap_or(0.0);
        factor = if weight == 0.0 { 1.0 } else { rope.positive("factor", None)? };
    }
    let magnitude = 1.0 + 0.1 * weight * factor.max(1.0).ln();
    Ok(layer.with_scale((magnitude.powi(2) / (layer.spec.head_dim as f64).sqrt()) as f32))
}

/// `yarn_factor` is the default of [`with_yarn`].
pub fn all_latent(config: &mut Config<'_>, heads: HeadSizes, yarn_factor: f64) -> Layers {
    let (shape, layer) = latent_layer(config, &USUAL_NAMES, heads)?;
    Ok(vec![with_yarn(config, layer, yarn_factor)?; shape.layers])
}

/// How many keys the indexer lists. Its other fields shape it, or say which layers share its lists.
fn index_topk(fields: &Fields<'_>, default: usize) -> Result<usize> {
    fields.ignore(&["index_head_dim", "index_n_heads", "indexer_rope", "indexer_types"]);
    fields.ignore(&["index_topk_freq", "index_topk_pattern", "index_skip_topk_offset"]);
    fields.count("index_topk", default, 1..=MAX_KEYS)
}

/// DeepSeek V3.2 and GLM-5: every layer lists its keys, once for all heads.
pub fn indexed(config: &mut Config<'_>, heads: HeadSizes) -> Layers {
    let (shape, layer) = latent_layer(config, &USUAL_NAMES, heads)?;
    config.layer_kinds("layer_types", shape, &[INDEXED])?;
    let spec = layer.spec.with_key_lists(index_topk(config.fields, 2048)?, 1);
    Ok(vec![with_yarn(config, layer.with_spec(spec), 1.0)?; shape.layers])
}

/// Kimi's delta attention (KDA). Each size may be in `linear_attn_config`, which wins.
fn kda(config: &mut Config<'_>, heads: usize) -> Result<()> {
    let nested = config.fields.nested("linear_attn_config")?;
    let size = |name, nested_name, default| {
        let outer = linear_size(config.fields, name, default)?;
        nested.as_ref().map_or(Ok(outer), |nested| linear_size(nested, nested_name, outer))
    };
    let heads = size("linear_num_heads", "num_heads", heads)?;
    let dim = size("linear_head_dim", "head_dim", 128)?;
    let width = size("linear_conv_kernel_dim", "short_conv_kernel_size", 4)?;
    config.fields.ignore(RECURRENT_WORDS);
    config.delta_layers([heads, heads, dim, dim], width, Gate::Channel)
}

/// The indexer chooses whole pools of keys, and adds the one that is not yet full.
pub fn glm5_next(config: &mut Config<'_>) -> Layers {
    let ((shape, layer), fields) =
        (latent_layer(config, &USUAL_NAMES, [256, 0, 256, 512])?, config.fields);
    kda(config, 64)?;
    let (keys, pool) = (index_topk(fields, 2048)?, fields.count("index_kpool", 16, 1..=MAX_KEYS)?);
    ensure!(
        keys.is_multiple_of(pool),
        "index_topk is {keys}, but must be a multiple of index_kpool, which is {pool}"
    );
    let tail = usize::from(fields.flag("index_kpool_always_select_tail", true)?);
    let layer = layer.with_spec(layer.spec.with_key_lists(keys / pool + tail, pool));
    let is_linear = match config.layer_kinds("layer_types", shape, &[LINEAR, INDEXED, FULL])? {
        Some(kinds) => kinds.into_iter().map(|kind| kind == 0).collect(),
        None => (0..shape.layers).map(|index| !ends_period(index, 4)).collect(),
    };
    config.hybrid_layers(layer, is_linear, "linear attention")
}

pub fn kimi_linear(config: &mut Config<'_>) -> Layers {
    let names =
        Names { positions: &["max_position_embeddings", "model_max_length"], ..USUAL_NAMES };
    let ((shape, layer), fields) = (latent_layer(config, &names, DEEPSEEK_HEADS)?, config.fields);
    let mut is_linear = Vec::from_iter((0..shape.layers).map(|i| i == 0 || !i.is_multiple_of(4)));
    if let Some(linear) = fields.nested("linear_attn_config")?
        && let Some(full) = linear.list("full_attn_layers")?
    {
        is_linear.fill(true);
        for entry in full {
            // These count from 1.
            let index = whole(entry).and_then(|number| number.checked_sub(1));
            let (path, entry) = (linear.path("full_attn_layers"), abridged(entry));
            let refusal =
                || format!("{path} holds {entry}, but layers run from 1 to {}", shape.layers);
            *index.and_then(|i| is_linear.get_mut(i)).ok_or_else(|| Error::Invalid(refusal()))? =
                false;
        }
    }
    // The first is attention over depth and not over tokens, and the second leaves out RoPE.
    fields.ignore(&["attn_res_block_size", "mla_use_nope"]);
    kda(config, 32)?;
    let is_linear = config.pick_layers(shape, LINEAR, |index| is_linear[index])?;
    config.hybrid_layers(layer, is_linear, "linear attention")
}

/// Every layer has a window over one head that is both K and V. Most add compressed entries.
pub fn deepseek_v4(config: &mut Config<'_>) -> Layers {
    const KINDS: [&[&str]; 3] =
        [SLIDING, &["compressed_sparse_attention"], &["heavily_compressed_attention"]];
    const USUAL_RATES: [usize; 3] = [0, 4, 128];
    let ((shape, full), fields) = (config.grouped_decoder()?, config.fields);
    fields.ignore(&["lora_rank", "qk_rope_head_dim"]);
    let mut window = with_window(full.with_spec(full.spec.with_sinks()), config.sliding_window()?);
    window.latent = true;

    let rates = fields.nested("compress_rates")?;
    let compressed = |kind: usize, older_name, listed| -> Result<_> {
        let (name, usual) = (KINDS[kind][0], USUAL_RATES[kind]);
        let rate =
            rates.as_ref().map_or(Ok(usual), |rates| rates.count(name, usual, 1..=MAX_KEYS))?;
        let rate = fields.nullable_count(older_name, None, 1..=MAX_KEYS)?.unwrap_or(rate);
        Ok(Layer { compressed: Some(Compressed { rate, listed }), ..window })
    };
    let listed = Some(index_topk(fields, 512)?);
    let layers = [
        window,
        compressed(1, "compress_rate_csa", listed)?,
        compressed(2, "compress_rate_hca", None)?,
    ];

    let kind_of_rate =
        |rate: &serde_json::Value| USUAL_RATES.iter().position(|&usual| whole(rate) == Some(usual));
    let lengths = [shape.layers, MAX_LAYERS];
    let by_rate = fields.per_layer("compress_ratios", lengths, "0, 4 or 128", kind_of_rate)?;
    let usual =
        || (0..shape.layers).map(|i| if i >= 2 && ends_period(i, 2) { 1 } else { 2 }).collect();
    let kinds: Vec<usize> =
        config.layer_kinds("layer_types", shape, &KINDS)?.or(by_rate).unwrap_or_else(usual);
    Ok(kinds.into_iter().map(|kind| layers[kind]).collect())
}
