//! `heedful buckets`: makes or fits a ladder, fits a whole set to an engine's steps, or
//! lists the buckets of a file.

use std::path::{Path, PathBuf};

use comfy_table::Cell;
use heedful::{
    Bucket,
    bucket::{BucketSet, Ladder, read_gaudi_file},
};
use heedful_benches::{
    replay::{Fit, Traffic, plot_ladder},
    trace,
};
use serde_json::json;

use crate::{
    Options, destination,
    engine::{self, Engine},
    failure::Outcome,
    output,
};

const DECODE_COUNT: usize = 4;
/// Other counts are tried up to this, or to twice the count that was asked for.
const MOST_TRIED: usize = 16;

#[derive(clap::Args)]
#[command(mut_group("engine", |group| group.conflicts_with_all(["ladder", "file"])))]
#[command(group(clap::ArgGroup::new("source").required(true).args(["ladder", "fit", "file"])))]
pub struct Args {
    /// linear:MIN,STEP,MAX, exponential:MIN,STEP,MAX,LIMIT or
    /// padding-aware:MIN,STEP,MAX,PAD_MAX,PAD_PERCENT
    #[arg(long, value_name = "SPEC")]
    ladder: Option<Ladder>,
    /// Measure the padding of --ladder on this trace's prompts
    #[arg(long, conflicts_with_all = ["fit", "file"])]
    trace: Option<PathBuf>,
    /// Find the ladder that pads this trace's prompts least or, with --out or any flag of the
    /// engine, the bucket set that pads its steps least
    #[arg(long, value_name = "TRACE", requires = "count")]
    fit: Option<PathBuf>,
    /// How many values the fitted ladder has
    #[arg(long, value_name = "K", conflicts_with_all = ["ladder", "file"])]
    count: Option<usize>,
    /// The fitted values are multiples of this
    #[arg(long, value_name = "N", default_value_t = 128, conflicts_with_all = ["ladder", "file"])]
    step: usize,
    /// How many sizes of decode a fitted set has [default: 4]
    #[arg(long, value_name = "K", conflicts_with_all = ["ladder", "file"])]
    decode_count: Option<usize>,
    /// Save the fitted set, for `heedful replay --buckets` and `BucketSet::load`
    #[arg(long, value_name = "FILE.json", conflicts_with_all = ["ladder", "file"])]
    out: Option<PathBuf>,
    /// Draw the prompts' lengths against the ladder
    #[arg(long, value_name = "FILE.svg", conflicts_with = "file")]
    plot: Option<PathBuf>,
    /// List the buckets of a saved set (.json) or of a vllm-gaudi bucket file
    #[arg(long)]
    file: Option<PathBuf>,
    /// Keys in a block of a vllm-gaudi bucket file
    #[arg(long, value_name = "N", default_value_t = 128, conflicts_with_all = ["ladder", "fit"])]
    block_size: usize,
    #[command(flatten)]
    engine: engine::Args,
}

pub fn run(args: Args, options: &Options) -> Outcome {
    let inputs = [&args.fit, &args.trace, &args.engine.model];
    destination::check(args.plot.as_deref(), &inputs)?;
    destination::check(args.out.as_deref(), &inputs)?;
    if args.out.is_some() || args.decode_count.is_some() || args.engine != engine::Args::default() {
        return fit_set(&args, options);
    }
    if let Some(path) = &args.file {
        let buckets = match load_set(path)? {
            Some(set) => set.buckets().to_vec(),
            None => read_gaudi_file(path, args.block_size)?,
        };
        print_buckets(&buckets, options);
        return Ok(());
    }

    let requests = args.fit.or(args.trace).map(trace::read).transpose()?.unwrap_or_default();
    let lengths = Vec::from_iter(requests.iter().map(|request| request.prompt_tokens));
    let ladder = match args.ladder {
        Some(ladder) => ladder,
        None => Ladder::fitted(lengths.iter().copied(), args.count.unwrap_or(0), args.step)?,
    };
    if ladder.values().is_empty() {
        output::note("note: the ladder is empty: no multiple of the step lies from MIN to MAX");
    }
    let padding = (!lengths.is_empty()).then(|| ladder.padding(lengths.iter().copied()));
    let padding = padding.transpose()?;
    if let Some(path) = &args.plot {
        plot_ladder(path, &ladder, &lengths)?;
    }

    match (options.json, padding) {
        (true, None) => output::json(&json!({ "values": ladder.values() })),
        (true, Some(padding)) => {
            output::json(&json!({ "values": ladder.values(), "padding": padding }));
        }
        (false, None) => output::line(spaced(&ladder)),
        (false, Some(padding)) => print_fit(&ladder, &lengths, padding),
    }
    Ok(())
}

fn fit_set(args: &Args, options: &Options) -> Outcome {
    if args.out.as_deref().is_some_and(|path| !is_json(path)) {
        output::note("warning: `replay --buckets` takes a file for a set only if it ends in .json");
    }
    let Engine { model, requests, settings } = args.engine.read(args.fit.as_deref())?;
    let (traffic, count) = (Traffic::new(&model, &requests, &settings)?, args.count.unwrap_or(0));
    let fit_with = |count| traffic.fit(count, args.step, args.decode_count.unwrap_or(DECODE_COUNT));
    let fit = fit_with(count)?;
    let sizes = fit.prefill.values().len();
    if sizes < count {
        output::note(format_args!(
            "note: --count is {count}, but these steps round up to only {sizes} of the multiples \
             of --step"
        ));
    }

    let doubling = (0..).map(|power| 1 << power).take_while(|&k| k <= MOST_TRIED.max(2 * count));
    let mut others =
        Vec::from_iter(doubling.map_while(|count| fit_with(count).ok()).chain([fit.clone()]));
    others.sort_by_key(|fit| fit.set.buckets().len());
    others.dedup();
    if options.json {
        output::json(&set_to_json(&fit, &others));
    } else {
        print_set(&fit, &others);
    }
    args.out.as_ref().map_or(Ok(()), |path| fit.set.save(path))?;
    Ok(args.plot.as_ref().map_or(Ok(()), |path| traffic.plot(path, &fit))?)
}

fn set_to_json(fit: &Fit, others: &[Fit]) -> serde_json::Value {
    let point = |fit: &Fit| {
        let (count, buckets) = (fit.prefill.values().len(), fit.set.buckets().len());
        json!({ "count": count, "buckets": buckets, "padding": fit.padding })
    };
    json!({
        "values": fit.prefill.values(),
        "padding": fit.padding,
        "decode_values": fit.decode.values(),
        "decode_padding": fit.decode_padding,
        "buckets": fit.set.buckets().len(),
        "limits": bucket_to_json(&fit.set.limits()),
        "padding_by_compiles": Vec::from_iter(others.iter().map(point)),
    })
}

fn print_set(fit: &Fit, others: &[Fit]) {
    let percent = |share: f64| format!("{:.1}%", 100.0 * share);
    let Bucket { seqs, tokens, keys, .. } = fit.set.limits();
    output::line(format_args!(
        "prefill: {} tokens, padded by {}",
        spaced(&fit.prefill),
        percent(fit.padding)
    ));
    if !fit.decode.values().is_empty() {
        let padding = percent(fit.decode_padding);
        output::line(format_args!(
            "decode: {} sequences, padded by {padding}",
            spaced(&fit.decode)
        ));
    }
    output::line(format_args!(
        "limits: {seqs} sequences, {tokens} new tokens and {keys} keys in a step\n"
    ));
    let row = |other: &Fit| {
        let [count, buckets] = [other.prefill.values().len(), other.set.buckets().len()];
        let mark = if other == fit { "this set" } else { "" };
        vec![
            Cell::new(count),
            Cell::new(buckets),
            Cell::new(percent(other.padding)),
            Cell::new(mark),
        ]
    };
    output::table(
        &["--count", "buckets to compile", "padding of prefill", ""],
        0,
        others.iter().map(row),
    );
}

fn spaced(ladder: &Ladder) -> String {
    Vec::from_iter(ladder.values().iter().map(usize::to_string)).join(" ")
}

fn is_json(path: &Path) -> bool {
    path.extension().is_some_and(|ending| ending.eq_ignore_ascii_case("json"))
}

/// Loads a saved set if the name ends in `.json`. Any other bucket file is one of vllm-gaudi's.
pub fn load_set(path: &Path) -> Outcome<Option<BucketSet>> {
    Ok(is_json(path).then(|| BucketSet::load(path)).transpose()?)
}

fn print_fit(ladder: &Ladder, lengths: &[usize], padding: f64) {
    let mut prompts = vec![0; ladder.values().len()];
    for &length in lengths.iter().filter(|&&length| length > 0) {
        prompts[ladder.values().partition_point(|&value| value < length)] += 1;
    }
    let row = |(value, prompts)| vec![Cell::new(value), Cell::new(prompts)];
    output::table(&["bucket", "prompts"], 0, ladder.values().iter().zip(prompts).map(row));
    output::line(format_args!("padding: {:.1}% of the real tokens", 100.0 * padding));
}

const AXES: [&str; 4] = ["seqs", "tokens", "query_len", "keys"];

fn sizes(bucket: &Bucket) -> [usize; 4] {
    [bucket.seqs, bucket.tokens, bucket.query_len, bucket.keys]
}

fn bucket_to_json(bucket: &Bucket) -> serde_json::Value {
    AXES.into_iter().zip(sizes(bucket)).collect()
}

fn print_buckets(buckets: &[Bucket], options: &Options) {
    if options.json {
        buckets.iter().for_each(|bucket| output::json(&bucket_to_json(bucket)));
    } else {
        output::table(&AXES, 0, buckets.iter().map(|bucket| sizes(bucket).map(Cell::new).into()));
    }
}
