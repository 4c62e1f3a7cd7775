//! The flags that describe a serving engine, which `replay` runs and `buckets` fits a set to.

use std::{
    num::NonZeroUsize,
    path::{Path, PathBuf},
};

use heedful::{DType, model::Model};
use heedful_benches::{
    KvTypes, replay,
    trace::{Request, Trace, check_block_ids},
};

use crate::{
    failure::{Failure, Outcome, Status},
    model::{self, Form},
    output,
};

const GENERATED_REQUESTS: usize = 32;
const MAX_GENERATED_REQUESTS: usize = 1 << 20;

#[derive(clap::Args, Default, PartialEq)]
#[group(id = "engine")]
#[command(next_help_heading = "The engine")]
pub struct Args {
    /// The model's config.json [default: a small built-in model]
    #[arg(long, value_name = "CONFIG.json")]
    pub model: Option<PathBuf>,
    /// Use the latent form of a model such as DeepSeek's, as engines do in decode
    #[arg(long)]
    latent: bool,
    /// The type that the model runs in [default: the config's]
    #[arg(long, value_name = "TYPE")]
    dtype: Option<DType>,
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
}

/// What is served, and how.
pub struct Engine {
    pub model: Model,
    pub requests: Vec<Request>,
    pub settings: replay::Options,
}

impl Args {
    /// Reads the model and the trace. With no trace, one is generated.
    pub fn read(&self, trace: Option<&Path>) -> Outcome<Engine> {
        let model = match &self.model {
            Some(path) => model::read(path)?,
            None => replay::builtin_model()?,
        };
        let Self { latent, dtype, kv_dtype, .. } = *self;
        let model = Form { latent, dtype, kv_dtype, page_size: None }.apply(&model)?;
        let Trace { requests, block_ids, .. } = self.read_trace(trace)?;

        let mut settings = replay::Options::default();
        settings.max_batch_tokens = self.max_batch_tokens.unwrap_or(settings.max_batch_tokens);
        settings.max_seqs = self.max_seqs.unwrap_or(settings.max_seqs);
        settings.max_input_tokens = self.max_input_tokens;
        settings.max_total_tokens = self.max_total_tokens;
        settings.page_size = self.page_size.unwrap_or(settings.page_size);
        settings.pages = self.pages;
        settings.block_tokens = self.hash_block.unwrap_or(settings.block_tokens);
        match check_block_ids(&requests, &block_ids, settings.block_tokens) {
            _ if self.no_prefix_cache => {}
            Err(why) if self.hash_block.is_none() => {
                output::note(format!("warning: prefix caching is off: {why}. Give --hash-block"));
            }
            _ => settings.block_ids = block_ids,
        }
        Ok(Engine { model, requests, settings })
    }

    fn read_trace(&self, path: Option<&Path>) -> Outcome<Trace> {
        let mut trace = path.map(Trace::read).transpose()?.unwrap_or_default();
        match (path, self.requests.map(NonZeroUsize::get)) {
            (Some(_), count) => trace.requests.truncate(count.unwrap_or(usize::MAX)),
            (None, Some(count)) if count > MAX_GENERATED_REQUESTS => {
                let message = format!(
                    "--requests is {count}, but a generated trace has at most {MAX_GENERATED_REQUESTS}"
                );
                return Err(Failure::new(Status::BadInput, message));
            }
            (None, count) => {
                trace
                    .requests
                    .extend(replay::builtin_trace().take(count.unwrap_or(GENERATED_REQUESTS)));
            }
        }
        Ok(trace)
    }
}
