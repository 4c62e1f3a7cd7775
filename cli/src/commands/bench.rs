//! `heedful bench`: checks and times workloads, and reports them as a table, JSON or a picture.

use std::{path::PathBuf, time::Duration};

use comfy_table::Cell;
use heedful::{
    Backend, Error, Runtime,
    hal::{DeviceInfo, DeviceKind},
};
use heedful_benches::speed::{
    Baseline, Ceilings, FORMAT_VERSION, Measurement, Step, Verdict, Workload, measure, roofline_svg,
};
use serde_json::json;

use crate::{
    Options, destination,
    device::{self, Task},
    failure::{Failure, Outcome, Status},
    output,
};

const EMULATED: &str = "emulated in software: not GPU speed";

#[derive(clap::Args)]
pub struct Args {
    /// A JSON list of workloads [default: the built-in ones]
    #[arg(value_name = "WORKLOADS.json")]
    workloads: Option<PathBuf>,
    /// Time just this workload; may be repeated
    #[arg(long, value_name = "NAME")]
    only: Vec<String>,
    /// Draw a roofline picture
    #[arg(long, value_name = "FILE.svg")]
    plot: Option<PathBuf>,
    /// Compare with the saved output of `heedful bench --json`
    #[arg(long, value_name = "FILE")]
    baseline: Option<PathBuf>,
    /// Repeat each workload for about this long
    #[arg(long, value_name = "S", default_value = "1", value_parser = parse_seconds)]
    seconds: Duration,
    /// Use these ceilings, as from a GPU's data sheet, instead of measuring the CPU's
    #[arg(long, value_name = "GFLOP/S,GB/S", value_parser = parse_ceilings)]
    ceilings: Option<Ceilings>,
    /// Do not measure the ceilings
    #[arg(long, conflicts_with = "ceilings")]
    no_ceilings: bool,
}

struct Bench {
    args: Args,
    workloads: Vec<Workload>,
    baseline: Option<Baseline>,
}

/// What every line of a report shares.
struct Report<'a> {
    machine: String,
    emulated: bool,
    ceilings: Option<Ceilings>,
    baseline: Option<&'a Baseline>,
}

pub fn run(args: Args, options: &Options) -> Outcome {
    let all =
        args.workloads.as_deref().map_or_else(|| Ok(Workload::standard()), Workload::read_all)?;
    let workloads = select(all, &args.only)?;
    let baseline = args.baseline.as_deref().map(Baseline::read).transpose()?;
    destination::check(args.plot.as_deref(), &[&args.workloads, &args.baseline, &options.tuning])?;
    device::dispatch(Bench { args, workloads, baseline }, options)
}

fn select(mut workloads: Vec<Workload>, only: &[String]) -> Outcome<Vec<Workload>> {
    let names: Vec<_> = workloads.iter().map(Workload::name).collect();
    if let Some(unknown) = only.iter().find(|name| !names.contains(&name.as_str())) {
        let message = format!("--only is {unknown:?}, but must be one of {}", names.join(", "));
        return Err(Failure::new(Status::BadInput, message));
    }
    workloads.retain(|workload| only.is_empty() || only.iter().any(|name| name == workload.name()));
    Ok(workloads)
}

impl Task for Bench {
    fn run<D: Backend>(self, runtime: &Runtime<D>, options: &Options) -> Outcome {
        for workload in &self.workloads {
            if let Err(error @ Error::Invalid(_)) = Step::admit(runtime, workload) {
                return Err(self.blame(workload, error));
            }
        }
        let info = runtime.device().info();
        let ceilings = match self.args.ceilings {
            None if !self.args.no_ceilings => Ceilings::measure(runtime.device())?,
            given => given,
        };
        let (machine, emulated) = (describe(info), info.kind == DeviceKind::Emulated);
        let report = Report { machine, emulated, ceilings, baseline: self.baseline.as_ref() };
        if let Some(other) = report.baseline.and_then(|saved| saved.other_machine(&report.machine))
        {
            output::note(format!("warning: the baseline was measured on {other}"));
        }

        let (mut measurements, mut failures) = (Vec::new(), Vec::new());
        let bar = output::progress("bench", self.workloads.len() as u64);
        for workload in bar.wrap_iter(self.workloads.iter()) {
            bar.set_message(workload.name().to_owned());
            match self.measure(runtime, workload) {
                Ok(one) => {
                    if options.json {
                        bar.suspend(|| output::json(&report.to_json(&one, options)));
                        output::check()?;
                    }
                    measurements.push(one);
                }
                Err(error) => failures.push(self.blame(workload, error)),
            }
        }
        drop(bar);

        if !options.json && !measurements.is_empty() {
            report.print(&measurements);
        }
        if let Some(path) = self.args.plot.as_deref().filter(|_| !measurements.is_empty()) {
            let svg = roofline_svg(&report.machine, &measurements, ceilings.as_ref())?;
            heedful::write_atomically(path, svg.as_bytes())?;
        }
        let messages: Vec<_> = failures.iter().map(|failure| failure.message.as_str()).collect();
        let gravest = failures.iter().map(|failure| failure.status).min();
        gravest.map_or(Ok(()), |status| Err(Failure::new(status, messages.join("\nerror: "))))
    }
}

impl Bench {
    /// A passing load can slow one whole run, so an apparent change is measured afresh.
    fn measure<D: Backend>(
        &self,
        runtime: &Runtime<D>,
        workload: &Workload,
    ) -> heedful::Result<Measurement> {
        let first = measure(runtime, workload, self.args.seconds)?;
        match self.baseline.as_ref().and_then(|saved| Some(saved.compare(&first)?.verdict)) {
            Some(Verdict::Faster | Verdict::Slower) => {
                measure(runtime, workload, self.args.seconds)
            }
            _ => Ok(first),
        }
    }

    fn blame(&self, workload: &Workload, error: Error) -> Failure {
        let Failure { status, message } = error.into();
        let file = self.args.workloads.as_ref().map(|path| format!("{}: ", path.display()));
        let (file, name) = (file.unwrap_or_default(), workload.name());
        Failure::new(status, format!("{file}workload {name:?}: {message}"))
    }
}

pub(super) fn describe(info: &DeviceInfo) -> String {
    let threads = info.details.iter().find(|(name, _)| name == "threads");
    match (info.kind, threads) {
        (DeviceKind::Emulated, _) => format!("{}, {EMULATED}", info.name),
        (_, Some((_, one))) if one == "1" => format!("{}, {}, 1 thread", info.name, info.driver),
        (_, Some((_, count))) => format!("{}, {}, {count} threads", info.name, info.driver),
        (_, None) => format!("{}, {}", info.name, info.driver),
    }
}

impl Report<'_> {
    fn to_json(&self, one: &Measurement, options: &Options) -> serde_json::Value {
        let mut line = json!({
            "format_version": FORMAT_VERSION,
            "name": one.name,
            "median_ms": one.timing.median_ms,
            "spread": one.timing.spread,
            "samples": one.timing.samples,
            "gflops": one.gflops(),
            "gbytes_per_s": one.gbytes_per_s(),
            "fraction_of_limit": self.ceilings.map(|ceilings| one.fraction_of_limit(&ceilings)),
            "limit_gflops": self.ceilings.map(|ceilings| ceilings.gflops),
            "limit_gbytes_per_s": self.ceilings.map(|ceilings| ceilings.gbytes_per_s),
            "operations": one.operations,
            "bytes": one.bytes,
            "max_error": one.accuracy.max_error,
            "device": options.device.to_string(),
            "machine": self.machine,
            "emulated": self.emulated,
        });
        if let Some(change) = self.baseline.map(|baseline| baseline.compare(one)) {
            line["baseline_ms"] = json!(change.map(|change| change.baseline_ms));
            line["speedup"] = json!(change.map(|change| change.speedup));
            line["noise"] = json!(change.map(|change| change.noise));
            line["verdict"] = json!(change.map_or("new", |change| change.verdict.name()));
        }
        line
    }

    fn print(&self, measurements: &[Measurement]) {
        output::line(&self.machine);
        output::line(match self.ceilings {
            Some(Ceilings { gflops, gbytes_per_s }) => {
                format!("ceilings: {gflops:.0} GFLOP/s, {gbytes_per_s:.1} GB/s\n")
            }
            None => "ceilings: not measured; --ceilings can state them\n".into(),
        });
        let mut header =
            vec!["workload", "ms a layer", "spread", "GFLOP/s", "GB/s", "of ceiling", "max error"];
        header
            .extend(self.baseline.map(|_| ["baseline ms", "speedup", "verdict"]).iter().flatten());
        output::table(&header, 1, measurements.iter().map(|one| self.to_row(one)));
    }

    fn to_row(&self, one: &Measurement) -> Vec<Cell> {
        let percent = |sign: &str, share: Option<f64>| {
            Cell::new(share.map_or("-".into(), |share| format!("{sign}{:.0}%", 100.0 * share)))
        };
        let mut row = vec![
            Cell::new(&one.name),
            Cell::new(three_digits(one.timing.median_ms)),
            percent("±", one.timing.spread),
            Cell::new(three_digits(one.gflops())),
            Cell::new(three_digits(one.gbytes_per_s())),
            percent("", self.ceilings.map(|ceilings| one.fraction_of_limit(&ceilings))),
            Cell::new(format!("{:.1e}", one.accuracy.max_error)),
        ];
        match self.baseline.map(|baseline| baseline.compare(one)) {
            Some(Some(change)) => row.extend([
                Cell::new(three_digits(change.baseline_ms)),
                Cell::new(format!("{:.2}x", change.speedup)),
                match change.verdict {
                    Verdict::Faster => output::verdict("faster", true),
                    Verdict::Slower => output::verdict("slower", false),
                    other => Cell::new(other.name()),
                },
            ]),
            Some(None) => row.extend(["-", "-", "new"].map(Cell::new)),
            None => {}
        }
        row
    }
}

/// At least three significant digits, with no exponent.
fn three_digits(value: f64) -> String {
    let decimals = if value > 0.0 { (2.0 - value.log10().floor()).clamp(0.0, 9.0) } else { 0.0 };
    format!("{value:.*}", decimals as usize)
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
