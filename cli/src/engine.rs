//! The flags that describe a serving engine, which `replay` runs and `buckets` fits a set to.

use std::{num::NonZeroUsize, path::Path};

use heedful::{KvTypes, bucket::CostModel, model::Model};
use heedful_benches::{
    replay,
    trace::{Request, Trace, check_block_ids},
};

use crate::{
    failure::{Outcome, refuse},
    model, output,
};

const GENERATED_REQUESTS: usize = 32;
const MAX_GENERATED_REQUESTS: usize = 1 << 20;

#[derive(clap::Args, Default, PartialEq)]
#[group(id = "engine")]
#[command(
    next_help_heading = "The engine, which serves a small built-in model unless --model is given"
)]
pub struct Args {
    /// The type of the cache, such as q8_0, or K's and V's as q8_0/q4_0 [default: the same]
    #[arg(long, value_name = "TYPE")]
    kv_dtype: Option<KvTypes>,
    /// Serve only the first N requests
    #[arg(long, value_name = "N", value_parser = crate::at_least_one)]
    requests: Option<NonZeroUsize>,
    /// The budget of new tokens in a step [default: 2048]
    #[arg(long, value_name = "N")]
    max_batch_tokens: Option<usize>,
    /// The most requests that are served at once [default: 256]
    #[arg(long, value_name = "N")]
    max_seqs: Option<usize>,
    /// The limit on a prompt [default: the trace's longest]
    #[arg(long, value_name = "N")]
    max_input_tokens: Option<usize>,
    /// The limit on a prompt and its output [default: the trace's longest]
    #[arg(long, value_name = "N")]
    max_total_tokens: Option<usize>,
    /// Keys in a page [default: 16]
    #[arg(long, value_name = "N")]
    page_size: Option<usize>,
    /// Pages in a layer's cache [default: what the trace needs, up to 256 MiB]
    #[arg(long, value_name = "N")]
    pages: Option<usize>,
    /// The tokens that one of a trace's hash_ids stands for [default: 512]
    #[arg(long, value_name = "N")]
    hash_block: Option<usize>,
    /// Compute every prompt in full, even if the trace has hash_ids
    #[arg(long, conflicts_with = "hash_block")]
    no_prefix_cache: bool,
    /// A factor on the rate at which the trace's requests arrive; `inf` has all wait from the start [default: 1]
    #[arg(long, value_name = "FACTOR")]
    rate: Option<f64>,
    /// Price attention as on a device that computes all of a bucket's pairs
    #[arg(long)]
    dense: bool,
    /// Measured prices of a token, of a query-key pair and of a pass [default: from the model]
    #[arg(long, value_name = "TOKEN,PAIR,PASS", value_parser = parse_prices)]
    prices: Option<CostModel>,
    /// The device's speed, in the prices' unit, which by default is a token [default: 20000]
    #[arg(long, value_name = "N")]
    tokens_per_s: Option<f64>,
}

/// What is served, and how.
pub struct Engine {
    pub model: Model,
    pub requests: Vec<Request>,
    pub settings: replay::Options,
}

impl Args {
    /// Reads the model and the trace. With no trace, one is generated.
    pub fn read(&self, flags: &model::Args, trace: Option<&Path>) -> Outcome<Engine> {
        let model = flags.read()?.map_or_else(replay::builtin_model, Ok)?;
        let model = flags.serve(&model, self.kv_dtype, None)?;
        let Trace { requests, block_ids, unread_times } = self.read_trace(trace)?;
        let why_untimed = || unread_times.clone().unwrap_or("the trace has none".into());
        let is_timed = requests.iter().any(|request| !request.arrival.is_zero());
        match self.rate {
            Some(rate) if rate.is_finite() && !is_timed && requests.len() > 1 => {
                return refuse(format!("--rate needs arrival times, but {}", why_untimed()));
            }
            None if unread_times.is_some() => output::note(format_args!(
                "warning: all requests wait from the start, as with --rate inf: {}",
                why_untimed()
            )),
            _ => {}
        }

        let usual = replay::Options::default();
        let block_tokens = self.hash_block.unwrap_or(usual.block_tokens);
        let block_ids = match check_block_ids(&requests, &block_ids, block_tokens) {
            _ if self.no_prefix_cache => Vec::new(),
            Err(why) if self.hash_block.is_none() => {
                output::note(format!("warning: prefix caching is off: {why}. Give --hash-block"));
                Vec::new()
            }
            _ => block_ids,
        };
        let settings = replay::Options {
            max_batch_tokens: self.max_batch_tokens.unwrap_or(usual.max_batch_tokens),
            max_seqs: self.max_seqs.unwrap_or(usual.max_seqs),
            max_input_tokens: self.max_input_tokens,
            max_total_tokens: self.max_total_tokens,
            page_size: self.page_size.unwrap_or(usual.page_size),
            pages: self.pages,
            block_ids,
            block_tokens,
            dense: self.dense,
            prices: self.prices,
            tokens_per_s: self.tokens_per_s.unwrap_or(usual.tokens_per_s),
            rate: self.rate.unwrap_or(usual.rate),
            ..usual
        };
        Ok(Engine { model, requests, settings })
    }

    fn read_trace(&self, path: Option<&Path>) -> Outcome<Trace> {
        let count = self.requests.map(NonZeroUsize::get);
        if let Some(path) = path {
            let mut trace = Trace::read(path)?;
            trace.requests.truncate(count.unwrap_or(usize::MAX));
            trace.block_ids.truncate(trace.requests.len());
            return Ok(trace);
        }
        match count.unwrap_or(GENERATED_REQUESTS) {
            count @ ..=MAX_GENERATED_REQUESTS => Ok(Trace {
                requests: replay::builtin_trace().take(count).collect(),
                ..Trace::default()
            }),
            count => refuse(format!(
                "--requests is {count}, but a generated trace has at most {MAX_GENERATED_REQUESTS}"
            )),
        }
    }
}

fn parse_prices(text: &str) -> Result<CostModel, String> {
    let prices = Vec::from_iter(text.split(',').map(|price| price.trim().parse::<f64>()));
    let [Ok(token), Ok(pair), Ok(pass)] = prices[..] else {
        return Err("must be three numbers, as in 1,4e-5,64".into());
    };
    CostModel::new(token, pair, pass).map_err(|error| error.to_string())
}
