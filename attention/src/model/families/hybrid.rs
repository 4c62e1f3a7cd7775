//! Decoders in which only some layers have softmax attention.

use super::grouped::{granite_layer, with_window};
use crate::{
    Result,
    error::ensure,
    limits::{MAX_HEAD_DIM, MAX_HEADS},
    linear::Gate,
    model::{
        Layer, MAX_LAYERS,
        config::{Config, Shape, USUAL_NAMES},
        fields::Fields,
        patterns::{FULL, LINEAR, Layers, ends_period},
    },
};

/// Words in the names of the fields that shape linear-attention and Mamba layers.
pub const RECURRENT_WORDS: &[&str] = &["linear_", "mamba", "ssm", "conv"];

/// A size of the linear layers, which is `default` if it is absent or null.
pub fn linear_size(fields: &Fields<'_>, name: &str, default: usize) -> Result<usize> {
    Ok(fields.nullable_count(name, None, 1..=MAX_HEADS)?.unwrap_or(default))
}

/// The defaults of `k_dim` and `v_dim` follow from the key heads and from `k_dim`.
fn gated_delta_net(
    config: &mut Config<'_>,
    [k_heads, v_heads]: [usize; 2],
    k_dim: impl Fn(usize) -> usize,
    v_dim: impl Fn(usize) -> usize,
) -> Result<()> {
    let size = |name, default| linear_size(config.fields, name, default);
    let k_heads = size("linear_num_key_heads", k_heads)?;
    let v_heads = size("linear_num_value_heads", v_heads)?;
    let k_dim = size("linear_key_head_dim", k_dim(k_heads))?;
    let v_dim = size("linear_value_head_dim", v_dim(k_dim))?;
    let width = size("linear_conv_kernel_dim", 4)?;
    config.delta_layers([k_heads, v_heads, k_dim, v_dim], width, Gate::Head)
}

pub fn qwen3_next(config: &mut Config<'_>) -> Layers {
    config.fields.ignore(RECURRENT_WORDS);
    let (shape, full) = config.grouped_decoder()?;
    gated_delta_net(config, [16, 32], |_| 128, |_| 128)?;
    let period = config.period("full_attention_interval", 4)?;
    let is_linear = config.pick_layers(shape, LINEAR, |index| !ends_period(index, period))?;
    config.hybrid_layers(full, is_linear, "linear attention")
}

pub fn olmo_hybrid(config: &mut Config<'_>) -> Layers {
    config.fields.ignore(RECURRENT_WORDS);
    let (shape, full) = config.grouped_decoder()?;
    let k_dim = |k_heads| 3 * shape.hidden / (4 * k_heads);
    gated_delta_net(config, [shape.heads; 2], k_dim, |k_dim| 2 * k_dim)?;
    let is_linear = |index| !ends_period(index, shape.layers.min(4));
    let is_linear = config.pick_layers(shape, LINEAR, is_linear)?;
    config.hybrid_layers(full, is_linear, "linear attention")
}

pub fn minimax(config: &mut Config<'_>) -> Layers {
    // These weigh a layer's output against its input.
    config.fields.ignore(&["_alpha_factor", "_beta_factor"]);
    let ((shape, full), keys) = (config.grouped_decoder()?, config.sliding_window()?);
    let is_linear = config.pick_layers(shape, LINEAR, |index| ends_period(index, 2))?;
    config.hybrid_layers(with_window(full, keys), is_linear, "linear attention")
}

pub fn granite_hybrid(config: &mut Config<'_>) -> Layers {
    config.fields.ignore(RECURRENT_WORDS);
    let (shape, full) = granite_layer(config)?;
    let is_linear = config.pick_layers(shape, LINEAR, |_| true)?;
    config.hybrid_layers(full, is_linear, "Mamba")
}

/// Each layer is one of attention, Mamba or a feed-forward block. Their list gives their number.
pub fn nemotron_h(config: &mut Config<'_>) -> Layers {
    let ((mut shape, mut full), fields) = (config.grouped_decoder()?, config.fields);
    fields.ignore(RECURRENT_WORDS);
    fields.get("chunk_size");
    // The first of these models named the head size so. transformers takes its default instead.
    if !fields.has("head_dim") && fields.has("attention_head_dim") {
        let size = fields.count("attention_head_dim", None, 1..=MAX_HEAD_DIM)?;
        let mut spec = full.spec;
        (spec.head_dim, spec.v_head_dim) = (size, size);
        full = Layer::new(spec, full.mask);
    }
    fields.get("attention_head_dim");

    let (list, pattern) =
        (fields.pick(&["layers_block_type", "layer_types"]), "hybrid_override_pattern");
    let letters = fields.text(pattern)?.unwrap_or("ME*-");
    let listed = fields.list(list)?.map(<[_]>::len);
    shape.layers = listed.unwrap_or(letters.len());
    if !(1..=MAX_LAYERS).contains(&shape.layers) {
        let name = if listed.is_some() { list } else { pattern };
        return Err(fields.refuse(name, format!("from 1 to {MAX_LAYERS} layers")));
    }
    let is_other = match config.layer_kinds(list, shape, &[FULL, LINEAR, &["mlp"], &["moe"]])? {
        Some(kinds) => kinds.into_iter().map(|kind| kind > 0).collect(),
        None if letters.chars().all(|letter| "M*E-".contains(letter)) => {
            letters.chars().map(|letter| letter != '*').collect()
        }
        None => return Err(fields.unsupported(pattern, "must hold only M, *, E and -")),
    };
    config.hybrid_layers(full, is_other, "Mamba or feed-forward")
}

/// Llama after an architecture search, which gave each block its own attention, or none.
pub fn nemotron_nas(config: &mut Config<'_>) -> Layers {
    let (shape, fields) = (config.shape(&USUAL_NAMES)?, config.fields);
    let blocks = fields.nested_list("block_configs")?;
    let blocks = blocks.ok_or_else(|| fields.refuse("block_configs", "a list"))?;
    let (path, count) = (fields.path("block_configs"), blocks.len());
    ensure!(
        count == shape.layers,
        "{path} has {count} entries, but num_hidden_layers is {}",
        shape.layers
    );
    let layers = blocks.iter().map(|block| searched_block(config, shape, block));
    let layers = layers.collect::<Result<Vec<_>>>()?;
    config.attention_only(layers, "without attention")
}

fn searched_block(config: &Config<'_>, shape: Shape, block: &Fields<'_>) -> Result<Option<Layer>> {
    block.get("ffn");
    let attention =
        block.nested("attention")?.ok_or_else(|| block.refuse("attention", "an object"))?;
    if attention.flag("no_op", false)? || attention.flag("replace_with_linear", false)? {
        block.get("attention");
        return Ok(None);
    }
    let group = attention.count("n_heads_in_group", None, 1..=MAX_HEADS)?;
    if !shape.heads.is_multiple_of(group) {
        return Err(attention.refuse("n_heads_in_group", format!("a divisor of {}", shape.heads)));
    }
    config.decoder_layer(shape, shape.heads / group, config.exact_hidden_per_head(shape)?).map(Some)
}
