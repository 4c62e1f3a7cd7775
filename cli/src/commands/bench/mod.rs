//! `heedful bench`: checks and times workloads, or a model over a grid of sizes.

mod report;
mod sweep;

use std::{collections::HashMap, path::PathBuf, time::Duration};

use heedful::{Device, Error, Runtime, dynamic::AnyDevice};
use heedful_benches::speed::{
    Baseline, Ceilings, Measurement, Point, Step, Verdict, Workload, disable_huge_pages,
    measure_in_turns, roofline_svg, sweep_svg,
};

use self::report::Report;
use crate::{
    Options, destination, device,
    failure::{Failure, Outcome, Status},
    output,
};

#[derive(clap::Args)]
pub struct Args {
    /// A JSON list of workloads [default: the built-in ones]
    #[arg(value_name = "WORKLOADS.json", conflicts_with = "sweep")]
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
    /// Exit with 1 if a workload is slower than its baseline by more than the noise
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
    #[command(flatten)]
    sweep: sweep::Args,
}

pub fn run(args: Args, options: &Options) -> Outcome {
    if args.csv && options.json {
        return Err(Failure::new(Status::BadInput, "--csv and --json both take stdout: give one"));
    }
    let points = args.sweep.points()?;
    let workloads = match (&points, &args.workloads) {
        (Some(points), _) => points.iter().map(|point| point.workload.clone()).collect(),
        (None, Some(path)) => Workload::read_all(path)?,
        (None, None) => Workload::standard(),
    };
    let groups = select(&workloads, &args.only)?;
    let baseline = args.baseline.as_deref().map(Baseline::read).transpose()?;
    let inputs = [&args.workloads, &args.sweep.model, &args.baseline, &options.tuning];
    destination::check(args.plot.as_deref(), &inputs)?;
    if args.no_huge_pages {
        let refused = |why| Failure::new(Status::Unavailable, format!("--no-huge-pages: {why}"));
        disable_huge_pages().map_err(refused)?;
    }
    let runtime = device::open(options)?;
    Bench { args: &args, runtime, baseline, points }.run(&groups, options)
}

/// The workloads to time, in groups that take turns. The others in a group are beside its first.
fn select<'a>(workloads: &'a [Workload], only: &[String]) -> Outcome<Vec<Vec<&'a Workload>>> {
    let names: Vec<_> = workloads.iter().map(Workload::name).collect();
    if let Some(unknown) = only.iter().find(|name| !names.contains(&name.as_str())) {
        let message = format!("--only is {unknown:?}, but must be one of {}", names.join(", "));
        return Err(Failure::new(Status::BadInput, message));
    }
    let is_wanted = |one: &&Workload| only.is_empty() || only.iter().any(|name| name == one.name());
    let mut beside = HashMap::<_, Vec<_>>::new();
    for workload in workloads.iter().filter(is_wanted) {
        beside.entry(workload.beside()).or_default().push(workload);
    }
    let group = |first: &'a Workload| {
        let others = beside.remove(&Some(first.name())).unwrap_or_default();
        (is_wanted(&first) || !others.is_empty()).then(|| [vec![first], others].concat())
    };
    Ok(workloads.iter().filter(|workload| workload.beside().is_none()).filter_map(group).collect())
}

struct Bench<'a> {
    args: &'a Args,
    runtime: Runtime<AnyDevice>,
    baseline: Option<Baseline>,
    /// The points of a sweep, if that is what is timed.
    points: Option<Vec<Point>>,
}

impl Bench<'_> {
    fn run(&self, groups: &[Vec<&Workload>], options: &Options) -> Outcome {
        for workload in groups.iter().flatten() {
            if let Err(error @ Error::Invalid(_)) = Step::admit(&self.runtime, workload) {
                return Err(self.blame(workload, error));
            }
        }
        let ceilings = match self.args.ceilings {
            None if !self.args.no_ceilings => Ceilings::measure(self.runtime.device())?,
            given => given,
        };
        let mut report = Report::new(self, self.runtime.device().info(), ceilings, options);
        let (bar, mut failures) = (output::progress("bench", groups.len() as u64), Vec::new());
        for group in bar.wrap_iter(groups.iter()) {
            bar.set_message(group[0].name().to_owned());
            for (&workload, measured) in group.iter().zip(self.measure(group)) {
                match measured {
                    Ok(measurement) => bar.suspend(|| report.add(workload, measurement)),
                    Err(error) => failures.push(self.blame(workload, error)),
                }
            }
            output::check()?;
        }
        drop(bar);
        report.finish();

        failures.extend(self.plot(&report).err());
        if self.args.fail_if_slower {
            failures.extend(report.regressions().map(|why| Failure::new(Status::WrongResult, why)));
        }
        let messages: Vec<_> = failures.iter().map(|failure| failure.message.as_str()).collect();
        let gravest = failures.iter().map(|failure| failure.status).min();
        gravest.map_or(Ok(()), |status| Err(Failure::new(status, messages.join("\nerror: "))))
    }

    /// A passing load can slow one whole run, so an apparent change is measured afresh.
    fn measure(&self, group: &[&Workload]) -> Vec<heedful::Result<Measurement>> {
        let measure = || measure_in_turns(&self.runtime, group, self.args.seconds);
        let has_changed = |one: &Measurement| {
            let change = self.baseline.as_ref().and_then(|saved| saved.compare(one));
            change.is_some_and(|change| matches!(change.verdict, Verdict::Faster | Verdict::Slower))
        };
        let first = measure();
        if first.iter().flatten().any(has_changed) { measure() } else { first }
    }

    fn plot(&self, report: &Report<'_>) -> Outcome {
        let measurements = report.measurements();
        let Some(path) = self.args.plot.as_deref().filter(|_| !measurements.is_empty()) else {
            return Ok(());
        };
        let svg = match &self.points {
            Some(points) => sweep_svg(&report.machine, points, &measurements)?,
            None => roofline_svg(&report.machine, &measurements, report.ceilings.as_ref())?,
        };
        Ok(heedful::write_atomically(path, svg.as_bytes())?)
    }

    fn blame(&self, workload: &Workload, error: Error) -> Failure {
        let Failure { status, message } = error.into();
        let file = self.args.workloads.as_ref().map(|path| format!("{}: ", path.display()));
        let (file, name) = (file.unwrap_or_default(), workload.name());
        Failure::new(status, format!("{file}workload {name:?}: {message}"))
    }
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
