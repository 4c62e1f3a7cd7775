//! `heedful bench`: checks and times workloads, or a model over a grid of sizes.

mod dry_run;
mod report;
mod sweep;

use std::{collections::BTreeSet, path::PathBuf, time::Duration};

use heedful::{AnySpec, Device, Error, backend::Tiles};
use heedful_benches::speed::{
    Baseline, Ceilings, Measurement, Size, Verdict, Workload, disable_huge_pages, measure_in_turns,
};
use itertools::Itertools;

use self::{report::Report, sweep::Swept};
use crate::{
    Options, destination, device,
    failure::{Failure, Outcome, Status, refuse},
    model, output,
};

#[derive(clap::Args)]
pub struct Args {
    /// A JSON list of workloads [default: the built-in ones]
    #[arg(value_name = "WORKLOADS.json", conflicts_with_all = ["model_flags", "sweep"])]
    workloads: Option<PathBuf>,
    /// Time just this workload, and the one that it is beside; may be repeated
    #[arg(long, value_name = "NAME")]
    only: Vec<String>,
    /// Print CSV alone on stdout
    #[arg(long)]
    csv: bool,
    /// Draw a roofline, or for a sweep, time against the swept size
    #[arg(long, value_name = "FILE.svg")]
    plot: Option<PathBuf>,
    /// Compare with the saved output of `heedful bench --json`
    #[arg(long, value_name = "FILE")]
    baseline: Option<PathBuf>,
    /// Exit with 1 if a workload is slower than its baseline, or cannot be judged
    #[arg(long, requires = "baseline")]
    fail_if_slower: bool,
    /// Repeat each workload for about this long
    #[arg(long, value_name = "S", default_value = "1", value_parser = parse_seconds)]
    seconds: Duration,
    /// Use these ceilings, as from a GPU's data sheet, instead of measuring the CPU's
    #[arg(long, value_name = "GFLOP/S,GB/S", value_parser = parse_ceilings)]
    ceilings: Option<Ceilings>,
    /// Do not measure the ceilings
    #[arg(long, conflicts_with = "ceilings")]
    no_ceilings: bool,
    /// Keep tensors out of Linux's huge pages, as most other libraries' are
    #[arg(long)]
    no_huge_pages: bool,
    /// Time nothing: print each workload, with its defaults filled in
    #[arg(long, conflicts_with_all = ["csv", "plot", "baseline"])]
    dry_run: bool,
    /// Time nothing: write one layer's inputs for each workload in this folder, as a case file
    #[arg(long, value_name = "DIR", conflicts_with_all = ["csv", "plot", "baseline"])]
    save_cases: Option<PathBuf>,
    #[command(flatten)]
    model: model::Args,
    #[command(flatten)]
    sweep: sweep::Args,
}

pub fn run(args: Args, options: &Options) -> Outcome {
    if args.csv && options.json {
        return refuse("--csv and --json both take stdout: give one");
    }
    let swept = args.sweep.points(&args.model, options)?;
    let workloads = match (&swept, &args.workloads) {
        (Some(swept), _) => swept.points.iter().map(|point| point.workload.clone()).collect(),
        (None, Some(path)) => Workload::read_all(path)?,
        (None, None) => Workload::standard(),
    };
    let names = workloads.iter().map(|workload| workload.name.as_str()).collect_vec();
    if let Some(unknown) = args.only.iter().find(|name| !names.contains(&name.as_str())) {
        return refuse(format!("--only is {unknown:?}, but must be one of {}", names.join(", ")));
    }
    let is_wanted = |it: &Workload| args.only.is_empty() || args.only.contains(&it.name);
    if args.dry_run || args.save_cases.is_some() {
        let wanted = workloads.iter().filter(|workload| is_wanted(workload));
        return dry_run::print(wanted, args.save_cases.as_deref(), options);
    }

    let runs = by_threads(in_groups(&workloads, is_wanted), swept.as_ref(), &options.threads);
    if runs.len() > 1 && swept.is_none() && args.plot.is_some() {
        return refuse("a roofline is for one number of threads: to plot several, sweep a --model");
    }
    let baseline = args.baseline.as_deref().map(Baseline::read).transpose()?;
    let inputs = [&args.workloads, &args.model.model, &args.baseline, &options.tuning];
    destination::check(&[&args.plot], &inputs)?;
    if args.no_huge_pages {
        let refused = |why| Failure::new(Status::Unavailable, format!("--no-huge-pages: {why}"));
        disable_huge_pages().map_err(refused)?;
    }
    let timed = runs.iter().flat_map(|run| &run.groups).flatten();
    time(&runs, Report::new(&args, options, baseline.as_ref(), swept.as_ref(), timed))
}

/// What is timed on one number of threads.
struct Run {
    threads: Option<u16>,
    groups: Vec<Vec<Workload>>,
}

fn by_threads(groups: Vec<Vec<Workload>>, swept: Option<&Swept>, threads: &[u16]) -> Vec<Run> {
    if threads.len() <= 1 {
        return vec![Run { threads: threads.first().copied(), groups }];
    }
    let run = |&count: &u16| {
        let own = |workload: &Workload| match swept.and_then(|swept| swept.point_of(workload)) {
            Some(point) => {
                point.sizes.contains(&Size::Threads(count.into())).then(|| workload.clone())
            }
            None => {
                let mut own = workload.clone();
                let names = own.beside.iter_mut().chain([&mut own.name]);
                names.for_each(|name| *name += &format!(", threads {count}"));
                Some(own)
            }
        };
        let groups = groups.iter().filter_map(|group| group.iter().map(own).collect());
        Run { threads: Some(count), groups: groups.collect() }
    };
    BTreeSet::from_iter(threads).into_iter().map(run).collect()
}

/// The workloads to time, in groups that take turns. The others in a group are beside its first.
fn in_groups(workloads: &[Workload], is_wanted: impl Fn(&Workload) -> bool) -> Vec<Vec<Workload>> {
    let wanted = workloads.iter().filter(|workload| is_wanted(workload));
    let mut beside =
        wanted.map(|workload| (workload.beside.as_ref(), workload.clone())).into_group_map();
    let firsts = workloads.iter().filter(|workload| workload.beside.is_none());
    let groups = firsts.filter_map(|first| {
        let others = beside.remove(&Some(&first.name)).unwrap_or_default();
        (is_wanted(first) || !others.is_empty()).then(|| [vec![first.clone()], others].concat())
    });
    groups.collect()
}

fn time<'a>(runs: &'a [Run], mut report: Report<'a>) -> Outcome {
    let Report { args, options, baseline, .. } = report;
    let mut failures = Vec::new();
    let file =
        args.workloads.as_ref().map_or(String::new(), |path| format!("{}: ", path.display()));
    let blame = |workload: &Workload, error| {
        Failure::about(format_args!("{file}workload {:?}", workload.name), error)
    };
    let has_changed = |one: &Measurement| {
        let change = baseline.and_then(|saved| saved.compare(one));
        change.is_some_and(|change| change.verdict != Verdict::Noise)
    };
    for Run { threads, groups } in runs {
        let runtime = device::open_on(*threads, options)?;
        for workload in groups.iter().flatten() {
            if let Err(error @ Error::Invalid(_)) = workload.admit(&runtime) {
                return Err(blame(workload, error));
            }
        }
        let ceilings = match args.ceilings {
            None if !args.no_ceilings => Ceilings::measure(runtime.device())?,
            given => given,
        };
        report.begin(runtime.device().info(), ceilings);
        let bar = output::progress("bench", groups.len() as u64);
        for group in bar.wrap_iter(groups.iter()) {
            bar.set_message(group[0].name.clone());
            let mut measured = measure_in_turns(&runtime, group, args.seconds);
            // A passing load can slow one whole run, so an apparent change is measured afresh.
            if measured.iter().flatten().any(has_changed) {
                measured = measure_in_turns(&runtime, group, args.seconds);
            }
            for (workload, measured) in group.iter().zip(measured) {
                let is_tuned = matches!(workload.spec(), AnySpec::Attention(spec)
                    if runtime.tuning().tiles(runtime.device(), &spec) != Tiles::default());
                match measured {
                    Ok(timed) => bar.suspend(|| report.add(workload, timed, is_tuned)),
                    Err(error) => failures.push(blame(workload, error)),
                }
            }
            output::check()?;
        }
    }
    failures.extend(report.finish());
    let messages = failures.iter().map(|failure| &failure.message).join("\nerror: ");
    let gravest = failures.iter().map(|failure| failure.status).min();
    gravest.map_or(Ok(()), |status| Err(Failure::new(status, messages)))
}

fn parse_seconds(text: &str) -> Result<Duration, &'static str> {
    let seconds = text.parse().ok().filter(|seconds| (0.0..=3600.0).contains(seconds));
    seconds.map(Duration::from_secs_f64).ok_or("must be a number from 0 to 3600")
}

fn parse_ceilings(text: &str) -> Result<Ceilings, &'static str> {
    let rate = |text: &str| text.trim().parse().ok().filter(|rate| (1e-3..=1e9).contains(rate));
    let rates = text.split_once(',').and_then(|(compute, memory)| rate(compute).zip(rate(memory)));
    let ceilings = rates.map(|(gflops, gbytes_per_s)| Ceilings { gflops, gbytes_per_s });
    ceilings.ok_or("must be two numbers from 0.001 to 1e9, as in 67000,3350")
}
