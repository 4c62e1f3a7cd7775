//! Finds a config's text model, and reads the fields that every family shares.

use serde_json::Value;

use super::{
    Layer, MAX_LAYERS, Origin, families,
    fields::{Fields, abridged},
    unread,
};
use crate::{
    DType, Error, Mask, Result, Spec,
    error::ensure,
    limits::{MAX_HEAD_DIM, MAX_HEADS},
};

/// Bounds windows, chunks and positions: far above any real one, and exact in an f64.
pub(super) const MAX_POSITIONS: usize = u32::MAX as usize;

pub(super) fn parse(text: &str) -> Result<(Vec<Layer>, Origin)> {
    let json: Value = serde_json::from_str(text.trim_start_matches('\u{feff}'))
        .map_err(|error| Error::Invalid(format!("this is not JSON: {error}")))?;
    let not_an_object = || format!("the config is {}, but must be an object", abridged(&json));
    let outer = Fields::new(json.as_object().ok_or_else(|| Error::Invalid(not_an_object()))?);
    let inner = outer.nested("text_config")?;
    let fields = inner.as_ref().unwrap_or(&outer);

    let model_type = match outer.text("model_type")? {
        // These two wrap one kind of text model, whatever it calls itself.
        Some("gemma3") => Some("gemma3_text"),
        Some("llama4") => Some("llama4_text"),
        Some("mistral3") if inner.is_some() => fields.text("model_type")?.or(Some("mistral")),
        outer_type => fields.text("model_type")?.or(outer_type),
    };
    let origin = Origin { model_type: model_type.map(str::to_owned), ..Origin::default() };
    let mut config = Config { fields, dtype: DType::F32, origin };
    config.read_dtype(&outer)?;
    if fields.nested("per_layer_config")?.is_some() {
        return Err(config.unsupported("per_layer_config", "fields may not vary by layer"));
    }

    let layers = match model_type.and_then(families::named) {
        Some(family) => {
            let layers = family(&mut config)?;
            config.origin.notes.extend(unread::ignored(fields, model_type.unwrap_or_default()));
            layers
        }
        None => {
            let name =
                model_type.map_or("missing".into(), |name| format!("{name:?}, an unknown one"));
            let unknown = format!("{} is {name}", fields.path("model_type"));
            unread::refuse_uncovered(fields, &unknown)?;
            let assumed = format!("{unknown}, so Llama's rules were applied");
            let layers = families::unknown(&mut config);
            let layers = layers.map_err(|error| Error::Invalid(format!("{assumed}: {error}")))?;
            config.note(assumed);
            layers
        }
    };
    Ok((layers, config.origin))
}

/// A text model's config while a family's rules read it.
pub(super) struct Config<'a> {
    pub fields: &'a Fields<'a>,
    dtype: DType,
    origin: Origin,
}

/// The names of a family's main fields, each with the one that wins first.
pub(super) struct Names {
    pub layers: &'static [&'static str],
    pub hidden: &'static [&'static str],
    pub heads: &'static [&'static str],
    pub positions: &'static [&'static str],
}

pub(super) const USUAL_NAMES: Names = Names {
    layers: &["num_hidden_layers"],
    hidden: &["hidden_size"],
    heads: &["num_attention_heads"],
    positions: &["max_position_embeddings"],
};

/// A family's values for its main fields when they are omitted.
#[derive(Default)]
pub(super) struct Defaults {
    layers: Option<usize>,
    hidden: Option<usize>,
    heads: Option<usize>,
    positions: Option<usize>,
}

impl Defaults {
    pub fn new(layers: usize, hidden: usize, heads: usize) -> Self {
        Self { layers: Some(layers), hidden: Some(hidden), heads: Some(heads), positions: None }
    }

    pub fn positions(self, positions: usize) -> Self {
        Self { positions: Some(positions), ..self }
    }
}

/// The main fields' values.
#[derive(Clone, Copy)]
pub(super) struct Shape {
    pub layers: usize,
    pub heads: usize,
    hidden: usize,
    heads_name: &'static str,
    hidden_name: &'static str,
}

/// How a family's local layers differ from its full ones.
#[derive(Clone, Copy)]
pub(super) struct Local {
    /// Their name in `layer_types`.
    pub layer_type: &'static str,
    /// `None` if the config turns the window or chunk off.
    pub mask: Option<Mask>,
}

impl Config<'_> {
    pub fn note(&mut self, note: String) {
        self.origin.notes.push(note);
    }

    pub fn unsupported(&self, name: &str, why: &str) -> Error {
        let value = self.fields.get(name).map(abridged).unwrap_or_default();
        Error::Unsupported(format!("{} is {value}, but {why}", self.fields.path(name)))
    }

    fn read_dtype(&mut self, outer: &Fields<'_>) -> Result<()> {
        let of = |fields: &Fields<'_>| {
            Ok::<_, Error>(fields.text(fields.pick(&["dtype", "torch_dtype"]))?.map(str::to_owned))
        };
        self.dtype = match of(self.fields)?.or(of(outer)?).as_deref() {
            Some("bfloat16") => DType::BF16,
            Some("float16" | "half") => DType::F16,
            Some("float32" | "float") | None => DType::F32,
            Some(other) => {
                self.note(format!("dtype is {other:?}, which queries cannot have, so f32 is used"));
                DType::F32
            }
        };
        Ok(())
    }

    pub fn shape(&mut self, names: &Names, defaults: Defaults) -> Result<Shape> {
        let fields = self.fields;
        let (heads_name, hidden_name) = (fields.pick(names.heads), fields.pick(names.hidden));
        let layers = fields.count(fields.pick(names.layers), defaults.layers, 1..=MAX_LAYERS)?;
        let heads = fields.count(heads_name, defaults.heads, 1..=MAX_HEADS)?;
        let hidden = fields.count(hidden_name, defaults.hidden, 1..=MAX_HEADS * MAX_HEAD_DIM)?;
        let positions = fields.pick(names.positions);
        self.origin.max_positions =
            fields.nullable_count(positions, defaults.positions, 1..=MAX_POSITIONS)?;
        self.origin.hidden_size = Some(hidden);
        Ok(Shape { layers, heads, hidden, heads_name, hidden_name })
    }

    /// The number of KV heads. With no value and no default there is one for each query head.
    pub fn kv_heads(&self, shape: Shape, name: &str, default: Option<usize>) -> Result<usize> {
        let fields = self.fields;
        let kv_heads = fields.nullable_count(name, default, 1..=MAX_HEADS)?.unwrap_or(shape.heads);
        ensure!(
            shape.heads.is_multiple_of(kv_heads),
            "{} is {}, but must be a multiple of {}, which is {kv_heads}{}",
            fields.path(shape.heads_name),
            shape.heads,
            fields.path(name),
            if fields.has(name) { "" } else { " by default" }
        );
        Ok(kv_heads)
    }

    /// The hidden size over the heads, rounded down.
    pub fn hidden_per_head(&self, shape: Shape) -> Result<usize> {
        let head_dim = shape.hidden / shape.heads;
        ensure!(
            (1..=MAX_HEAD_DIM).contains(&head_dim),
            "{} / {} is {head_dim}, but a head's size must be from 1 to {MAX_HEAD_DIM}",
            self.fields.path(shape.hidden_name),
            self.fields.path(shape.heads_name)
        );
        Ok(head_dim)
    }

    /// The hidden size over the heads, in a family that allows no remainder.
    pub fn exact_hidden_per_head(&self, shape: Shape) -> Result<usize> {
        ensure!(
            shape.hidden.is_multiple_of(shape.heads),
            "{} is {}, but must be a multiple of {}, which is {}",
            self.fields.path(shape.hidden_name),
            shape.hidden,
            self.fields.path(shape.heads_name),
            shape.heads
        );
        self.hidden_per_head(shape)
    }

    /// The `head_dim` field or its default, if there is either.
    pub fn head_dim(&self, default: Option<usize>) -> Result<Option<usize>> {
        self.fields.nullable_count("head_dim", default, 1..=MAX_HEAD_DIM)
    }

    /// A decoder's full layer. `is_causal: false` turns any decoder into an encoder.
    pub fn decoder_layer(&self, shape: Shape, kv_heads: usize, head_dim: usize) -> Result<Layer> {
        let causal = self.fields.flag("is_causal", true)?;
        let layer = self.encoder_layer(shape, kv_heads, head_dim);
        Ok(if causal { layer.with_mask(Mask::causal()) } else { layer })
    }

    pub fn encoder_layer(&self, shape: Shape, kv_heads: usize, head_dim: usize) -> Layer {
        Layer::new(Spec::new(shape.heads, kv_heads, head_dim, self.dtype), Mask::full())
    }

    /// Layers like `full`, of which some are local: those that `layer_types` names if it is
    /// present, and otherwise those that `is_local` picks.
    pub fn mixed_layers(
        &mut self,
        shape: Shape,
        full: Layer,
        local: Local,
        is_local: impl Fn(usize) -> bool,
    ) -> Result<Vec<Layer>> {
        let named = self.per_layer(shape, "layer_types", |path, entry| match entry.as_str() {
            Some("full_attention" | "attention") => Ok(false),
            Some(name) if name == local.layer_type => Ok(true),
            name => {
                let (entry, other) = (abridged(entry), local.layer_type);
                let error = if name.is_some() { Error::Unsupported } else { Error::Invalid };
                Err(error(format!(
                    "{path} is {entry}, but must be \"full_attention\" or {other:?}"
                )))
            }
        })?;
        if local.mask.is_none() && named.iter().flatten().any(|&is_local| is_local) {
            let (path, name) = (self.fields.path("layer_types"), local.layer_type);
            self.note(format!("{path} has {name}, but its size is off, so those layers are full"));
        }
        let layer = |index: usize| {
            let is_local = named.as_ref().map_or_else(|| is_local(index), |named| named[index]);
            local.mask.filter(|_| is_local).map_or(full, |mask| full.with_mask(mask))
        };
        Ok((0..shape.layers).map(layer).collect())
    }

    /// A list with an entry for each layer. `convert` gets each entry and its full name.
    pub fn per_layer<T>(
        &self,
        shape: Shape,
        name: &str,
        convert: impl Fn(String, &Value) -> Result<T>,
    ) -> Result<Option<Vec<T>>> {
        let Some(entries) = self.fields.list(name)? else { return Ok(None) };
        let (path, layers) = (self.fields.path(name), shape.layers);
        ensure!(
            entries.len() == layers,
            "{path} has {} entries, but num_hidden_layers is {layers}",
            entries.len()
        );
        let entry = |(index, entry)| convert(format!("{path}[{index}]"), entry);
        entries.iter().enumerate().map(entry).collect::<Result<_>>().map(Some)
    }
}
