//! Gemma, in all its generations.

use super::grouped::{periodic, plain};
use crate::{
    Mask, Result,
    limits::{MAX_HEAD_DIM, MAX_HEADS},
    model::{
        Layer,
        config::{Config, Shape},
        patterns::{Layers, SLIDING, ends_period, sliding},
    },
};

const BIDIRECTIONAL: &str = "use_bidirectional_attention";

/// With this switch, Gemma 1 and 2 tell their kernel one thing and their mask another. PaliGemma
/// sets it, and brings masks of its own.
fn refuse_bidirectional_switch(config: &Config<'_>) -> Result<()> {
    let is_off = !config.fields.flag(BIDIRECTIONAL, false)? || config.has_images;
    config.fields.require(is_off, BIDIRECTIONAL, "this model's masks stay causal in spite of it")
}

pub fn gemma(config: &mut Config<'_>) -> Layers {
    refuse_bidirectional_switch(config)?;
    plain(config)
}

fn scaled_gemma(config: &mut Config<'_>) -> Result<(Shape, Layer)> {
    let (shape, full) = config.grouped_decoder()?;
    let scalar = config.fields.positive("query_pre_attn_scalar", Some(256.0))?;
    Ok((shape, full.with_scale(scalar.sqrt().recip() as f32)))
}

pub fn gemma2(config: &mut Config<'_>) -> Layers {
    refuse_bidirectional_switch(config)?;
    let (shape, full) = scaled_gemma(config)?;
    let softcap = config.fields.nullable_positive("attn_logit_softcapping", Some(50.0))?;
    let full = softcap.map_or(full, |softcap| full.with_softcap(softcap as f32));
    config.windowed_layers((shape, full), |index| index.is_multiple_of(2))
}

/// Gemma 3 keeps an `attn_logit_softcapping` field, but never applies it.
pub fn gemma3(config: &mut Config<'_>) -> Layers {
    let ((shape, mut full), mut keys) = (scaled_gemma(config)?, config.sliding_window()?);
    if config.fields.flag(BIDIRECTIONAL, false)? {
        (full, keys) = (full.with_mask(Mask::full()), keys.map(|both_ways| both_ways / 2));
    }
    periodic(config, (shape, full), keys, 6)
}

pub fn gemma3n(config: &mut Config<'_>) -> Layers {
    let ((shape, full), keys) = (config.grouped_decoder()?, config.sliding_window()?);
    let layers =
        config.sliding_layers((shape, full.with_scale(1.0)), keys, |i| !ends_period(i, 5))?;
    share_caches(config, layers, 15)
}

/// Full layers have larger heads, and the last layer is always one. Image tokens see each other
/// only in the layers that slide.
pub fn gemma4(config: &mut Config<'_>, bidirectional: Option<&str>) -> Layers {
    let ((shape, full), fields) = (config.grouped_decoder()?, config.fields);
    let (mut full, mut keys) = (full.with_scale(1.0), config.sliding_window()?);
    let bidirectional =
        if fields.has(BIDIRECTIONAL) { fields.text(BIDIRECTIONAL)? } else { bidirectional };
    match bidirectional {
        None | Some("vision") => {}
        Some("all") => (full, keys) = (full.with_mask(Mask::full()), keys.map(|both| both / 2 + 1)),
        Some(_) => return Err(fields.unsupported(BIDIRECTIONAL, r#"must be "vision" or "all""#)),
    }
    let mut local = full.with_mask(sliding(full, keys).unwrap_or(full.mask));
    local.image_spans = bidirectional == Some("vision");

    let head_dim = fields.count("global_head_dim", 512, 1..=MAX_HEAD_DIM)?;
    let kv_heads = fields.nullable_count("num_global_key_value_heads", None, 1..=MAX_HEADS)?;
    // K and V then come from one projection, but only K is rotated, so both are stored.
    let k_eq_v = fields.flag("attention_k_eq_v", false)?;
    if !fields.has("per_layer_config") {
        (full.spec.head_dim, full.spec.v_head_dim) = (head_dim, head_dim);
        full.spec.kv_heads = kv_heads.filter(|_| k_eq_v).unwrap_or(full.spec.kv_heads);
    }

    let mut is_local = config.pick_layers(shape, SLIDING, |index| !ends_period(index, 6))?;
    is_local[shape.layers - 1] = false;
    let mut layers = Vec::from_iter(is_local.into_iter().map(|is| if is { local } else { full }));
    config.resize_layers(&mut layers)?;
    share_caches(config, layers, 0)
}

/// The last `num_kv_shared_layers` layers read the caches of earlier ones.
fn share_caches(config: &Config<'_>, mut layers: Vec<Layer>, default: usize) -> Layers {
    let count = layers.len();
    let shared = config.fields.count("num_kv_shared_layers", default.min(count), 0..=count)?;
    layers[count - shared..].iter_mut().for_each(|layer| layer.shares_cache = true);
    Ok(layers)
}
