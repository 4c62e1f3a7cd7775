//! `heedful replay`: serves a trace with continuous batching, and reports what that took.

use std::{num::NonZeroUsize, path::PathBuf};

use comfy_table::Cell;
use heedful::{
    Backend, Runtime,
    bucket::{Ladder, read_gaudi_file},
    model::Model,
    prefill::Layout,
};
use heedful_benches::{
    replay::{self, Buckets, Progress, Report},
    trace::{self, Request},
};
use serde_json::json;

use crate::{
    Options, destination,
    device::{self, Task},
    failure::{Failure, Outcome, Status},
    output,
};

const GENERATED_REQUESTS: usize = 32;
const MAX_GENERATED_REQUESTS: usize = 1 << 20;
const PERCENTILES: [usize; 3] = [50, 90, 99];

#[derive(clap::Args)]
pub struct Args {
    /// A CSV or JSON Lines file of prompt and output lengths [default: a generated trace]
    trace: Option<PathBuf>,
    /// The model's config.json [default: a small built-in model]
    #[arg(long, value_name = "CONFIG.json")]
    model: Option<PathBuf>,
    /// Serve only the first N requests
    #[arg(long, value_name = "N", value_parser = crate::at_least_one)]
    requests: Option<NonZeroUsize>,
    /// Give the model N layers, repeating its pattern
    #[arg(long, value_name = "N")]
    layers: Option<usize>,
    /// The budget of new tokens in a step
    #[arg(long, value_name = "N", default_value_t = defaults().max_batch_tokens)]
    max_batch_tokens: usize,
    /// How a step's prompts are laid out
    #[arg(long, value_name = "MODE", default_value = "auto")]
    prefill: Prefill,
    /// Compile and plan, but run nothing
    #[arg(long)]
    dry_run: bool,
    /// The most requests that are served at once
    #[arg(long, value_name = "N", default_value_t = defaults().max_seqs)]
    max_seqs: usize,
    /// The limit on a prompt [default: the trace's longest]
    #[arg(long, value_name = "N")]
    max_input_tokens: Option<usize>,
    /// The limit on a prompt and its output [default: the trace's longest]
    #[arg(long, value_name = "N")]
    max_total_tokens: Option<usize>,
    /// Keys in a page
    #[arg(long, value_name = "N", default_value_t = defaults().page_size)]
    page_size: usize,
    /// Pages in a layer's cache [default: what the trace needs, up to 256 MiB]
    #[arg(long, value_name = "N")]
    pages: Option<usize>,
    /// The memory that caches and tensors may take in all
    #[arg(long, value_name = "MiB", default_value_t = defaults().max_memory >> 20)]
    max_memory: u64,
    /// The lengths of a row in prefill, written as for `heedful buckets`
    #[arg(long, value_name = "SPEC", conflicts_with = "buckets")]
    ladder: Option<Ladder>,
    /// Use a saved bucket set (.json) or a vllm-gaudi bucket file
    #[arg(long, value_name = "FILE")]
    buckets: Option<PathBuf>,
    /// Keys in a block of a vllm-gaudi bucket file
    #[arg(long, value_name = "N", default_value_t = 128, requires = "buckets")]
    block_size: usize,
    /// Save the bucket set
    #[arg(long, value_name = "FILE.json")]
    save_buckets: Option<PathBuf>,
    /// Price attention as on a device that computes all of a bucket's pairs
    #[arg(long)]
    dense: bool,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Prefill {
    /// Group them, and choose each group's layout by cost
    Auto,
    /// All in one row
    Merged,
    /// All in one rectangle
    Padded,
}

fn defaults() -> replay::Options {
    replay::Options::default()
}

struct Replay {
    model: Model,
    requests: Vec<Request>,
    settings: replay::Options,
    save_buckets: Option<PathBuf>,
}

pub fn run(args: Args, options: &Options) -> Outcome {
    destination::check(args.save_buckets.as_deref(), &[&args.trace, &args.model, &options.tuning])?;
    let (model, requests) = (read_model(&args)?, read_requests(&args)?);
    let longest = requests.iter().map(|request| request.prompt_tokens).max().unwrap_or(0);
    if let Some(limit) = model.max_positions().filter(|&limit| limit < longest) {
        output::note(format_args!(
            "note: a prompt has {longest} tokens and the model has {limit} positions; attention \
             is replayed all the same"
        ));
    }
    let settings = settings(&args)?;
    device::dispatch(Replay { model, requests, settings, save_buckets: args.save_buckets }, options)
}

fn read_model(args: &Args) -> Outcome<Model> {
    let model = args.model.as_ref().map_or_else(replay::builtin_model, Model::read)?;
    model.notes().iter().for_each(|note| output::note(format_args!("note: {note}")));
    Ok(model.with_layer_count(args.layers.unwrap_or(model.layers().len()))?)
}

fn read_requests(args: &Args) -> Outcome<Vec<Request>> {
    let count = args.requests.map(NonZeroUsize::get);
    if let Some(path) = &args.trace {
        return Ok(trace::read(path)?.into_iter().take(count.unwrap_or(usize::MAX)).collect());
    }
    match count.unwrap_or(GENERATED_REQUESTS) {
        count @ ..=MAX_GENERATED_REQUESTS => Ok(replay::builtin_trace().take(count).collect()),
        count => Err(Failure::new(
            Status::BadInput,
            format!(
                "--requests is {count}, but a generated trace has at most {MAX_GENERATED_REQUESTS}"
            ),
        )),
    }
}

fn settings(args: &Args) -> Outcome<replay::Options> {
    let mut settings = defaults();
    settings.max_batch_tokens = args.max_batch_tokens;
    settings.max_seqs = args.max_seqs;
    settings.max_input_tokens = args.max_input_tokens;
    settings.max_total_tokens = args.max_total_tokens;
    settings.page_size = args.page_size;
    settings.pages = args.pages;
    settings.max_memory = args.max_memory.saturating_mul(1 << 20);
    settings.dense = args.dense;
    settings.dry_run = args.dry_run;
    settings.prefill = match args.prefill {
        Prefill::Auto => None,
        Prefill::Merged => Some(Layout::Merged),
        Prefill::Padded => Some(Layout::Padded),
    };
    settings.buckets = match (&args.buckets, &args.ladder) {
        (Some(path), _) => match super::buckets::load_set(path)? {
            Some(set) => Buckets::Set(set),
            None => Buckets::Listed(read_gaudi_file(path, args.block_size)?),
        },
        (None, Some(ladder)) => Buckets::Ladder(ladder.clone()),
        (None, None) => Buckets::FromTrace,
    };
    Ok(settings)
}

impl Task for Replay {
    fn run<D: Backend>(self, runtime: &Runtime<D>, options: &Options) -> Outcome {
        let bar = output::progress("loading", 0);
        let show = move |Progress { warming_up, done, total, .. }| {
            if done <= 1 {
                bar.set_prefix(if warming_up { "warming up" } else { "serving" });
                bar.set_length(total as u64);
            }
            bar.set_position(done as u64);
        };
        let report = replay::run(runtime, &self.model, &self.requests, &self.settings, show)?;
        if options.json {
            output::json(&to_json(&report));
        } else {
            let row = |(name, value)| vec![Cell::new(name), Cell::new(value)];
            let title = if self.settings.dry_run { "dry run" } else { "replay" };
            let device = &runtime.device().info().name;
            output::table(&[title, device], 2, self.rows(&report).into_iter().map(row));
        }
        Ok(self.save_buckets.map_or(Ok(()), |path| report.bucket_set.save(path))?)
    }
}

impl Replay {
    fn rows(&self, report: &Report) -> Vec<(&'static str, String)> {
        let Report { requests, steps, prompt_tokens, decode_tokens, .. } = report;
        let Report { merged_groups, padded_groups, disk_hits, compile_time, .. } = report;
        let (used, all) = (report.buckets_used.len(), report.bucket_set.buckets().len());
        let timed = if self.settings.dry_run { "planning alone" } else { "attention alone" };
        let times = PERCENTILES.map(|p| format!("p{p} {:.2?}", report.step_time_percentile(p)));
        let peaks = Vec::from_iter(report.peak_pages.iter().map(usize::to_string));
        let (programs, late) = (report.programs_compiled, report.compiles_after_warm_up);
        let mut rows = vec![
            ("requests", format!("{requests} in {steps} steps")),
            ("tokens", format!("{prompt_tokens} of prompts, {decode_tokens} decoded")),
            ("throughput", format!("{:.0} tokens/s, {timed}", report.tokens_per_s())),
            ("step time", times.join(", ")),
            ("padding", format!("{:.1}% of the prompts' tokens", 100.0 * report.padding())),
            ("groups", format!("{merged_groups} merged, {padded_groups} padded")),
            ("cost", format!("{:.0}, of which prefill {:.0}", report.cost(), report.prefill_cost)),
            ("buckets", format!("{used} used of {all}")),
            ("programs", format!("{programs} in {compile_time:.2?}, {disk_hits} from disk")),
            ("compiles after warm-up", late.to_string()),
        ];
        if !peaks.is_empty() {
            rows.push(("peak pages", peaks.join(" and ")));
        }
        let (caches, layers) = (report.caches, self.model.layers().len());
        if (1..layers).contains(&caches) {
            rows.push((
                "caches",
                format!("{caches} shared by {layers} layers, to fit --max-memory"),
            ));
        }
        if !self.settings.dry_run {
            let (checks, worst) = (report.spot_checks, 100.0 * report.worst_share_of_tolerance);
            rows.push((
                "spot checks",
                format!("{checks} passed, within {worst:.1}% of the tolerance"),
            ));
        }
        rows
    }
}

fn to_json(report: &Report) -> serde_json::Value {
    let step_ms =
        PERCENTILES.map(|p| (format!("p{p}"), report.step_time_percentile(p).as_secs_f64() * 1e3));
    json!({
        "requests": report.requests,
        "steps": report.steps,
        "prompt_tokens": report.prompt_tokens,
        "decode_tokens": report.decode_tokens,
        "programs_compiled": report.programs_compiled,
        "disk_hits": report.disk_hits,
        "compiles_after_warmup": report.compiles_after_warm_up,
        "compile_ms": report.compile_time.as_secs_f64() * 1e3,
        "padding": report.padding(),
        "cost": report.cost(),
        "prefill_cost": report.prefill_cost,
        "merged_groups": report.merged_groups,
        "padded_groups": report.padded_groups,
        "tokens_per_s": report.tokens_per_s(),
        "step_ms": serde_json::Value::from_iter(step_ms),
        "buckets": report.bucket_set.buckets().len(),
        "buckets_used": report.buckets_used.len(),
        "peak_pages": report.peak_pages,
        "caches": report.caches,
        "spot_checks": report.spot_checks,
    })
}
