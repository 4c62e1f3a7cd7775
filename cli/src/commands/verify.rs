//! `heedful verify`: runs the conformance suite, and saves each failure as a case file.

use std::{
    fs,
    num::NonZeroUsize,
    path::{Path, PathBuf},
};

use comfy_table::Cell;
use heedful::{Backend, Error, Runtime};
use heedful_conformance::{Feature, Report, Suite, Verdict};
use serde_json::json;

use crate::{
    Options, device,
    failure::{Failure, Outcome, Status},
    output,
};

#[derive(clap::Args)]
pub struct Args {
    /// How many cases to draw
    #[arg(long, value_name = "N", default_value = "400", value_parser = crate::at_least_one)]
    cases: NonZeroUsize,
    /// One seed draws the same cases on every device
    #[arg(long, value_name = "S", default_value_t = 0)]
    seed: u64,
    /// How many cases share a spec, and so its compiled programs
    #[arg(long, value_name = "N", default_value = "16", value_parser = crate::at_least_one)]
    cases_per_spec: NonZeroUsize,
    /// Save failing cases in this folder
    #[arg(long, value_name = "DIR", default_value = ".")]
    out_dir: PathBuf,
    /// Draw only cases that have this row of the report, such as key-ranges. Repeat it for more
    #[arg(long, value_name = "ROW")]
    only: Vec<String>,
    /// Excuse the device from strides, lse, same-bits or a row of the report. Repeat it for more
    #[arg(long, value_name = "NAME")]
    waive: Vec<String>,
    /// Exit 3 if the device refuses a case, or passes none of a feature that it claims
    #[arg(long)]
    strict: bool,
    /// Also draw caches of over 4 GiB
    #[arg(long)]
    large_offsets: bool,
    /// Run nothing: save the cases, with their expected values, in this folder
    #[arg(long, value_name = "DIR", conflicts_with_all = ["out_dir", "strict"])]
    save_cases: Option<PathBuf>,
}

pub fn run(args: Args, options: &Options) -> Outcome {
    args.run(&device::open(options)?, options)
}

impl Args {
    fn run<D: Backend>(self, runtime: &Runtime<D>, options: &Options) -> Outcome {
        if let Some(folder) = &self.save_cases {
            return self.save_cases(runtime.features(), folder, options);
        }
        let bar = output::progress("verify", self.cases.get() as u64);
        let advance = |done| bar.set_position(done as u64);
        let report = self.suite().run_with_progress(runtime, advance)?;
        drop(bar);

        let saved = report.failures.iter().map(|failure| self.save(failure, options));
        let saved: Vec<_> = saved.collect();
        if options.json {
            self.print_json(&report, &saved);
        } else {
            self.print_table(&report);
        }
        for (failure, saved) in report.failures.iter().zip(saved) {
            output::note(failure);
            output::note(match saved {
                Ok(path) => format!("  replay: {}", replay_command(&path, options)),
                Err(error) => format!("  not saved: {error}"),
            });
        }
        match report.failures.len() {
            0 if report.passed() && self.strict && !report.conforms() => Err(Failure::new(
                Status::Unavailable,
                "the device has not passed all that it claims",
            )),
            0 if report.passed() => Ok(()),
            0 => Err(Failure::new(Status::Unavailable, "the device supports none of the cases")),
            failed => {
                Err(Failure::new(Status::WrongResult, format!("{failed} of the cases failed")))
            }
        }
    }

    fn suite(&self) -> Suite {
        let suite = Suite::new().cases(self.cases.get()).cases_per_spec(self.cases_per_spec.get());
        let suite = self.only.iter().fold(suite.seed(self.seed), |suite, row| suite.only(row));
        let suite = self.waive.iter().fold(suite, |suite, name| suite.waive(name));
        if self.large_offsets { suite.large_offsets() } else { suite }
    }

    fn save_cases(
        &self,
        claimed: &[heedful::Feature],
        folder: &Path,
        options: &Options,
    ) -> Outcome {
        let (recipes, cases) = (self.suite().recipes(claimed)?, self.cases.get());
        fs::create_dir_all(folder).map_err(|error| Error::file(folder, error))?;
        let (bar, digits) = (output::progress("save", cases as u64), cases.to_string().len());
        for (index, recipe) in recipes.enumerate() {
            let name = format!("seed{}-case{index:0digits$}.safetensors", self.seed);
            recipe?.case()?.write(folder.join(name))?;
            bar.inc(1);
        }
        drop(bar);
        let folder = folder.display().to_string();
        if options.json {
            output::json(&json!({ "cases": cases, "seed": self.seed, "folder": folder }));
        } else {
            output::line(format_args!("saved {cases} cases from seed {} in {folder}", self.seed));
        }
        Ok(())
    }

    fn save(
        &self,
        failure: &heedful_conformance::Failure,
        options: &Options,
    ) -> heedful::Result<PathBuf> {
        let (device, seed, index) = (options.device.family, self.seed, failure.index);
        let path =
            self.out_dir.join(format!("failure-{device}-seed{seed}-case{index}.safetensors"));
        fs::create_dir_all(&self.out_dir).map_err(|error| Error::file(&self.out_dir, error))?;
        failure.case.write(&path).map(|()| path)
    }

    fn print_table(&self, report: &Report) {
        let row = |feature: &Feature| {
            let verdict = match feature.verdict() {
                verdict @ (Verdict::Passed | Verdict::Failed) => {
                    output::verdict(&verdict.to_string(), verdict == Verdict::Passed)
                }
                other => Cell::new(other),
            };
            let counts = [feature.passed, feature.failed, feature.unsupported].map(Cell::new);
            [Cell::new(&feature.name), verdict].into_iter().chain(counts).collect()
        };
        let header = ["feature", "verdict", "passed", "failed", "unsupported"];
        output::table(&header, 2, report.features.iter().map(row));
        report.notes().iter().for_each(output::line);
        let (passed, failed) = (report.passes, report.failures.len());
        output::line(format_args!(
            "\n{passed} passed, {failed} failed and {} unsupported, of {} cases from seed {}",
            report.unsupported(),
            self.cases,
            self.seed
        ));
    }

    fn print_json(&self, report: &Report, saved: &[heedful::Result<PathBuf>]) {
        for feature in &report.features {
            output::json(&json!({
                "feature": feature.name,
                "verdict": feature.verdict().to_string(),
                "passed": feature.passed,
                "failed": feature.failed,
                "unsupported": feature.unsupported,
            }));
        }
        let failures = report.failures.iter().zip(saved).map(|(failure, saved)| {
            let file = saved.as_ref().ok().map(|path| path.display().to_string());
            json!({ "case": failure.index, "error": failure.message, "file": file })
        });
        output::json(&json!({
            "cases": self.cases,
            "seed": self.seed,
            "passed": report.passes,
            "failed": report.failures.len(),
            "unsupported": report.unsupported(),
            "refusals": report.refusals,
            "conforms": report.conforms(),
            "waived": report.waived,
            "unclaimed": report.unclaimed.iter().map(|feature| feature.name()).collect::<Vec<_>>(),
            "unproven": report.unproven().map(|feature| feature.name()).collect::<Vec<_>>(),
            "failures": failures.collect::<Vec<_>>(),
        }));
    }
}

fn replay_command(path: &Path, options: &Options) -> String {
    let simd = options.simd.map(|level| format!(" --simd {level}"));
    let products = options.products.map(|format| format!(" --products {format}"));
    let tuning = options.tuning.as_ref().map(|file| format!(" --tuning {}", file.display()));
    let shapes = options.static_shapes.then(|| " --static-shapes".into());
    let flags: String = [simd, products, tuning, shapes].into_iter().flatten().collect();
    // A port's program has a name of its own.
    let program = options.port.as_ref().and_then(|_| std::env::args().next());
    let program = program.as_deref().unwrap_or("heedful");
    format!("{program} run {} --device {}{flags}", path.display(), options.device)
}
