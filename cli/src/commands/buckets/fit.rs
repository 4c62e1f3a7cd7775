//! `heedful buckets --fit`, for a whole set.

use heedful::{Bucket, bucket::write_gaudi_file, write_atomically};
use heedful_benches::replay::{Buckets, Grid, Report, Traffic};
use itertools::Itertools;
use serde_json::json;

use super::{Args, is_json};
use crate::{Options, commands::replay::padding, engine::Engine, failure::Outcome, output};

const DECODE_COUNT: usize = 4;
/// Other counts are tried up to this, or to twice the count that was asked for.
const MOST_TRIED: usize = 16;

pub fn run(args: &Args, options: &Options) -> Outcome {
    if args.out.as_deref().is_some_and(|path| !is_json(path)) {
        output::note("warning: `replay --buckets` takes a file for a set only if it ends in .json");
    }
    let Engine { model, requests, settings } = args.engine.read(args.fit.as_deref(), options)?;
    if args.gaudi_out.is_some() && !settings.dense {
        output::note("warning: keys are fitted only with --dense, and vllm-gaudi pays for them");
    }
    let grid = Grid { tokens: args.step, keys: args.block_size };
    let traffic = Traffic::new(&model, &requests, &settings, grid)?;

    let (count, decodes) = (args.count.unwrap_or(0), args.decode_count.unwrap_or(DECODE_COUNT));
    // Two ladders would leave the keys, which a dense device pays for, unfitted.
    let of_count = (settings.dense && count > 0).then_some(count.saturating_add(decodes));
    let (fit, mut by_size, held_out) = match args.max_buckets.or(of_count) {
        Some(most) => {
            let fit = traffic.fit(most)?;
            let fewer = [most / 4, most / 2].into_iter().filter_map(|most| traffic.fit(most).ok());
            (fit, Vec::from_iter(fewer), traffic.held_out(most).ok().filter(|_| requests.len() > 1))
        }
        None => {
            let fit = traffic.fit_ladders(count, decodes)?;
            let doubling = (0..=MOST_TRIED.max(2 * count).ilog2()).map(|power| 1 << power);
            let others = doubling.map_while(|count| traffic.fit_ladders(count, decodes).ok());
            (fit, others.collect(), None)
        }
    };
    by_size.insert(0, fit.clone());
    by_size.sort_by_key(size);
    by_size.dedup_by_key(|report| size(report));
    let usual = traffic.price(Buckets::FromTrace)?;
    let print = if options.json { print_json } else { print_table };
    print(&fit, &by_size, &usual, held_out.as_ref());

    let set = &fit.bucket_set;
    args.out.as_ref().map_or(Ok(()), |path| set.save(path))?;
    if let Some(path) = &args.gaudi_out {
        for note in write_gaudi_file(path, set, args.block_size)? {
            output::note(format_args!("note: {}: {note}", path.display()));
        }
    }
    let plot = |path| write_atomically(path, traffic.svg(&fit)?.as_bytes());
    Ok(args.plot.as_deref().map_or(Ok(()), plot)?)
}

fn size(report: &Report) -> usize {
    report.bucket_set.buckets().len()
}

/// `by_size` has sets of other sizes and the fitted one, the smallest first.
fn print_json(fit: &Report, by_size: &[Report], usual: &Report, held_out: Option<&[Report; 2]>) {
    let point = |it: &Report| {
        let count = it.row_lengths().len();
        json!({ "count": count, "buckets": size(it), "padding": it.padding(), "cost": it.cost() })
    };
    let costs =
        |[fit, usual]: &[Report; 2]| json!({ "cost": fit.cost(), "default_cost": usual.cost() });
    output::json(&json!({
        "values": fit.row_lengths(),
        "padding": fit.padding(),
        "decode_values": fit.decode_sizes(),
        "decode_padding": fit.decode_padding(),
        "key_padding": fit.key_padding(),
        "buckets": size(fit),
        "limits": fit.bucket_set.limits(),
        "cost": fit.cost(),
        "default_cost": usual.cost(),
        "default_buckets": size(usual),
        "held_out": held_out.map(costs),
        "padding_by_compiles": Vec::from_iter(by_size.iter().map(point)),
    }));
}

fn print_table(fit: &Report, by_size: &[Report], usual: &Report, held_out: Option<&[Report; 2]>) {
    let Bucket { seqs, tokens, keys, .. } = fit.bucket_set.limits();
    output::line(format_args!("merged rows: {} tokens", fit.row_lengths().iter().join(" ")));
    if fit.decode_tokens > 0 {
        output::line(format!("decode: {} sequences", fit.decode_sizes().iter().join(" ")));
    }
    output::line(format_args!("padding: {}", padding(fit)));
    output::line(format_args!(
        "limits: {seqs} sequences, {tokens} new tokens and {keys} keys in a step"
    ));
    output::line(format_args!("prices: {}\n", fit.bucket_set.costs()));

    let row = |report: &Report, name: &str| {
        let shares = [report.padding(), report.decode_padding(), report.key_padding()];
        let cells = [name.into(), size(report).to_string(), format!("{:.0}", report.cost())];
        let shares = shares.map(|share| format!("{:.1}%", 100.0 * share));
        cells.into_iter().chain(shares)
    };
    let fitted = by_size.iter().map(|it| row(it, if size(it) == size(fit) { "this" } else { "" }));
    let header =
        ["set", "buckets to compile", "cost", "padding of prefill", "of decode", "of keys"];
    output::table(&header, 1, fitted.chain([row(usual, "default")]));
    if let Some([fit, usual]) = held_out {
        output::line(format_args!(
            "\nFitted to the first half of the requests, a set costs {:.3} times the default \
             on the second half.",
            fit.cost() / usual.cost()
        ));
    }
}
