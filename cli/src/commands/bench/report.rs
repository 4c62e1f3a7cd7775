//! What `heedful bench` prints: a table, JSON or CSV, and warnings about figures not to be trusted.

use comfy_table::Cell;
use heedful::hal::{DeviceInfo, DeviceKind};
use heedful_benches::speed::{
    Ceilings, Change, FORMAT_VERSION, Measurement, Verdict, Workload, asks_for_huge_pages,
};
use serde_json::{Value, json};

use super::Bench;
use crate::{Options, csv, device, output};

pub struct Report<'a> {
    pub machine: String,
    pub ceilings: Option<Ceilings>,
    emulated: bool,
    bench: &'a Bench<'a>,
    options: &'a Options,
    rows: Vec<Row<'a>>,
}

struct Row<'a> {
    workload: &'a Workload,
    timed: Measurement,
    change: Option<Change>,
}

impl<'a> Report<'a> {
    pub(super) fn new(
        bench: &'a Bench<'a>,
        info: &DeviceInfo,
        ceilings: Option<Ceilings>,
        options: &'a Options,
    ) -> Self {
        let pages = if bench.args.no_huge_pages { ", no huge pages" } else { "" };
        let machine = device::machine(info) + pages;
        if let Some(other) = bench.baseline.as_ref().and_then(|saved| saved.other_machine(&machine))
        {
            output::note(format!("warning: the baseline was measured on {other}"));
        }
        let emulated = info.kind == DeviceKind::Emulated;
        Self { machine, ceilings, emulated, bench, options, rows: Vec::new() }
    }

    /// Takes a measurement. JSON and CSV are printed at once, so that a run which is cut short
    /// keeps what it had.
    pub fn add(&mut self, workload: &'a Workload, timed: Measurement) {
        let change = self.bench.baseline.as_ref().and_then(|saved| saved.compare(&timed));
        let row = Row { workload, timed, change };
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

    /// A sentence for each workload that is slower than its baseline.
    pub fn regressions(&self) -> impl Iterator<Item = String> {
        self.rows.iter().filter_map(|Row { timed, change, .. }| {
            let change = change.filter(|change| change.verdict == Verdict::Slower)?;
            let [now, before] = [timed.timing.median_ms, change.baseline_ms].map(three_digits);
            Some(format!("{:?} is slower: {now} ms, against the baseline's {before}", timed.name))
        })
    }

    fn doubts(&self, Row { timed, change, .. }: &Row<'_>) -> impl Iterator<Item = String> {
        let compute_share = self
            .ceilings
            .map(|ceilings| 100.0 * timed.gflops() / timed.own_ceilings(&ceilings).gflops);
        let past_the_ceiling = compute_share.filter(|&share| share > 100.0).map(|share| {
            format!(
                "it ran at {share:.0}% of the compute ceiling. Over 100%, the ceiling is too \
                 low, as when it is measured on a busy machine"
            )
        });
        let unmatched = (self.bench.args.fail_if_slower && change.is_none())
            .then(|| "the baseline has no run of this workload, so it is not judged".into());
        let noisy = change.filter(Change::is_too_noisy).map(|change| {
            let noise = match change.verdict {
                Verdict::Unknown => "unknown".into(),
                _ => format!("{:.0}%", 100.0 * change.noise),
            };
            format!(
                "too noisy to judge: the noise is {noise}. Use an idle machine, or more --seconds"
            )
        });
        let uncertain = change.filter(|change| !change.is_same_for_certain).map(|_| {
            "the baseline has no fingerprint, so only the name and amount of work were matched"
                .into()
        });
        [past_the_ceiling, unmatched, noisy, uncertain].into_iter().flatten()
    }

    fn fields(&self, Row { workload, timed, change }: &Row<'_>) -> Vec<(&'static str, Value)> {
        let mut fields = vec![("name", json!(timed.name))];
        let mut points = self.bench.points.iter().flatten();
        let point = points.find(|point| point.workload.name() == timed.name);
        fields.extend(point.map(|point| ("kind", json!(point.kind))));
        fields.extend([
            ("median_ms", json!(timed.timing.median_ms)),
            ("spread", json!(timed.timing.spread)),
            ("samples", json!(timed.timing.samples)),
        ]);
        fields.extend(workload.columns());
        fields.extend([
            ("gflops", json!(timed.gflops())),
            ("gbytes_per_s", json!(timed.gbytes_per_s())),
            (
                "fraction_of_limit",
                json!(self.ceilings.map(|limit| timed.fraction_of_limit(&limit))),
            ),
            ("limit_gflops", json!(self.ceilings.map(|limit| timed.own_ceilings(&limit).gflops))),
            ("limit_gbytes_per_s", json!(self.ceilings.map(|limit| limit.gbytes_per_s))),
            ("operations", json!(timed.operations)),
            ("bytes", json!(timed.bytes)),
            ("max_error", json!(timed.accuracy.max_error)),
            ("beside", json!(workload.beside())),
            ("ratio", json!(timed.ratio.map(|ratio| ratio.median))),
            ("ratio_spread", json!(timed.ratio.and_then(|ratio| ratio.spread))),
            ("at_least", json!(workload.at_least())),
        ]);
        if self.bench.baseline.is_some() {
            fields.extend([
                ("baseline_ms", json!(change.map(|change| change.baseline_ms))),
                ("speedup", json!(change.map(|change| change.speedup))),
                ("noise", json!(change.map(|change| change.noise))),
                ("verdict", json!(change.map_or("new", |change| change.verdict.name()))),
                ("too_noisy", json!(change.map(|change| change.is_too_noisy()))),
            ]);
        }
        fields.extend([
            ("device", json!(self.options.device.to_string())),
            ("machine", json!(self.machine)),
            ("emulated", json!(self.emulated)),
            ("huge_pages", json!(asks_for_huge_pages())),
            ("fingerprint", json!(timed.fingerprint)),
            ("format_version", json!(FORMAT_VERSION)),
        ]);
        fields
    }

    fn print_table(&self) {
        output::line(&self.machine);
        output::line(match self.ceilings {
            Some(Ceilings { gflops, gbytes_per_s }) => {
                format!("ceilings: {gflops:.0} GFLOP/s, {gbytes_per_s:.1} GB/s\n")
            }
            None => "ceilings: not measured; --ceilings can state them\n".into(),
        });
        let mut header =
            vec!["workload", "ms a layer", "spread", "GFLOP/s", "GB/s", "of ceiling", "max error"];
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

    fn cells(&self, Row { timed, change, .. }: &Row<'_>) -> Vec<Cell> {
        let mut row = vec![
            Cell::new(&timed.name),
            Cell::new(three_digits(timed.timing.median_ms)),
            percent("±", timed.timing.spread),
            Cell::new(three_digits(timed.gflops())),
            Cell::new(three_digits(timed.gbytes_per_s())),
            percent("", self.ceilings.map(|ceilings| timed.fraction_of_limit(&ceilings))),
            Cell::new(format!("{:.1e}", timed.accuracy.max_error)),
        ];
        match change {
            Some(change) => row.extend([
                Cell::new(three_digits(change.baseline_ms)),
                Cell::new(format!("{:.2}x", change.speedup)),
                match change.verdict {
                    Verdict::Faster => output::verdict("faster", true),
                    Verdict::Slower => output::verdict("slower", false),
                    Verdict::Noise if change.is_too_noisy() => Cell::new("too noisy"),
                    other => Cell::new(other.name()),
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
