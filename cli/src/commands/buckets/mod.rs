//! `heedful buckets`: makes or fits a ladder, fits a whole set to an engine's steps, or
//! lists the buckets of a file.

mod fit;

use std::path::{Path, PathBuf};

use heedful::{
    bucket::{BucketSet, Ladder, read_gaudi_file},
    write_atomically,
};
use heedful_benches::{replay::ladder_svg, trace::Trace};
use itertools::Itertools;
use serde_json::json;

use crate::{Options, destination, engine, failure::Outcome, output};

#[derive(clap::Args)]
#[command(group(clap::ArgGroup::new("source").required(true).args(["ladder", "fit", "file"])))]
#[command(group(clap::ArgGroup::new("size").args(["count", "max_buckets"])))]
pub struct Args {
    /// linear:MIN,STEP,MAX, exponential:MIN,STEP,MAX,LIMIT or
    /// padding-aware:MIN,STEP,MAX,PAD_MAX,PAD_PERCENT
    #[arg(long, value_name = "SPEC", conflicts_with_all = engine::GROUPS)]
    ladder: Option<Ladder>,
    /// Measure the padding of --ladder on this trace's prompts
    #[arg(long, conflicts_with_all = ["fit", "file"])]
    trace: Option<PathBuf>,
    /// Find the ladder that pads this trace's prompts least or, with --out or any flag of the
    /// engine, the bucket set in which its steps cost least
    #[arg(long, value_name = "TRACE", requires = "size")]
    fit: Option<PathBuf>,
    /// How many values the fitted ladder has
    #[arg(long, value_name = "K", conflicts_with_all = ["ladder", "file"])]
    count: Option<usize>,
    /// Fit a whole set, of at most this many buckets to compile
    #[arg(long, value_name = "N", conflicts_with_all = ["ladder", "file", "decode_count"])]
    max_buckets: Option<usize>,
    /// The fitted values are multiples of this
    #[arg(long, value_name = "N", default_value_t = 128, conflicts_with_all = ["ladder", "file"])]
    step: usize,
    /// With --count, how many sizes of decode a fitted set has [default: 4]
    #[arg(long, value_name = "K", conflicts_with_all = ["ladder", "file"])]
    decode_count: Option<usize>,
    /// Save the fitted set, for `heedful replay --buckets` and `BucketSet::load`
    #[arg(long, value_name = "FILE.json", conflicts_with_all = ["ladder", "file"])]
    out: Option<PathBuf>,
    /// Save the fitted set as a vllm-gaudi bucket file
    #[arg(long, value_name = "FILE", conflicts_with_all = ["ladder", "file"])]
    gaudi_out: Option<PathBuf>,
    /// Draw the prompts' lengths against the ladder
    #[arg(long, value_name = "FILE.svg", conflicts_with = "file")]
    plot: Option<PathBuf>,
    /// List the buckets of a saved set (.json) or of a vllm-gaudi bucket file
    #[arg(long, conflicts_with_all = engine::GROUPS)]
    file: Option<PathBuf>,
    /// Keys in a block of a vllm-gaudi bucket file
    #[arg(long, value_name = "N", default_value_t = 128, conflicts_with = "ladder")]
    block_size: usize,
    #[command(flatten)]
    engine: engine::Args,
}

pub fn run(args: Args, options: &Options) -> Outcome {
    let inputs = [&args.fit, &args.trace, &args.engine.flags.model];
    destination::check(&[&args.plot, &args.out, &args.gaudi_out], &inputs)?;
    let mut for_a_set =
        ["out", "gaudi_out", "decode_count", "max_buckets"].iter().chain(&engine::GROUPS);
    if for_a_set.any(|id| options.is_given(id)) {
        return fit::run(&args, options);
    }
    if let Some(path) = &args.file {
        let buckets = match is_json(path) {
            true => BucketSet::load(path)?.buckets().to_vec(),
            false => read_gaudi_file(path, args.block_size)?,
        };
        let rows = buckets.iter().map(|bucket| json!(bucket)).collect_vec();
        output::records(options.json, &["seqs", "tokens", "query_len", "keys"], 0, &rows);
        return Ok(());
    }

    let requests =
        args.fit.or(args.trace).map(Trace::read).transpose()?.unwrap_or_default().requests;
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
        write_atomically(path, ladder_svg(&ladder, &lengths)?.as_bytes())?;
    }

    match (options.json, padding) {
        (true, None) => output::json(&json!({ "values": ladder.values() })),
        (true, Some(padding)) => {
            output::json(&json!({ "values": ladder.values(), "padding": padding }));
        }
        (false, None) => output::line(ladder.values().iter().join(" ")),
        (false, Some(padding)) => print_fit(&ladder, &lengths, padding),
    }
    Ok(())
}

/// A saved set's name ends in `.json`. Any other bucket file is one of vllm-gaudi's.
pub fn is_json(path: &Path) -> bool {
    path.extension().is_some_and(|ending| ending.eq_ignore_ascii_case("json"))
}

fn print_fit(ladder: &Ladder, lengths: &[usize], padding: f64) {
    let mut prompts = vec![0; ladder.values().len()];
    for &length in lengths.iter().filter(|&&length| length > 0) {
        prompts[ladder.values().partition_point(|&value| value < length)] += 1;
    }
    let row = |(&value, prompts)| [value, prompts];
    output::table(&["bucket", "prompts"], 0, ladder.values().iter().zip(prompts).map(row));
    output::line(format_args!("padding: {:.1}% of the real tokens", 100.0 * padding));
}
