//! `heedful buckets`: makes or fits a ladder, or lists the buckets of a file.

use std::path::{Path, PathBuf};

use comfy_table::Cell;
use heedful::{
    Bucket,
    bucket::{BucketSet, Ladder, read_gaudi_file},
};
use heedful_benches::{replay::plot_ladder, trace};
use serde_json::json;

use crate::{Options, destination, failure::Outcome, output};

#[derive(clap::Args)]
#[command(group(clap::ArgGroup::new("source").required(true).args(["ladder", "fit", "file"])))]
pub struct Args {
    /// linear:MIN,STEP,MAX, exponential:MIN,STEP,MAX,LIMIT or
    /// padding-aware:MIN,STEP,MAX,PAD_MAX,PAD_PERCENT
    #[arg(long, value_name = "SPEC")]
    ladder: Option<Ladder>,
    /// Measure the padding of --ladder on this trace's prompts
    #[arg(long, conflicts_with_all = ["fit", "file"])]
    trace: Option<PathBuf>,
    /// Find the ladder that pads this trace's prompts least
    #[arg(long, value_name = "TRACE", requires = "count")]
    fit: Option<PathBuf>,
    /// How many values the fitted ladder has
    #[arg(long, value_name = "K", conflicts_with_all = ["ladder", "file"])]
    count: Option<usize>,
    /// The fitted values are multiples of this
    #[arg(long, value_name = "N", default_value_t = 128, conflicts_with_all = ["ladder", "file"])]
    step: usize,
    /// Draw the prompts' lengths against the ladder
    #[arg(long, value_name = "FILE.svg", conflicts_with = "file")]
    plot: Option<PathBuf>,
    /// List the buckets of a saved set (.json) or of a vllm-gaudi bucket file
    #[arg(long)]
    file: Option<PathBuf>,
    /// Keys in a block of a vllm-gaudi bucket file
    #[arg(long, value_name = "N", default_value_t = 128, conflicts_with_all = ["ladder", "fit"])]
    block_size: usize,
}

pub fn run(args: Args, options: &Options) -> Outcome {
    destination::check(args.plot.as_deref(), &[&args.fit, &args.trace])?;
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
        (false, None) => {
            output::line(Vec::from_iter(ladder.values().iter().map(usize::to_string)).join(" "));
        }
        (false, Some(padding)) => print_fit(&ladder, &lengths, padding),
    }
    Ok(())
}

/// Loads a saved set if the name ends in `.json`. Any other bucket file is one of vllm-gaudi's.
pub fn load_set(path: &Path) -> Outcome<Option<BucketSet>> {
    let is_json = path.extension().is_some_and(|ending| ending.eq_ignore_ascii_case("json"));
    Ok(is_json.then(|| BucketSet::load(path)).transpose()?)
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

fn print_buckets(buckets: &[Bucket], options: &Options) {
    const AXES: [&str; 4] = ["seqs", "tokens", "query_len", "keys"];
    let sizes = buckets.iter().map(|b| [b.seqs, b.tokens, b.query_len, b.keys]);
    if options.json {
        sizes.for_each(|sizes| output::json(&AXES.into_iter().zip(sizes).collect()));
    } else {
        output::table(&AXES, 0, sizes.map(|sizes| sizes.map(Cell::new).into()));
    }
}
