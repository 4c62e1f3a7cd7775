//! What a replay can be told.

use heedful::{
    Bucket, KvFormat, KvTypes, Result, Spec, bail,
    bucket::{BucketSet, CostModel, Ladder},
    limits::{MAX_KEYS, MAX_PAGES, MAX_SEQS, MAX_TOKENS, check_range},
    model::Model,
    prefill::Layout,
};

/// The settings of a replay.
#[derive(Debug, Clone, PartialEq)]
pub struct Options {
    /// The budget of new tokens in a step: 2,048. An encoder's longer prompt has a step to itself.
    pub max_batch_tokens: usize,
    /// The most requests that are served at once: 256.
    pub max_seqs: usize,
    /// The limit on a prompt. The default is the trace's longest.
    pub max_input_tokens: Option<usize>,
    /// The limit on a prompt and its output. The default is the trace's longest.
    pub max_total_tokens: Option<usize>,
    /// Keys in a page: 16.
    pub page_size: usize,
    /// Pages in a layer's cache. The default is 256 MiB's worth, or the longest request if more.
    pub pages: Option<usize>,
    /// The bytes that caches and tensors may take in all: 4 GiB. Like layers share caches to fit.
    pub max_memory: u64,
    /// Each request's [`block_ids`](crate::trace::Trace::block_ids), which turn on prefix caching.
    pub block_ids: Vec<Vec<u64>>,
    /// The tokens that one of those ids stands for: 512, as in Mooncake's traces.
    pub block_tokens: usize,
    /// The one layout for all of a step's prompts. The default groups them and chooses by cost.
    pub prefill: Option<Layout>,
    /// Where the buckets come from.
    pub buckets: Buckets,
    /// Whether to price attention as a device does that computes all of a bucket's pairs.
    pub dense: bool,
    /// Measured prices. The default is an estimate from the model's sizes, in which a token costs 1.
    pub prices: Option<CostModel>,
    /// The cost that the device gets through in a second: 20,000, about as for an 8B model on a GPU.
    pub tokens_per_s: f64,
    /// The factor on the rate at which requests arrive: 1. At infinity, all wait from the start.
    pub rate: f64,
    /// Whether the warm-up checks the device first: yes.
    pub self_check: bool,
    /// Whether to compile and plan only, with no tensors and no launches.
    pub dry_run: bool,
}

/// The buckets of a replay.
#[derive(Debug, Clone, Default, PartialEq)]
pub enum Buckets {
    /// A few dozen, up to the largest steps of the trace.
    #[default]
    FromTrace,
    /// Like the default, but rows of prefill have these lengths, and rectangles 2, 4, 8... rows.
    Ladder(Ladder),
    /// These, and one more if they do not cover the trace's largest steps.
    Listed(Vec<Bucket>),
    /// This set, with its own limits. It is priced anew, as these options say.
    Set(BucketSet),
}

impl Default for Options {
    fn default() -> Self {
        Self {
            max_batch_tokens: 2048,
            max_seqs: 256,
            max_input_tokens: None,
            max_total_tokens: None,
            page_size: 16,
            pages: None,
            max_memory: 4 << 30,
            block_ids: Vec::new(),
            block_tokens: 512,
            prefill: None,
            buckets: Buckets::default(),
            dense: false,
            prices: None,
            tokens_per_s: 20_000.0,
            rate: 1.0,
            self_check: true,
            dry_run: false,
        }
    }
}

impl Options {
    /// The prices of a pass through `model`.
    pub fn costs(&self, model: &Model) -> CostModel {
        if self.dense { self.unpadded_costs(model).dense() } else { self.unpadded_costs(model) }
    }

    pub(super) fn unpadded_costs(&self, model: &Model) -> CostModel {
        self.prices.unwrap_or_else(|| CostModel::for_spec(&model.kinds()[0].spec))
    }

    /// The model with a cache in these pages, unless it is an encoder.
    pub(super) fn served(&self, model: &Model) -> Result<Model> {
        self.check()?;
        let mut types = model.kinds().iter().map(|kind| KvTypes::of(&kind.spec));
        let quantized = types.find(|it| [it.k.format, it.v.format] != [KvFormat::Elements; 2]);
        if let Some(types) = quantized.filter(|_| model.is_encoder()) {
            bail!("kv_dtype is {types}, but an encoder has no cache to quantize");
        }
        let page_size = (!model.is_encoder()).then_some(self.page_size);
        model.map_specs(|spec| Spec { page_size, ..spec })
    }

    fn check(&self) -> Result<()> {
        check_range("max_batch_tokens", self.max_batch_tokens, 1..=MAX_TOKENS)?;
        check_range("max_seqs", self.max_seqs, 1..=MAX_SEQS)?;
        check_range("page_size", self.page_size, 1..=MAX_KEYS)?;
        check_range("block_tokens", self.block_tokens, 1..=MAX_KEYS)?;
        check_range("pages", self.pages.unwrap_or(1), 1..=MAX_PAGES)?;
        check_range("rate", self.rate, 1e-6..=f64::INFINITY)?;
        check_range("tokens_per_s", self.tokens_per_s, 1e-6..=1e12)
    }
}
