//! What `heedful bench` prints: a table, JSON or CSV, and warnings about figures not to be trusted.

use chrono::{SecondsFormat, Utc};
use comfy_table::Cell;
use heedful::hal::{DeviceInfo, DeviceKind};
use heedful_benches::speed::{
    Ceilings, Change, FORMAT_VERSION, Measurement, Verdict, Workload, asks_for_huge_pages,
};
use serde_json::{Value, json};

use super::Bench;
use crate::{Options, csv, device, output};

pub struct Report<'a> {
    bench: &'a Bench<'a>,
    options: &'a Options,
    date: String,
    /// Those of every operator that is timed, so that all rows have the same.
    columns: Vec<String>,
    /// One for each number of threads.
    setups: Vec<Setup>,
    rows: Vec<Row<'a>>,
}

struct Setup {
    info: DeviceInfo,
    ceilings: Option<Ceilings>,
}

struct Row<'a> {
    workload: &'a Workload,
    setup: usize,
    is_tuned: bool,
    timed: Measurement,
    change: Option<Change>,
}

impl<'a> Report<'a> {
    pub(super) fn new(
        bench: &'a Bench<'a>,
        options: &'a Options,
        workloads: impl Iterator<Item = &'a Workload>,
    ) -> Self {
        let mut columns = Vec::new();
        for (name, _) in workloads.flat_map(Workload::columns) {
            columns.extend((!columns.contains(&name)).then_some(name));
        }
        let date = Utc::now().to_rfc3339_opts(SecondsFormat::Secs, true);
        Self { bench, options, date, columns, setups: Vec::new(), rows: Vec::new() }
    }

    /// The measurements that follow are of this device.
    pub fn begin(&mut self, info: &DeviceInfo, ceilings: Option<Ceilings>) {
        self.setups.push(Setup { info: info.clone(), ceilings });
    }

    /// The device in words, and its ceilings.
    pub fn last_setup(&self) -> (String, Option<Ceilings>) {
        let Setup { info, ceilings } = &self.setups[self.setups.len() - 1];
        let at_most = if self.setups.len() > 1 { ", and fewer threads" } else { "" };
        (device::describe(info) + at_most + self.pages(), *ceilings)
    }

    fn pages(&self) -> &'static str {
        if self.bench.args.no_huge_pages { ", no huge pages" } else { "" }
    }

    fn machine(&self, row: &Row<'_>) -> String {
        device::machine(&self.setups[row.setup].info) + self.pages()
    }

    /// What really multiplied: decode and some inputs take f32, whatever was chosen.
    fn products(&self, row: &Row<'_>) -> Option<&str> {
        let chosen = device::products(&self.setups[row.setup].info);
        chosen.map(|chosen| if row.timed.has_narrow_products() { chosen } else { "f32" })
    }

    /// Takes a measurement. JSON and CSV are printed at once, so that a run which is cut short
    /// keeps what it had.
    pub fn add(&mut self, workload: &'a Workload, timed: Measurement, is_tuned: bool) {
        let change = self.bench.baseline.as_ref().and_then(|saved| saved.compare(&timed));
        let row = Row { workload, setup: self.setups.len() - 1, is_tuned, timed, change };
        let fields = self.fields(&row);
        if self.options.json {
            output::json(&fields.into_iter().collect());
        } else if self.bench.args.csv {
            if self.rows.is_empty() {
                csv::row(&Vec::from_iter(fields.iter().map(|(name, _)| json!(name))));
            }
            csv::row(fields.iter().map(|(_, value)| value));
        }
        self.rows.push(row);
    }

    pub fn finish(&self) {
        if !self.options.json && !self.bench.args.csv && !self.rows.is_empty() {
            self.print_table();
        }
        for row in &self.rows {
            for doubt in self.doubts(row) {
                output::note(format_args!("warning: {}: {doubt}", row.timed.name));
            }
        }
    }

    pub fn measurements(&self) -> Vec<Measurement> {
        self.rows.iter().map(|row| row.timed.clone()).collect()
    }

    /// A sentence for each workload that is slower than its baseline, or could not be judged.
    pub fn not_cleared(&self) -> impl Iterator<Item = String> {
        self.rows.iter().filter_map(|Row { timed, change, .. }| {
            let why = match change.map(|change| (change.verdict, change.low_speedup.recip())) {
                Some((Verdict::Faster | Verdict::Noise, _)) => return None,
                Some((Verdict::Slower, times)) => {
                    format!("is slower: it takes {times:.2} times as long")
                }
                Some((Verdict::Unknown, _)) => "was not judged: it is too noisy".into(),
                None => "was not judged: the baseline has no run of this workload".into(),
            };
            Some(format!("{:?} {why}", timed.name))
        })
    }

    fn doubts(&self, row @ Row { timed, change, .. }: &Row<'_>) -> impl Iterator<Item = String> {
        let share = |ceilings| 100.0 * timed.gflops() / timed.own_ceilings(&ceilings).gflops;
        let compute_share = self.setups[row.setup].ceilings.map(share);
        let past_the_ceiling = compute_share.filter(|&share| share > 100.0).map(|share| {
            format!(
                "it ran at {share:.0}% of the compute ceiling. Over 100%, the ceiling is too \
                 low, as when it is measured on a busy machine"
            )
        });
        let other_setup = (self.bench.baseline.as_ref())
            .and_then(|saved| {
                saved.other_setup(&timed.name, &self.machine(row), self.products(row))
            })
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

    fn fields(&self, row @ Row { workload, timed, change, .. }: &Row<'_>) -> Vec<(String, Value)> {
        let (Setup { info, ceilings }, swept) =
            (&self.setups[row.setup], self.bench.swept.as_ref());
        let mut first = vec![("name", json!(timed.name))];
        let mut points = swept.iter().flat_map(|swept| &swept.points);
        let point = points.find(|point| point.workload.name() == timed.name);
        first.extend(point.map(|point| ("kind", json!(point.kind))));
        first.extend([
            ("median_ms", json!(timed.timing.median_ms)),
            ("spread", json!(timed.timing.spread)),
            ("samples", json!(timed.timing.samples)),
        ]);
        let mut last = vec![
            ("gflops", json!(timed.gflops())),
            ("gbytes_per_s", json!(timed.gbytes_per_s())),
            ("fraction_of_limit", json!(ceilings.map(|limit| timed.fraction_of_limit(&limit)))),
            ("limit_gflops", json!(ceilings.map(|limit| timed.own_ceilings(&limit).gflops))),
            ("limit_gbytes_per_s", json!(ceilings.map(|limit| limit.gbytes_per_s))),
            ("operations", json!(timed.operations)),
            ("bytes", json!(timed.bytes)),
            ("max_error", json!(timed.accuracy.max_error)),
            ("low_share", json!(timed.timing.low_ms / timed.timing.median_ms)),
            ("beside", json!(workload.beside())),
            ("ratio", json!(timed.ratio.map(|ratio| ratio.median))),
            ("ratio_spread", json!(timed.ratio.and_then(|ratio| ratio.spread))),
            ("at_least", json!(workload.at_least())),
        ];
        if self.bench.baseline.is_some() {
            last.extend([
                ("baseline_ms", json!(change.map(|change| change.baseline_ms))),
                ("speedup", json!(change.map(|change| change.speedup))),
                ("low_speedup", json!(change.map(|change| change.low_speedup))),
                ("noise", json!(change.map(|change| change.noise))),
                (
                    "verdict",
                    json!(change.map_or("new".into(), |change| change.verdict.to_string())),
                ),
                ("too_noisy", json!(change.map(|change| change.verdict == Verdict::Unknown))),
            ]);
        }
        last.extend(swept.map(|swept| ("model", json!(swept.model))));
        last.extend([
            ("device", json!(self.options.device.to_string())),
            ("machine", json!(self.machine(row))),
            ("threads", json!(device::threads(info))),
            ("products", json!(self.products(row))),
            ("tuned", json!(row.is_tuned)),
            ("emulated", json!(info.kind == DeviceKind::Emulated)),
            ("huge_pages", json!(asks_for_huge_pages())),
            ("version", json!(env!("CARGO_PKG_VERSION"))),
            ("date", json!(self.date)),
            ("fingerprint", json!(timed.fingerprint)),
            ("format_version", json!(FORMAT_VERSION)),
        ]);
        let own = Value::from_iter(workload.columns());
        let owned = |(name, value): (&str, Value)| (name.to_owned(), value);
        first
            .into_iter()
            .map(owned)
            .chain(self.columns.iter().map(|name| (name.clone(), own[name].clone())))
            .chain(last.into_iter().map(owned))
            .collect()
    }

    fn print_table(&self) {
        for Setup { info, ceilings } in &self.setups {
            output::line(device::describe(info) + self.pages());
            output::line(match ceilings {
                Some(Ceilings { gflops, gbytes_per_s }) => {
                    format!("ceilings: {gflops:.0} GFLOP/s, {gbytes_per_s:.1} GB/s\n")
                }
                None => "ceilings: not measured; --ceilings can state them\n".into(),
            });
        }
        let mut header = vec![
            "workload",
            "ms a layer",
            "spread",
            "GFLOP/s",
            "GB/s",
            "of ceiling",
            "max error",
            "products",
        ];
        if self.bench.baseline.is_some() {
            header.extend(["baseline ms", "speedup", "verdict"]);
        }
        output::table(&header, 1, self.rows.iter().map(|row| self.cells(row)));

        let pairs = Vec::from_iter(self.rows.iter().filter_map(pair_cells));
        if !pairs.is_empty() {
            output::line("");
            output::table(&["workload", "beside", "speed", "spread", "at least"], 2, pairs);
        }
    }

    fn cells(&self, whole @ Row { timed, change, setup, .. }: &Row<'_>) -> Vec<Cell> {
        let mut row = vec![
            Cell::new(&timed.name),
            Cell::new(three_digits(timed.timing.median_ms)),
            percent("±", timed.timing.spread),
            Cell::new(three_digits(timed.gflops())),
            Cell::new(three_digits(timed.gbytes_per_s())),
            percent(
                "",
                self.setups[*setup].ceilings.map(|ceilings| timed.fraction_of_limit(&ceilings)),
            ),
            Cell::new(format!("{:.1e}", timed.accuracy.max_error)),
            Cell::new(self.products(whole).unwrap_or("-")),
        ];
        match change {
            Some(change) => row.extend([
                Cell::new(three_digits(change.baseline_ms)),
                Cell::new(format!("{:.2}x", change.speedup)),
                match change.verdict {
                    Verdict::Faster => output::verdict("faster", true),
                    Verdict::Slower => output::verdict("slower", false),
                    Verdict::Noise => Cell::new("noise"),
                    Verdict::Unknown => Cell::new("too noisy"),
                },
            ]),
            None if self.bench.baseline.is_some() => row.extend(["-", "-", "new"].map(Cell::new)),
            None => {}
        }
        row
    }
}

fn pair_cells(Row { workload, timed, .. }: &Row<'_>) -> Option<Vec<Cell>> {
    let (other, ratio) = workload.beside().zip(timed.ratio)?;
    let goal = match workload.at_least() {
        Some(goal) if ratio.median >= goal => output::verdict(&format!("{goal:.2}x, met"), true),
        Some(goal) => output::verdict(&format!("{goal:.2}x, missed"), false),
        None => Cell::new("-"),
    };
    let speed = Cell::new(format!("{:.2}x", ratio.median));
    Some(vec![Cell::new(&timed.name), Cell::new(other), speed, percent("±", ratio.spread), goal])
}

fn percent(sign: &str, share: Option<f64>) -> Cell {
    Cell::new(share.map_or("-".into(), |share| format!("{sign}{:.0}%", 100.0 * share)))
}

/// At least three significant digits, with no exponent.
fn three_digits(value: f64) -> String {
    let decimals = if value > 0.0 { (2.0 - value.log10().floor()).clamp(0.0, 9.0) } else { 0.0 };
    format!("{value:.*}", decimals as usize)
}
