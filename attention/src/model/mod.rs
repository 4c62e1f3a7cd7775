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
mod support;
mod unread;

use std::path::Path;

pub use layer::{Kind, Layer};
pub use support::TokenLimits;

use crate::read_text;
use crate::{
    Error, Result, Spec,
    limits::{check_range, check_spec},
};

/// The most layers that a [`Model`] may have.
pub const MAX_LAYERS: usize = 4096;
/// Room for a classifier's tens of thousands of labels.
const MAX_CONFIG_BYTES: u64 = 64 << 20;

/// The attention of each layer of a model.
#[derive(Debug, Clone, PartialEq)]
pub struct Model {
    layers: Vec<Layer>,
    kinds: Vec<Kind>,
    kind_of_each_layer: Vec<usize>,
    origin: Origin,
}

/// What a config says besides its layers.
#[derive(Debug, Clone, Default, PartialEq)]
struct Origin {
    model_type: Option<String>,
    hidden_size: Option<usize>,
    max_positions: Option<usize>,
    notes: Vec<String>,
}

impl Model {
    /// A model of these layers, in order.
    pub fn new(layers: impl IntoIterator<Item = Layer>) -> Result<Self> {
        Self::assemble(layers, Origin::default())
    }

    /// Reads a `config.json`, or the one in a folder. See [`from_json`](Self::from_json).
    pub fn read(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let path = if path.is_dir() { &path.join("config.json") } else { path };
        Self::from_json(&read_text(path, MAX_CONFIG_BYTES)?).map_err(|error| match error {
            Error::Unsupported(why) => Error::Unsupported(format!("{}: {why}", path.display())),
            other => Error::file(path, other),
        })
    }

    /// Reads the text of a `config.json` as transformers does, omitted fields included.
    ///
    /// The specs have no cache, and have the config's `dtype`, or f32. An unknown `model_type` is
    /// read as Llama, with a [note](Self::notes). If it has attention fields that Llama lacks, it
    /// is [`Unsupported`](Error::Unsupported).
    pub fn from_json(text: &str) -> Result<Self> {
        let (layers, origin) = config::parse(text)?;
        Self::assemble(layers, origin)
    }

    fn assemble(layers: impl IntoIterator<Item = Layer>, origin: Origin) -> Result<Self> {
        let layers: Vec<_> = layers.into_iter().take(MAX_LAYERS + 1).collect();
        check_range("the number of layers", layers.len(), 1..=MAX_LAYERS)?;
        let (mut kinds, mut kind_of_each_layer) = (Vec::new(), Vec::new());
        for layer in &layers {
            check_spec(&layer.spec)?;
            layer.check()?;
            let known = kinds.iter().position(|&kind| kind == layer.kind());
            kind_of_each_layer.push(known.unwrap_or(kinds.len()));
            kinds.extend(known.is_none().then(|| layer.kind()));
        }
        Ok(Self { layers, kinds, kind_of_each_layer, origin })
    }

    /// The same model with `count` layers: the first ones, repeated if there are too few.
    pub fn with_layer_count(&self, count: usize) -> Result<Self> {
        check_range("the number of layers", count, 1..=MAX_LAYERS)?;
        Self::assemble(self.layers.iter().copied().cycle().take(count), self.origin.clone())
    }

    /// The same model with each spec changed, as by `|spec| spec.paged(16)`.
    pub fn map_specs(&self, change: impl Fn(Spec) -> Spec) -> Result<Self> {
        let layers = self.layers.iter().map(|&layer| layer.with_spec(change(layer.spec)));
        Self::assemble(layers, self.origin.clone())
    }

    /// The layers, in order. There is at least one.
    pub fn layers(&self) -> &[Layer] {
        &self.layers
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

    /// The width of the residual stream, if a config gave it.
    pub fn hidden_size(&self) -> Option<usize> {
        self.origin.hidden_size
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
