//! The flags that describe a serving engine, which `replay` runs and `buckets` fits a set to.

use std::{num::NonZeroUsize, path::Path};

use heedful::{KvTypes, model::Model};
use heedful_benches::{
    replay,
    trace::{Request, Trace, check_block_ids},
};

use crate::{
    Options,
    failure::{Outcome, refuse},
    model, output,
};

const GENERATED_REQUESTS: usize = 32;
const MAX_GENERATED_REQUESTS: usize = 1 << 20;

/// The groups that the flags are in.
pub const GROUPS: [&str; 3] = ["model_flags", "settings", "engine"];

#[derive(clap::Args)]
#[group(id = "engine")]
#[command(mut_arg("model", |flag| flag.help("The model's config.json [default: a small built-in model]")))]
pub struct Args {
    #[command(flatten)]
    pub flags: model::Args,
    /// The type of the cache, such as q8_0, or K's and V's as q8_0/q4_0 [default: the same]
    #[arg(long, value_name = "TYPE", group = "engine")]
    kv_dtype: Option<KvTypes>,
    #[command(flatten, next_help_heading = "The engine")]
    settings: replay::Options,
    /// Serve only the first N requests
    #[arg(long, value_name = "N", group = "engine", value_parser = crate::at_least_one)]
    requests: Option<NonZeroUsize>,
    /// Compute every prompt in full, even if the trace has hash_ids
    #[arg(long, group = "engine", conflicts_with = "block_tokens")]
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
    pub fn read(&self, trace: Option<&Path>, options: &Options) -> Outcome<Engine> {
        let model = self.flags.read()?.map_or_else(replay::builtin_model, Ok)?;
        let (model, settings) =
            (self.flags.serve(&model, self.kv_dtype, None)?, self.settings.clone());
        let Trace { mut requests, unread_times } = self.read_trace(trace)?;
        let why_untimed = || unread_times.clone().unwrap_or("the trace has none".into());
        let is_timed = requests.iter().any(|request| !request.arrival.is_zero());
        match options.is_given("rate").then_some(settings.rate) {
            Some(rate) if rate.is_finite() && !is_timed && requests.len() > 1 => {
                return refuse(format!("--rate needs arrival times, but {}", why_untimed()));
            }
            None if unread_times.is_some() => output::note(format_args!(
                "warning: all requests wait from the start, as with --rate inf: {}",
                why_untimed()
            )),
            _ => {}
        }

        let misfit = check_block_ids(&requests, settings.block_tokens).err();
        let misfit = misfit.filter(|_| !self.no_prefix_cache && !options.is_given("block_tokens"));
        if let Some(why) = &misfit {
            output::note(format!("warning: prefix caching is off: {why}. Give --hash-block"));
        }
        if self.no_prefix_cache || misfit.is_some() {
            requests.iter_mut().for_each(|request| request.block_ids.clear());
        }
        Ok(Engine { model, requests, settings })
    }

    fn read_trace(&self, path: Option<&Path>) -> Outcome<Trace> {
        let count = self.requests.map(NonZeroUsize::get);
        if let Some(path) = path {
            let mut trace = Trace::read(path)?;
            trace.requests.truncate(count.unwrap_or(usize::MAX));
            return Ok(trace);
        }
        let count = count.unwrap_or(GENERATED_REQUESTS);
        if count > MAX_GENERATED_REQUESTS {
            return refuse(format!(
                "--requests is {count}, but a generated trace has at most {MAX_GENERATED_REQUESTS}"
            ));
        }
        Ok(Trace { requests: replay::builtin_trace().take(count).collect(), unread_times: None })
    }
}
