//! `heedful bench`: checks and times workloads, or a model over a grid of sizes.

mod dry_run;
mod report;
mod sweep;

use std::{
    collections::{BTreeSet, HashMap},
    path::PathBuf,
    time::Duration,
};

use heedful::{AnySpec, Device, Error, Runtime, backend::Tiles, dynamic::AnyDevice};
use heedful_benches::speed::{
    Baseline, Ceilings, LoadedWorkload, Measurement, Verdict, Workload, disable_huge_pages,
    measure_in_turns, roofline_svg, sweep_svg,
};

use self::{report::Report, sweep::Swept};
use crate::{
    Options, destination, device,
    failure::{Failure, Outcome, Status, refuse},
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
    sweep: sweep::Args,
}

pub fn run(args: Args, options: &Options) -> Outcome {
    if args.csv && options.json {
        return refuse("--csv and --json both take stdout: give one");
    }
    let swept = args.sweep.points(&options.threads)?;
    let listed = match (&swept, &args.workloads) {
        (Some(_), _) => Vec::new(),
        (None, Some(path)) => Workload::read_all(path)?,
        (None, None) => Workload::standard(),
    };
    let runs = by_threads(&listed, swept.as_ref(), &args.only, &options.threads)?;
    if args.dry_run || args.save_cases.is_some() {
        let is_named =
            |it: &&Workload| args.only.is_empty() || args.only.iter().any(|name| name == it.name());
        let workloads = runs[0].groups.iter().flatten().filter(is_named);
        return dry_run::print(workloads, args.save_cases.as_deref(), options);
    }
    if runs.len() > 1 && swept.is_none() && args.plot.is_some() {
        return refuse("a roofline is for one number of threads: to plot several, sweep a --model");
    }
    let baseline = args.baseline.as_deref().map(Baseline::read).transpose()?;
    let inputs = [&args.workloads, &args.sweep.model, &args.baseline, &options.tuning];
    destination::check(args.plot.as_deref(), &inputs)?;
    if args.no_huge_pages {
        let refused = |why| Failure::new(Status::Unavailable, format!("--no-huge-pages: {why}"));
        disable_huge_pages().map_err(refused)?;
    }
    Bench { args: &args, baseline, swept }.run(&runs, options)
}

/// What is timed on one number of threads.
struct Run {
    threads: Option<u16>,
    groups: Vec<Vec<Workload>>,
}

fn by_threads(
    listed: &[Workload],
    swept: Option<&Swept>,
    only: &[String],
    threads: &[u16],
) -> Outcome<Vec<Run>> {
    let points = swept.map_or(&[][..], |swept| &swept.points);
    let all =
        Vec::from_iter(listed.iter().chain(points.iter().map(|point| &point.workload)).cloned());
    let groups = Vec::from_iter(
        select(&all, only)?.into_iter().map(|group| Vec::from_iter(group.into_iter().cloned())),
    );
    if threads.len() <= 1 {
        return Ok(vec![Run { threads: threads.first().copied(), groups }]);
    }
    let run = |count: u16| {
        let own =
            |workload: &Workload| match points.iter().find(|point| point.workload == *workload) {
                Some(point) => (point.threads() == Some(count.into())).then(|| workload.clone()),
                None => Some(workload.with_suffix(&format!(", threads {count}"))),
            };
        Run {
            threads: Some(count),
            groups: groups.iter().filter_map(|group| group.iter().map(own).collect()).collect(),
        }
    };
    Ok(BTreeSet::from_iter(threads.iter().copied()).into_iter().map(run).collect())
}

/// The workloads to time, in groups that take turns. The others in a group are beside its first.
fn select<'a>(workloads: &'a [Workload], only: &[String]) -> Outcome<Vec<Vec<&'a Workload>>> {
    let names: Vec<_> = workloads.iter().map(Workload::name).collect();
    if let Some(unknown) = only.iter().find(|name| !names.contains(&name.as_str())) {
        return refuse(format!("--only is {unknown:?}, but must be one of {}", names.join(", ")));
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
    baseline: Option<Baseline>,
    swept: Option<Swept>,
}

impl Bench<'_> {
    fn run(&self, runs: &[Run], options: &Options) -> Outcome {
        let workloads = runs.iter().flat_map(|run| &run.groups).flatten();
        let (mut report, mut failures) = (Report::new(self, options, workloads), Vec::new());
        for Run { threads, groups } in runs {
            let runtime = device::open_on(*threads, options)?;
            for workload in groups.iter().flatten() {
                if let Err(error @ Error::Invalid(_)) = LoadedWorkload::admit(&runtime, workload) {
                    return Err(self.blame(workload, error));
                }
            }
            let ceilings = match self.args.ceilings {
                None if !self.args.no_ceilings => Ceilings::measure(runtime.device())?,
                given => given,
            };
            report.begin(runtime.device().info(), ceilings);
            let bar = output::progress("bench", groups.len() as u64);
            for group in bar.wrap_iter(groups.iter()) {
                bar.set_message(group[0].name().to_owned());
                for (workload, measured) in group.iter().zip(self.measure(&runtime, group)) {
                    let is_tuned = matches!(workload.spec(), AnySpec::Attention(spec)
                        if runtime.tuning().tiles(runtime.device(), &spec) != Tiles::default());
                    match measured {
                        Ok(timed) => bar.suspend(|| report.add(workload, timed, is_tuned)),
                        Err(error) => failures.push(self.blame(workload, error)),
                    }
                }
                output::check()?;
            }
        }
        report.finish();

        failures.extend(self.plot(&report).err());
        if self.args.fail_if_slower {
            failures.extend(report.not_cleared().map(|why| Failure::new(Status::WrongResult, why)));
        }
        let messages: Vec<_> = failures.iter().map(|failure| failure.message.as_str()).collect();
        let gravest = failures.iter().map(|failure| failure.status).min();
        gravest.map_or(Ok(()), |status| Err(Failure::new(status, messages.join("\nerror: "))))
    }

    /// A passing load can slow one whole run, so an apparent change is measured afresh.
    fn measure(
        &self,
        runtime: &Runtime<AnyDevice>,
        group: &[Workload],
    ) -> Vec<heedful::Result<Measurement>> {
        let measure = || measure_in_turns(runtime, &Vec::from_iter(group), self.args.seconds);
        let has_changed = |one: &Measurement| {
            let change = self.baseline.as_ref().and_then(|saved| saved.compare(one));
            change.is_some_and(|change| change.verdict != Verdict::Noise)
        };
        let first = measure();
        if first.iter().flatten().any(has_changed) { measure() } else { first }
    }

    fn plot(&self, report: &Report<'_>) -> Outcome {
        let (measurements, (machine, ceilings)) = (report.measurements(), report.last_setup());
        let Some(path) = self.args.plot.as_deref().filter(|_| !measurements.is_empty()) else {
            return Ok(());
        };
        let svg = match &self.swept {
            Some(Swept { model, points }) => {
                sweep_svg(&format!("{model}\n{machine}"), points, &measurements)?
            }
            None => roofline_svg(&machine, &measurements, ceilings.as_ref())?,
        };
        Ok(heedful::write_atomically(path, svg.as_bytes())?)
    }

    fn blame(&self, workload: &Workload, error: Error) -> Failure {
        let file = self.args.workloads.as_ref().map(|path| format!("{}: ", path.display()));
        let (file, name) = (file.unwrap_or_default(), workload.name());
        Failure::about(format_args!("{file}workload {name:?}"), error)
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
