//! `heedful replay`: serves a trace with continuous batching, and reports what that took.

use std::path::PathBuf;

use heedful::{
    Device,
    bucket::{BucketSet, Ladder, read_gaudi_file},
    hal::DeviceInfo,
    prefill::Layout,
};
use heedful_benches::replay::{self, Buckets, Progress, Report, Times};
use itertools::Itertools;
use serde_json::json;

use super::buckets::is_json;
use crate::{
    Options, destination, device,
    engine::{self, Engine},
    failure::Outcome,
    output,
};

const PERCENTILES: [usize; 3] = [50, 90, 99];

#[derive(clap::Args)]
pub struct Args {
    /// A CSV or JSON Lines file of prompt and output lengths [default: a generated trace]
    trace: Option<PathBuf>,
    /// Give the model N layers of softmax attention, repeating its pattern
    #[arg(long, value_name = "N")]
    layers: Option<usize>,
    /// How a step's prompts are laid out
    #[arg(long, value_name = "MODE", default_value = "auto")]
    prefill: Prefill,
    /// Compile and plan, but run nothing
    #[arg(long)]
    dry_run: bool,
    /// The memory that caches and tensors may take in all
    #[arg(long, value_name = "MiB", default_value_t = replay::Options::default().max_memory >> 20)]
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
    #[command(flatten)]
    engine: engine::Args,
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

pub fn run(args: Args, options: &Options) -> Outcome {
    let inputs = [&args.trace, &args.engine.flags.model, &options.tuning, &args.buckets];
    destination::check(&[&args.save_buckets], &inputs)?;
    let mut engine = args.engine.read(args.trace.as_deref(), options)?;
    if let Some(count) = args.layers {
        engine.model = engine.model.with_layer_count(count)?;
    }
    engine.settings.max_memory = args.max_memory.saturating_mul(1 << 20);
    engine.settings.dry_run = args.dry_run;
    engine.settings.prefill = match args.prefill {
        Prefill::Auto => None,
        Prefill::Merged => Some(Layout::Merged),
        Prefill::Padded => Some(Layout::Padded),
    };
    engine.settings.buckets = match &args.buckets {
        Some(path) if is_json(path) => Buckets::Set(BucketSet::load(path)?),
        Some(path) => Buckets::Listed(read_gaudi_file(path, args.block_size)?),
        None => args.ladder.map_or(Buckets::FromTrace, Buckets::Ladder),
    };
    let Engine { model, requests, settings } = &engine;
    if let Buckets::Set(set) = &settings.buckets
        && set.costs() != settings.costs(model)
    {
        let (own, here) = (set.costs(), settings.costs(model));
        output::note(format_args!(
            "note: the set was made for {own}. It is priced anew by the flags and the model, at {here}"
        ));
    }
    let longest = requests.iter().map(|request| request.prompt_tokens).max().unwrap_or(0);
    if let Some(limit) = model.max_positions().filter(|&limit| limit < longest) {
        output::note(format_args!(
            "note: a prompt has {longest} tokens and the model has {limit} positions; attention \
             is replayed all the same"
        ));
    }

    let (runtime, bar) = (device::open(options)?, output::progress("loading", 0));
    let show = move |Progress { warming_up, done, total, .. }| {
        if done <= 1 {
            bar.set_prefix(if warming_up { "warming up" } else { "serving" });
            bar.set_length(total as u64);
        }
        bar.set_position(done as u64);
    };
    let report = replay::run(&runtime, model, requests, settings, show)?;
    if options.json {
        output::json(&to_json(&report, runtime.device().info()));
    } else {
        let row = |(name, value): (&str, String)| [name.into(), value];
        let title = if settings.dry_run { "dry run" } else { "replay" };
        let device = device::describe(runtime.device().info());
        output::table(&[title, &device], 2, rows(&engine, &report).into_iter().map(row));
    }
    Ok(args.save_buckets.map_or(Ok(()), |path| report.bucket_set.save(path))?)
}

pub fn padding(report: &Report) -> String {
    let [prompts, decodes, keys] =
        [report.padding(), report.decode_padding(), report.key_padding()]
            .map(|share| 100.0 * share);
    format!(
        "{prompts:.1}% of the prompts' tokens, {decodes:.1}% of the decodes, {keys:.1}% of the keys"
    )
}

fn rows(engine: &Engine, report: &Report) -> Vec<(&'static str, String)> {
    let Engine { model, settings, .. } = engine;
    let Report { requests, steps, prompt_tokens, decode_tokens, .. } = report;
    let Report { merged_groups, padded_groups, disk_hits, compile_time, .. } = report;
    let (used, all) = (report.buckets_used.len(), report.bucket_set.buckets().len());
    let timed = if settings.dry_run { "planning alone" } else { "attention alone" };
    let in_words = |times: &Times| {
        let each = PERCENTILES.iter().zip(times.percentiles(PERCENTILES));
        each.map(|(percent, time)| format!("p{percent} {time:.2?}")).join(", ")
    };
    let (programs, late) = (report.programs_compiled, report.compiles_after_warm_up);
    let mut rows = vec![
        ("requests", format!("{requests} in {steps} steps")),
        ("tokens", format!("{prompt_tokens} of prompts, {decode_tokens} decoded")),
        ("throughput", format!("{:.0} tokens/s, {timed}", report.tokens_per_s())),
        ("step time", in_words(&report.step_times)),
        ("padding", padding(report)),
        ("groups", format!("{merged_groups} merged, {padded_groups} padded")),
        ("cost", format!("{:.0}, of which prefill {:.0}", report.cost(), report.prefill_cost)),
        ("buckets", format!("{used} used of {all}")),
        ("programs", format!("{programs} in {compile_time:.2?}, {disk_hits} from disk")),
        ("compiles after warm-up", late.to_string()),
    ];
    if let Some(latency) = &report.latency {
        let last = engine.requests.last().map_or(0.0, |request| request.arrival.as_secs_f64());
        let (rate, speed) = (*requests as f64 * settings.rate / last, settings.tokens_per_s);
        rows.push(("arrivals", format!("{rate:.2} a second, on a device of {speed} tokens/s")));
        rows.push(("to first token", in_words(&latency.to_first_token) + ", by the prices"));
        rows.push(("between tokens", in_words(&latency.between_tokens) + ", by the prices"));
    }
    if engine.requests.iter().any(|request| !request.block_ids.is_empty()) {
        let cached = 100.0 * report.cached_prompt_tokens as f64 / (*prompt_tokens).max(1) as f64;
        let once = 100.0 * report.keys_read_once();
        rows.push(("prefix cache", format!("held {cached:.1}% of the prompts' tokens")));
        rows.push(("read once", format!("{once:.1}% of the decodes' keys, which they share")));
    }
    if !report.peak_pages.is_empty() {
        rows.push(("peak pages", report.peak_pages.iter().join(" and ")));
    }
    if let Some(linear) = model.linear() {
        let (slots, layers) = (report.peak_states, linear.indices.len());
        rows.push(("peak states", format!("{slots} in each of {layers} linear layers")));
    }
    let (caches, layers) = (report.caches, model.layers().len());
    if (1..layers).contains(&caches) {
        rows.push(("caches", format!("{caches} shared by {layers} layers, to fit --max-memory")));
    }
    if !settings.dry_run {
        let (checks, worst) = (report.spot_checks, 100.0 * report.worst_share_of_tolerance);
        rows.push(("spot checks", format!("{checks} passed, within {worst:.1}% of the tolerance")));
    }
    rows
}

fn to_json(report: &Report, info: &DeviceInfo) -> serde_json::Value {
    let in_ms = |times: &Times| -> serde_json::Value {
        let each = PERCENTILES.iter().zip(times.percentiles(PERCENTILES));
        each.map(|(percent, time)| (format!("p{percent}"), 1e3 * time.as_secs_f64())).collect()
    };
    let latency = report.latency.as_ref();
    json!({
        "requests": report.requests,
        "steps": report.steps,
        "prompt_tokens": report.prompt_tokens,
        "decode_tokens": report.decode_tokens,
        "cached_prompt_tokens": report.cached_prompt_tokens,
        "keys_read_once": report.keys_read_once(),
        "programs_compiled": report.programs_compiled,
        "disk_hits": report.disk_hits,
        "compiles_after_warmup": report.compiles_after_warm_up,
        "compile_ms": report.compile_time.as_secs_f64() * 1e3,
        "padding": report.padding(),
        "decode_padding": report.decode_padding(),
        "key_padding": report.key_padding(),
        "cost": report.cost(),
        "prefill_cost": report.prefill_cost,
        "merged_groups": report.merged_groups,
        "padded_groups": report.padded_groups,
        "tokens_per_s": report.tokens_per_s(),
        "step_ms": in_ms(&report.step_times),
        "time_to_first_token_ms": latency.map(|latency| in_ms(&latency.to_first_token)),
        "time_between_tokens_ms": latency.map(|latency| in_ms(&latency.between_tokens)),
        "products": device::products(info),
        "buckets": report.bucket_set.buckets().len(),
        "buckets_used": report.buckets_used.len(),
        "peak_pages": report.peak_pages,
        "peak_states": report.peak_states,
        "caches": report.caches,
        "spot_checks": report.spot_checks,
    })
}
