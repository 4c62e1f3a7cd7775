//! Reads the fields that every family shares.

use super::{Layer, MAX_LAYERS, Origin, fields::Fields};
use crate::{
    DType, Error, Mask, Result, Spec,
    error::ensure,
    limits::{MAX_HEAD_DIM, MAX_HEADS},
};

/// Bounds windows, chunks and positions: far above any real one, and exact in an f64.
pub(super) const MAX_POSITIONS: usize = u32::MAX as usize;

/// A text model's config while a family's rules read it.
pub(super) struct Config<'a> {
    pub fields: &'a Fields<'a>,
    pub defaults: Defaults,
    pub origin: Origin,
    /// Whether the model around it lets an image's tokens see each other in every layer.
    pub has_images: bool,
    dtype: DType,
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
#[derive(Clone, Copy)]
pub(super) struct Defaults {
    sizes: Option<[usize; 3]>,
    positions: Option<usize>,
    pub kv_heads: Option<usize>,
    pub head_dim: Option<usize>,
    pub window: Option<usize>,
}

impl Defaults {
    pub const NONE: Self =
        Self { sizes: None, positions: None, kv_heads: None, head_dim: None, window: None };

    pub fn new(layers: usize, hidden: usize, heads: usize, positions: Option<usize>) -> Self {
        Self { sizes: Some([layers, hidden, heads]), positions, ..Self::NONE }
    }

    pub fn kv(self, kv_heads: usize) -> Self {
        Self { kv_heads: Some(kv_heads), ..self }
    }

    pub fn dim(self, head_dim: usize) -> Self {
        Self { head_dim: Some(head_dim), ..self }
    }

    pub fn window(self, keys: usize) -> Self {
        Self { window: Some(keys), ..self }
    }
}

/// The main fields' values.
#[derive(Clone, Copy)]
pub(super) struct Shape {
    pub layers: usize,
    pub heads: usize,
    pub hidden: usize,
    heads_name: &'static str,
    hidden_name: &'static str,
}

impl<'a> Config<'a> {
    /// `outer` is the whole config, whose `dtype` serves if the text model has none.
    pub fn new(fields: &'a Fields<'a>, defaults: Defaults, outer: &Fields<'_>) -> Result<Self> {
        let of = |fields: &Fields<'_>| {
            Ok::<_, Error>(fields.text(fields.pick(&["dtype", "torch_dtype"]))?.map(str::to_owned))
        };
        let mut origin = Origin::default();
        let dtype = match of(fields)?.or(of(outer)?).as_deref() {
            Some("bfloat16") => DType::BF16,
            Some("float16" | "half") => DType::F16,
            Some("float32" | "float") | None => DType::F32,
            Some(other) => {
                let note = format!("dtype is {other:?}, which queries cannot have, so f32 is used");
                origin.notes.push(note);
                DType::F32
            }
        };
        Ok(Self { fields, defaults, origin, has_images: false, dtype })
    }

    /// [Ignores](Fields::ignore) some fields, for a family that is otherwise like another.
    pub fn ignoring(&mut self, words: &[&str]) -> &mut Self {
        self.fields.ignore(words);
        self
    }

    pub fn note(&mut self, note: String) {
        self.origin.notes.push(note);
    }

    pub fn shape(&mut self, names: &Names) -> Result<Shape> {
        let (fields, defaults) = (self.fields, self.defaults);
        let [layers, hidden, heads] = defaults.sizes.map_or([None; 3], |sizes| sizes.map(Some));
        let (heads_name, hidden_name) = (fields.pick(names.heads), fields.pick(names.hidden));
        let layers = fields.count(fields.pick(names.layers), layers, 1..=MAX_LAYERS)?;
        let heads = fields.count(heads_name, heads, 1..=MAX_HEADS)?;
        let hidden = fields.count(hidden_name, hidden, 1..=MAX_HEADS * MAX_HEAD_DIM)?;
        let positions = fields.pick(names.positions);
        self.origin.max_positions =
            fields.nullable_count(positions, defaults.positions, 1..=MAX_POSITIONS)?;
        Ok(Shape { layers, heads, hidden, heads_name, hidden_name })
    }

    /// The number of KV heads. With no value and no default there is one for each query head.
    pub fn kv_heads(&self, shape: Shape, name: &str) -> Result<usize> {
        let (fields, default) = (self.fields, self.defaults.kv_heads);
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
    pub fn head_dim(&self) -> Result<Option<usize>> {
        self.fields.nullable_count("head_dim", self.defaults.head_dim, 1..=MAX_HEAD_DIM)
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

    /// The shape and the full layer of a decoder whose fields have the usual names.
    pub fn grouped_decoder(&mut self) -> Result<(Shape, Layer)> {
        let shape = self.shape(&USUAL_NAMES)?;
        let kv_heads = self.kv_heads(shape, "num_key_value_heads")?;
        let head_dim = self.head_dim()?.map_or_else(|| self.hidden_per_head(shape), Ok)?;
        Ok((shape, self.decoder_layer(shape, kv_heads, head_dim)?))
    }

    /// The `sliding_window` field or its default, unless that is off.
    pub fn sliding_window(&self) -> Result<Option<usize>> {
        self.fields.nullable_count("sliding_window", self.defaults.window, 1..=MAX_POSITIONS)
    }

    /// The length of a pattern of layers.
    pub fn period(&self, name: &str, default: usize) -> Result<usize> {
        self.fields.count(name, default, 1..=MAX_POSITIONS)
    }
}
