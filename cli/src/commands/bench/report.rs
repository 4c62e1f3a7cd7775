//! What `heedful bench` gives: a table, JSON or CSV, a picture, and warnings about doubtful figures.

use chrono::{SecondsFormat, Utc};
use comfy_table::Cell;
use heedful::hal::{DeviceInfo, DeviceKind};
use heedful_benches::speed::{
    Baseline, Ceilings, Change, FORMAT_VERSION, Measurement, Verdict, Workload,
    asks_for_huge_pages, roofline_svg, sweep_svg,
};
use itertools::Itertools;
use serde_json::{Value, json};

use super::{Args, Swept};
use crate::{
    Options, csv, device,
    failure::{Failure, Outcome, Status},
    output,
};

const HEADER: [&str; 8] =
    ["workload", "ms a layer", "spread", "GFLOP/s", "GB/s", "of ceiling", "max error", "products"];

pub struct Report<'a> {
    pub args: &'a Args,
    pub options: &'a Options,
    pub baseline: Option<&'a Baseline>,
    swept: Option<&'a Swept>,
    date: String,
    /// Those of every operator that is timed, so that all rows have the same.
    columns: Vec<String>,
    /// The device and its ceilings, for each number of threads.
    setups: Vec<(DeviceInfo, Option<Ceilings>)>,
    rows: Vec<Row<'a>>,
}

struct Row<'a> {
    workload: &'a Workload,
    timed: Measurement,
    change: Option<Change>,
    ceilings: Option<Ceilings>,
    machine: String,
    /// What really multiplied: decode and some inputs take f32, whatever was chosen.
    products: Option<String>,
}

impl<'a> Report<'a> {
    pub fn new(
        args: &'a Args,
        options: &'a Options,
        baseline: Option<&'a Baseline>,
        swept: Option<&'a Swept>,
        workloads: impl Iterator<Item = &'a Workload>,
    ) -> Self {
        let columns =
            workloads.flat_map(Workload::columns).map(|(name, _)| name).unique().collect();
        let date = Utc::now().to_rfc3339_opts(SecondsFormat::Secs, true);
        Self { args, options, baseline, swept, date, columns, setups: Vec::new(), rows: Vec::new() }
    }

    /// The measurements that follow are of this device.
    pub fn begin(&mut self, info: &DeviceInfo, ceilings: Option<Ceilings>) {
        self.setups.push((info.clone(), ceilings));
    }

    fn pages(&self) -> &'static str {
        if self.args.no_huge_pages { ", no huge pages" } else { "" }
    }

    /// Takes a measurement. JSON and CSV are printed at once, so that a run which is cut short
    /// keeps what it had.
    pub fn add(&mut self, workload: &'a Workload, timed: Measurement, is_tuned: bool) {
        let (info, ceilings) = &self.setups[self.setups.len() - 1];
        let used = |chosen| if timed.has_narrow_products() { chosen } else { "f32" };
        let products = device::products(info).map(used).map(String::from);
        let change = self.baseline.and_then(|saved| saved.compare(&timed));
        let machine = device::machine(info) + self.pages();
        let row = Row { workload, timed, change, ceilings: *ceilings, machine, products };
        let fields = self.fields(&row, info, is_tuned);
        if self.options.json {
            output::json(&fields.into_iter().collect());
        } else if self.args.csv {
            if self.rows.is_empty() {
                csv::row(&Vec::from_iter(fields.iter().map(|(name, _)| json!(name))));
            }
            csv::row(fields.iter().map(|(_, value)| value));
        }
        self.rows.push(row);
    }

    /// Prints and draws the rest, and gives what makes the command fail.
    pub fn finish(&self) -> Vec<Failure> {
        if !self.options.json && !self.args.csv && !self.rows.is_empty() {
            self.print_table();
        }
        for row in &self.rows {
            for doubt in row.doubts(self.baseline) {
                output::note(format_args!("warning: {}: {doubt}", row.timed.name));
            }
        }
        let judged = self.rows.iter().filter(|_| self.args.fail_if_slower);
        self.plot().err().into_iter().chain(judged.filter_map(Row::not_cleared)).collect()
    }

    fn plot(&self) -> Outcome {
        let Some(path) = self.args.plot.as_ref().filter(|_| !self.rows.is_empty()) else {
            return Ok(());
        };
        let measurements = self.rows.iter().map(|row| row.timed.clone()).collect_vec();
        let (info, ceilings) = &self.setups[self.setups.len() - 1];
        let at_most = if self.setups.len() > 1 { ", and fewer threads" } else { "" };
        let machine = device::describe(info) + at_most + self.pages();
        let svg = match self.swept {
            Some(it) => sweep_svg(&format!("{}\n{machine}", it.model), &it.points, &measurements)?,
            None => roofline_svg(&machine, &measurements, ceilings.as_ref())?,
        };
        Ok(heedful::write_atomically(path, svg.as_bytes())?)
    }

    fn fields(&self, row: &Row<'_>, info: &DeviceInfo, is_tuned: bool) -> Vec<(&str, Value)> {
        let Row { workload, timed, change, ceilings, .. } = row;
        let mut fields = vec![("name", json!(timed.name))];
        let point = self.swept.and_then(|swept| swept.point_of(workload));
        fields.extend(point.map(|point| ("kind", json!(point.kind))));
        fields.extend([
            ("median_ms", json!(timed.timing.median_ms)),
            ("spread", json!(timed.timing.spread)),
            ("samples", json!(timed.timing.samples)),
        ]);
        let own = Value::from_iter(workload.columns());
        fields.extend(self.columns.iter().map(|name| (name.as_str(), own[name].clone())));
        fields.extend([
            ("gflops", json!(timed.gflops())),
            ("gbytes_per_s", json!(timed.gbytes_per_s())),
            ("fraction_of_limit", json!(ceilings.map(|limit| timed.fraction_of_limit(&limit)))),
            ("limit_gflops", json!(ceilings.map(|limit| timed.own_ceilings(&limit).gflops))),
            ("limit_gbytes_per_s", json!(ceilings.map(|limit| limit.gbytes_per_s))),
            ("operations", json!(timed.operations)),
            ("bytes", json!(timed.bytes)),
            ("max_error", json!(timed.accuracy.max_error)),
            ("low_share", json!(timed.timing.low_ms / timed.timing.median_ms)),
            ("beside", json!(workload.beside)),
            ("ratio", json!(timed.ratio.map(|ratio| ratio.median))),
            ("ratio_spread", json!(timed.ratio.and_then(|ratio| ratio.spread))),
            ("at_least", json!(workload.at_least)),
        ]);
        if self.baseline.is_some() {
            fields.extend([
                ("baseline_ms", json!(change.map(|it| it.baseline_ms))),
                ("speedup", json!(change.map(|it| it.speedup))),
                ("low_speedup", json!(change.map(|it| it.low_speedup))),
                ("noise", json!(change.map(|it| it.noise))),
                ("verdict", json!(change.map_or("new".into(), |it| it.verdict.to_string()))),
                ("too_noisy", json!(change.map(|it| it.verdict == Verdict::Unknown))),
            ]);
        }
        fields.extend(self.swept.map(|swept| ("model", json!(swept.model))));
        fields.extend([
            ("device", json!(self.options.device.to_string())),
            ("machine", json!(row.machine)),
            ("threads", json!(device::threads(info))),
            ("products", json!(row.products)),
            ("tuned", json!(is_tuned)),
            ("emulated", json!(info.kind == DeviceKind::Emulated)),
            ("huge_pages", json!(asks_for_huge_pages())),
            ("version", json!(env!("CARGO_PKG_VERSION"))),
            ("date", json!(self.date)),
            ("fingerprint", json!(timed.fingerprint)),
            ("format_version", json!(FORMAT_VERSION)),
        ]);
        fields
    }

    fn print_table(&self) {
        for (info, ceilings) in &self.setups {
            let rates =
                |it: Ceilings| format!("{:.0} GFLOP/s, {:.1} GB/s", it.gflops, it.gbytes_per_s);
            let rates = ceilings.map_or("not measured; --ceilings can state them".into(), rates);
            output::line(device::describe(info) + self.pages());
            output::line(format_args!("ceilings: {rates}\n"));
        }
        let compared: &[_] =
            if self.baseline.is_some() { &["baseline ms", "speedup", "verdict"] } else { &[] };
        let header = [&HEADER, compared].concat();
        output::table(&header, 1, self.rows.iter().map(|row| row.cells().take(header.len())));

        let pairs = Vec::from_iter(self.rows.iter().filter_map(Row::pair_cells));
        if !pairs.is_empty() {
            output::line("");
            output::table(&["workload", "beside", "speed", "spread", "at least"], 2, pairs);
        }
    }
}

impl Row<'_> {
    /// A failure if it is slower than its baseline, or could not be judged.
    fn not_cleared(&self) -> Option<Failure> {
        let why = match self.change.map(|change| (change.verdict, change.low_speedup.recip())) {
            Some((Verdict::Faster | Verdict::Noise, _)) => return None,
            Some((Verdict::Slower, times)) => {
                &format!("is slower: it takes {times:.2} times as long")
            }
            Some((Verdict::Unknown, _)) => "was not judged: it is too noisy",
            None => "was not judged: the baseline has no run of this workload",
        };
        Some(Failure::new(Status::WrongResult, format!("{:?} {why}", self.timed.name)))
    }

    fn doubts(&self, baseline: Option<&Baseline>) -> impl Iterator<Item = String> {
        let Self { timed, change, ceilings, machine, products, .. } = self;
        let share = |ceilings| 100.0 * timed.gflops() / timed.own_ceilings(&ceilings).gflops;
        let past_the_ceiling = ceilings.map(share).filter(|&share| share > 100.0).map(|share| {
            format!(
                "it ran at {share:.0}% of the compute ceiling. Over 100%, the ceiling is too \
                 low, as when it is measured on a busy machine"
            )
        });
        let other_setup = baseline
            .and_then(|saved| saved.other_setup(&timed.name, machine, products.as_deref()))
            .map(|other| format!("the baseline was measured on {other}"));
        let noisy = change.filter(|change| change.verdict == Verdict::Unknown).map(|_| {
            "too noisy to judge. Measure both runs on an idle machine, or for more --seconds".into()
        });
        let uncertain = change.filter(|change| !change.is_same_for_certain).map(|_| {
            "the baseline has no fingerprint, so only the name and amount of work were matched"
                .into()
        });
        [past_the_ceiling, other_setup, noisy, uncertain].into_iter().flatten()
    }

    /// Its figures, and then how they compare with a baseline.
    fn cells(&self) -> impl Iterator<Item = Cell> {
        let Self { timed, change, ceilings, products, .. } = self;
        let figures = [
            timed.name.clone(),
            three_digits(timed.timing.median_ms),
            percent("±", timed.timing.spread),
            three_digits(timed.gflops()),
            three_digits(timed.gbytes_per_s()),
            percent("", ceilings.map(|ceilings| timed.fraction_of_limit(&ceilings))),
            format!("{:.1e}", timed.accuracy.max_error),
            products.clone().unwrap_or("-".into()),
            change.map_or("-".into(), |change| three_digits(change.baseline_ms)),
            change.map_or("-".into(), |change| format!("{:.2}x", change.speedup)),
        ];
        let verdict = match change.map(|change| change.verdict) {
            Some(Verdict::Faster) => output::verdict("faster", true),
            Some(Verdict::Slower) => output::verdict("slower", false),
            Some(Verdict::Noise) => Cell::new("noise"),
            Some(Verdict::Unknown) => Cell::new("too noisy"),
            None => Cell::new("new"),
        };
        figures.into_iter().map(Cell::new).chain([verdict])
    }

    fn pair_cells(&self) -> Option<[Cell; 5]> {
        let (other, ratio) = self.workload.beside.as_ref().zip(self.timed.ratio)?;
        let goal = match self.workload.at_least {
            Some(goal) if ratio.median >= goal => {
                output::verdict(&format!("{goal:.2}x, met"), true)
            }
            Some(goal) => output::verdict(&format!("{goal:.2}x, missed"), false),
            None => Cell::new("-"),
        };
        let (speed, spread) = (format!("{:.2}x", ratio.median), percent("±", ratio.spread));
        Some([Cell::new(&self.timed.name), other.into(), speed.into(), spread.into(), goal])
    }
}

fn percent(sign: &str, share: Option<f64>) -> String {
    share.map_or("-".into(), |share| format!("{sign}{:.0}%", 100.0 * share))
}

/// At least three significant digits, with no exponent.
fn three_digits(value: f64) -> String {
    let decimals = if value > 0.0 { (2.0 - value.log10().floor()).clamp(0.0, 9.0) } else { 0.0 };
    format!("{value:.*}", decimals as usize)
}
