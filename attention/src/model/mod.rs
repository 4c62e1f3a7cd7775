//! A model's attention, layer by layer, read from the `config.json` that transformers writes.
//!
//! Layers of one [`Kind`] share a plan, so a step of Gemma 3 makes two plans for all its layers.
//!
//! ```
//! use heedful::{Attention, Batch, Runtime, model::{Model, TokenLimits}};
//!
//! let model = Model::from_json(r#"{"model_type": "gemma3_text", "sliding_window": 512}"#)?;
//! let runtime = Runtime::cpu()?;
//! model.check(&runtime, TokenLimits::new(4096, 8192)?)?;
//!
//! let batch = Batch::packed([7, 600]);
//! let mut plans = Vec::new();
//! for kind in model.kinds() {
//!     plans.push(Attention::new(&runtime, kind.spec)?.plan(&batch, kind.mask)?);
//! }
//! assert_eq!((model.layers().len(), plans.len()), (26, 2));
//! // Layer `i` runs `plans[model.kind_of_each_layer()[i]]`, with its own scale and softcap.
//! # Ok::<(), heedful::Error>(())
//! ```

mod config;
mod families;
mod fields;
mod layer;
mod linear;
mod parse;
mod patterns;
mod support;
mod unread;

use std::path::Path;

pub use layer::{Compressed, Kind, Layer};
pub use linear::LinearLayers;
pub use support::TokenLimits;

use crate::read_text;
use crate::{
    AnySpec, Error, Result, Spec,
    limits::{check_range, check_spec},
    linear::{ConvSpec, DeltaSpec},
};

/// The most layers that a [`Model`] may have.
pub const MAX_LAYERS: usize = 4096;
/// Room for a classifier's tens of thousands of labels.
const MAX_CONFIG_BYTES: u64 = 64 << 20;

/// The attention of each layer of a model. Those of the delta rule are [apart](Self::linear), and
/// any others without softmax attention are left out.
///
/// ```
/// let model = heedful::model::Model::from_json(r#"{"model_type": "mistral"}"#)?;
/// let layer = model.layers()[0];
/// assert_eq!((layer.spec.kv_heads, layer.mask), (8, heedful::Mask::sliding_window(4096)));
/// # Ok::<(), heedful::Error>(())
/// ```
#[derive(Debug, Clone, PartialEq)]
pub struct Model {
    layers: Vec<Layer>,
    layer_indices: Vec<usize>,
    kinds: Vec<Kind>,
    kind_of_each_layer: Vec<usize>,
    linear: Option<LinearLayers>,
    origin: Origin,
}

/// What a config says besides its layers.
#[derive(Debug, Clone, Default, PartialEq)]
struct Origin {
    model_type: Option<String>,
    max_positions: Option<usize>,
    notes: Vec<String>,
    /// In a hybrid, the indices of the layers with attention, and the number of all layers.
    places: Option<(Vec<usize>, usize)>,
    /// What the hybrid's other layers have, if that is the delta rule.
    delta: Option<(ConvSpec, DeltaSpec)>,
}

impl Model {
    /// A model of these layers, in order.
    pub fn new(layers: impl IntoIterator<Item = Layer>) -> Result<Self> {
        Self::assemble(layers, Origin::default())
    }

    /// Reads a `config.json`, or the one in a folder. See [`from_json`](Self::from_json).
    pub fn read(path: impl AsRef<Path>) -> Result<Self> {
        Self::read_as(path, None)
    }

    /// Like [`read`](Self::read), but a config of an unknown type is read by the rules of `family`,
    /// such as `llama`. The caller vouches that the model's attention is that family's.
    pub fn read_as<'a>(path: impl AsRef<Path>, family: impl Into<Option<&'a str>>) -> Result<Self> {
        let path = path.as_ref();
        let path = if path.is_dir() { &path.join("config.json") } else { path };
        let text = read_text(path, MAX_CONFIG_BYTES)?;
        Self::from_json_as(&text, family).map_err(|error| match error {
            Error::Unsupported(why) => Error::Unsupported(format!("{}: {why}", path.display())),
            other => Error::file(path, other),
        })
    }

    /// Reads the text of a `config.json` as transformers does, omitted fields included.
    ///
    /// The specs have no cache, and have the config's `dtype`, or f32.
    ///
    /// # Errors
    ///
    /// [`Unsupported`](Error::Unsupported) for an unknown `model_type`, or if a field at any depth
    /// may change attention and is not understood. [`Invalid`](Error::Invalid) for a bad value.
    pub fn from_json(text: &str) -> Result<Self> {
        Self::from_json_as(text, None)
    }

    /// Like [`from_json`](Self::from_json), with a `family` as in [`read_as`](Self::read_as).
    pub fn from_json_as<'a>(text: &str, family: impl Into<Option<&'a str>>) -> Result<Self> {
        let (layers, origin) = parse::parse(text, family.into())?;
        Self::assemble(layers, origin)
    }

    fn assemble(layers: impl IntoIterator<Item = Layer>, origin: Origin) -> Result<Self> {
        let layers: Vec<_> = layers.into_iter().take(MAX_LAYERS + 1).collect();
        check_range("the number of layers", layers.len(), 1..=MAX_LAYERS)?;
        for layer in &layers {
            check_spec(&layer.spec)?;
            layer.check()?;
        }
        Ok(Self::of_checked(layers, origin))
    }

    fn of_checked(layers: Vec<Layer>, origin: Origin) -> Self {
        let (mut kinds, mut kind_of_each_layer) = (Vec::new(), Vec::new());
        for layer in &layers {
            let known = kinds.iter().position(|&kind| kind == layer.kind());
            kind_of_each_layer.push(known.unwrap_or(kinds.len()));
            kinds.extend(known.is_none().then(|| layer.kind()));
        }
        let index = |layer: usize| match &origin.places {
            Some((indices, all)) => layer / indices.len() * all + indices[layer % indices.len()],
            None => layer,
        };
        let layer_indices = Vec::from_iter((0..layers.len()).map(index));
        let linear = origin.delta.zip(origin.places.as_ref()).map(|((conv, rule), (own, all))| {
            // A pattern that is cut short ends with its last layer of attention.
            let end = (layers.len() / own.len() * all).max(index(layers.len() - 1));
            let indices = (0..end).filter(|at| layer_indices.binary_search(at).is_err()).collect();
            let dtype = layers[0].spec.dtype;
            LinearLayers {
                indices,
                conv: ConvSpec { dtype, ..conv },
                rule: DeltaSpec { dtype, ..rule },
            }
        });
        let linear = linear.filter(|linear| !linear.indices.is_empty());
        Self { layers, layer_indices, kinds, kind_of_each_layer, linear, origin }
    }

    /// Whether any layer has a [latent form](Self::latent) that differs from this one.
    pub fn has_latent_form(&self) -> bool {
        self.layers.iter().any(|layer| layer.latent_head_dims.is_some())
    }

    /// The same model with DeepSeek-like layers (MLA) in the form that engines decode with.
    ///
    /// A config is read in the expanded form, with a key and a value for each query head. In the
    /// latent form the caller folds those projections into Q and the output, which leaves one KV
    /// head whose V is the start of its K. Other layers stay as they are.
    ///
    /// ```
    /// let model = heedful::model::Model::from_json(r#"{"model_type": "deepseek_v3"}"#)?;
    /// let spec = model.latent().layers()[0].spec;
    /// assert_eq!((spec.q_heads, spec.kv_heads, spec.head_dim, spec.v_head_dim), (128, 1, 576, 512));
    /// # Ok::<(), heedful::Error>(())
    /// ```
    #[must_use]
    pub fn latent(&self) -> Self {
        let layers = self.layers.iter().map(|layer| layer.into_latent()).collect();
        Self::of_checked(layers, self.origin.clone())
    }

    /// The same model with `count` layers of attention: the first ones, repeated if there are too
    /// few. A hybrid keeps its linear layers between them.
    pub fn with_layer_count(&self, count: usize) -> Result<Self> {
        check_range("the number of layers", count, 1..=MAX_LAYERS)?;
        Self::assemble(self.layers.iter().copied().cycle().take(count), self.origin.clone())
    }

    /// The same model with its [linear layers](Self::linear) left out, for a device that lacks them.
    #[must_use]
    pub fn softmax_only(&self) -> Self {
        Self::of_checked(self.layers.clone(), Origin { delta: None, ..self.origin.clone() })
    }

    /// The same model with each spec changed, as by `|spec| spec.paged(16)`.
    pub fn map_specs(&self, change: impl Fn(Spec) -> Spec) -> Result<Self> {
        let layers = self.layers.iter().map(|&layer| layer.with_spec(change(layer.spec)));
        Self::assemble(layers, self.origin.clone())
    }

    /// The bytes that each token adds to the caches of all [layers](Layer::cache_bytes_per_token).
    pub fn cache_bytes_per_token(&self) -> usize {
        self.layers.iter().map(Layer::cache_bytes_per_token).sum()
    }

    /// For each of [`layers`](Self::layers), its index in the network, which counts linear-attention
    /// and Mamba layers too.
    pub fn layer_indices(&self) -> &[usize] {
        &self.layer_indices
    }

    /// The layers that have softmax attention, in order. There is at least one.
    pub fn layers(&self) -> &[Layer] {
        &self.layers
    }

    /// The layers that have the gated delta rule, in the type of the first layer's queries.
    pub fn linear(&self) -> Option<&LinearLayers> {
        self.linear.as_ref()
    }

    /// Each spec of any operator, as [`Runtime::warm_up`](crate::Runtime::warm_up) takes them.
    pub fn specs(&self) -> impl Iterator<Item = AnySpec> {
        let linear = self.linear.iter().flat_map(|linear| [linear.conv.into(), linear.rule.into()]);
        self.kinds.iter().map(|kind| kind.spec.into()).chain(linear)
    }

    /// The distinct kinds of layer, in the order of their first layers.
    pub fn kinds(&self) -> &[Kind] {
        &self.kinds
    }

    /// For each layer, its index in [`kinds`](Self::kinds).
    pub fn kind_of_each_layer(&self) -> &[usize] {
        &self.kind_of_each_layer
    }

    /// Whether no layer is causal, so that the model never decodes and needs no cache.
    pub fn is_encoder(&self) -> bool {
        self.kinds.iter().all(|kind| !kind.mask.causal)
    }

    /// The config's `model_type`, or that of its text model.
    pub fn model_type(&self) -> Option<&str> {
        self.origin.model_type.as_deref()
    }

    /// The config's `max_position_embeddings`, if the model has such a limit.
    pub fn max_positions(&self) -> Option<usize> {
        self.origin.max_positions
    }

    /// What was assumed or ignored in reading the config. Show these to the user.
    pub fn notes(&self) -> &[String] {
        &self.origin.notes
    }
}
