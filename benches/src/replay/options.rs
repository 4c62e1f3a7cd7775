//! What a replay can be told.

use clap::Parser;
use heedful::{
    Bucket, KvFormat, KvTypes, Result, Spec, bail,
    bucket::{BucketSet, CostModel, Ladder},
    limits::{MAX_KEYS, MAX_PAGES, MAX_SEQS, MAX_TOKENS, check_range},
    model::Model,
    prefill::Layout,
};

/// The settings of a replay. Most are flags of the `heedful` command too.
#[derive(Debug, Clone, PartialEq, Parser)]
#[group(id = "settings")]
pub struct Options {
    /// The budget of new tokens in a step. An encoder's longer prompt has a step to itself
    #[arg(long, value_name = "N", default_value_t = 2048)]
    pub max_batch_tokens: usize,
    /// The most requests that are served at once
    #[arg(long, value_name = "N", default_value_t = 256)]
    pub max_seqs: usize,
    /// The limit on a prompt [default: the trace's longest]
    #[arg(long, value_name = "N")]
    pub max_input_tokens: Option<usize>,
    /// The limit on a prompt and its output [default: the trace's longest]
    #[arg(long, value_name = "N")]
    pub max_total_tokens: Option<usize>,
    /// Keys in a page
    #[arg(long, value_name = "N", default_value_t = 16)]
    pub page_size: usize,
    /// Pages in a layer's cache [default: 256 MiB's worth, or the longest request if more]
    #[arg(long, value_name = "N")]
    pub pages: Option<usize>,
    /// The tokens that one of a trace's hash_ids stands for. The default is Mooncake's
    #[arg(long = "hash-block", value_name = "N", default_value_t = 512)]
    pub block_tokens: usize,
    /// A factor on the rate at which the trace's requests arrive; `inf` has all wait from the start
    #[arg(long, value_name = "FACTOR", default_value_t = 1.0)]
    pub rate: f64,
    /// Price attention as on a device that computes all of a bucket's pairs
    #[arg(long)]
    pub dense: bool,
    /// Measured prices of a token, of a query-key pair and of a pass [default: from the model]
    #[arg(long, value_name = "TOKEN,PAIR,PASS", value_parser = parse_prices)]
    pub prices: Option<CostModel>,
    /// The device's speed, in the prices' unit, which by default is a token
    #[arg(long, value_name = "N", default_value_t = 20_000.0)]
    pub tokens_per_s: f64,
    /// The bytes that caches and tensors may take in all: 4 GiB. Like layers share caches to fit.
    #[arg(skip = 4_u64 << 30)]
    pub max_memory: u64,
    /// The one layout for all of a step's prompts. The default groups them and chooses by cost.
    #[arg(skip)]
    pub prefill: Option<Layout>,
    /// Where the buckets come from.
    #[arg(skip)]
    pub buckets: Buckets,
    /// Whether the warm-up checks the device first: yes.
    #[arg(skip = true)]
    pub self_check: bool,
    /// Whether to compile and plan only, with no tensors and no launches.
    #[arg(skip)]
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
        Self::parse_from(["replay"])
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

fn parse_prices(text: &str) -> Result<CostModel, String> {
    let prices = Vec::from_iter(text.split(',').map(|price| price.trim().parse::<f64>()));
    let [Ok(token), Ok(pair), Ok(pass)] = prices[..] else {
        return Err("must be three numbers, as in 1,4e-5,64".into());
    };
    CostModel::new(token, pair, pass).map_err(|error| error.to_string())
}
