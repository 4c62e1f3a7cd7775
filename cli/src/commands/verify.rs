//! `heedful verify`: runs the conformance suite, and saves each failure as a case file.

use std::{
    fs,
    num::NonZeroUsize,
    path::{Path, PathBuf},
};

use comfy_table::Cell;
use heedful::{AnySpec, Backend, Device, Error, Runtime, hal::DeviceInfo, model::Model};
use heedful_benches::speed::{Point, Size, sweep};
use heedful_conformance::{Report, Row, Suite, Verdict};
use serde_json::json;

use crate::{
    Options, device,
    failure::{Failure, Outcome, Status},
    model, output,
};

/// A window that is wider than this is not filled, since that would take too long.
const MOST_REACH: usize = 1 << 15;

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
    /// Also exit 3 if some feature that the device claims was in no case
    #[arg(long)]
    strict: bool,
    /// Also draw caches of over 4 GiB
    #[arg(long)]
    large_offsets: bool,
    /// Run nothing: save the cases, with their expected values, in this folder
    #[arg(long, value_name = "DIR", conflicts_with_all = ["out_dir", "strict"])]
    save_cases: Option<PathBuf>,
    #[command(flatten)]
    served: model::Only,
}

pub fn run(args: Args, options: &Options) -> Outcome {
    let model = args.served.read()?;
    let runtime = &device::open(options)?;
    let suite = args.suite().specs(model.iter().flat_map(Model::specs));
    if let Some(folder) = &args.save_cases {
        // The files are for one kernel, so they are all of one operator.
        let suite = if args.only.is_empty() { suite.waive("linear attention") } else { suite };
        return args.save_cases(&suite, runtime, folder, options);
    }
    let layers = model.map(|model| check_layers(runtime, &model)).transpose()?;
    let bar = output::progress("verify", args.cases.get() as u64);
    let report = suite.on_progress(move |done| bar.set_position(done as u64)).run(runtime)?;

    let saved = report.failures.iter().map(|failure| args.save(failure, options));
    let saved: Vec<_> = saved.collect();
    if options.json {
        args.print_json(&report, &saved, runtime.device().info(), layers);
    } else {
        output::line(device::describe(runtime.device().info()) + "\n");
        args.print_table(&report);
        if let Some(count) = layers {
            output::line(format_args!("distinct layers that passed with their own masks: {count}"));
        }
    }
    for (failure, saved) in report.failures.iter().zip(saved) {
        output::note(failure);
        output::note(match saved {
            Ok(path) => format!("  replay: {}", replay_command(&path, options)),
            Err(error) => format!("  not saved: {error}"),
        });
    }
    let (status, message) = match (report.failures.len(), report.unsupported()) {
        (0, 0) if report.conforms() || !args.strict => return Ok(()),
        (0, 0) => (Status::Unavailable, "the device has not passed all that it claims".into()),
        (0, refused) => (
            Status::Unavailable,
            format!("the device refused {refused} of the cases: --waive can excuse it from some"),
        ),
        (failed, _) => (Status::WrongResult, format!("{failed} of the cases failed")),
    };
    Err(Failure::new(status, message))
}

/// Checks a decode and a prompt's chunk in each distinct layer, on more keys than its mask shows.
fn check_layers<D: Backend>(runtime: &Runtime<D>, model: &Model) -> Outcome<usize> {
    let points = |model: &Model, reach: usize| {
        let keys = Size::Keys(reach.min(MOST_REACH) + 300);
        sweep(model, &[vec![Size::NewTokens(1), Size::NewTokens(70)], vec![keys]])
    };
    let (layers, mut distinct) = (model.layers(), Vec::new());
    for (index, layer) in layers.iter().enumerate().filter(|(i, it)| !layers[..*i].contains(it)) {
        let reach = layer.mask.window_left.or(layer.mask.chunk).unwrap_or(0);
        distinct.push((model.layer_indices()[index], points(&Model::new([*layer])?, reach)?));
    }
    if let Some(linear) = model.linear() {
        let mut points = points(model, 0)?;
        points.retain(|point| !matches!(point.workload.spec(), AnySpec::Attention(_)));
        distinct.push((linear.indices[0], points));
    }
    for (index, points) in &distinct {
        for Point { workload, .. } in points {
            let blame = |why| Failure::about(format!("layer {index} ({})", workload.name), why);
            let mut step = workload.load(runtime).map_err(blame)?;
            step.run().and_then(|()| step.verify()).map_err(blame)?;
        }
    }
    Ok(distinct.len())
}

impl Args {
    fn suite(&self) -> Suite {
        let suite = Suite::new().cases(self.cases.get()).cases_per_spec(self.cases_per_spec.get());
        let suite = self.only.iter().fold(suite.seed(self.seed), |suite, row| suite.only(row));
        let suite = self.waive.iter().fold(suite, |suite, name| suite.waive(name));
        if self.large_offsets { suite.large_offsets() } else { suite }
    }

    fn save_cases<D: Backend>(
        &self,
        suite: &Suite,
        runtime: &Runtime<D>,
        folder: &Path,
        options: &Options,
    ) -> Outcome {
        let (drawn, cases) = (suite.cases_for(runtime)?, self.cases.get());
        fs::create_dir_all(folder).map_err(|error| Error::file(folder, error))?;
        let (bar, digits) = (output::progress("save", cases as u64), cases.to_string().len());
        for (index, case) in drawn.enumerate() {
            let name = format!("seed{}-case{index:0digits$}.safetensors", self.seed);
            case?.write(folder.join(name))?;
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
        let (device, seed, index) = (options.device.family(), self.seed, failure.index);
        let path =
            self.out_dir.join(format!("failure-{device}-seed{seed}-case{index}.safetensors"));
        fs::create_dir_all(&self.out_dir).map_err(|error| Error::file(&self.out_dir, error))?;
        failure.case.write(&path).map(|()| path)
    }

    fn print_table(&self, report: &Report) {
        let row = |feature: &Row| {
            let verdict = match feature.verdict() {
                Verdict::Passed => output::verdict("passed", true),
                Verdict::Failed => output::verdict("failed", false),
                other => Cell::new(other),
            };
            let counts = [feature.passed, feature.failed, feature.unsupported].map(Cell::new);
            [Cell::new(&feature.name), verdict].into_iter().chain(counts)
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

    fn print_json(
        &self,
        report: &Report,
        saved: &[heedful::Result<PathBuf>],
        info: &DeviceInfo,
        layers: Option<usize>,
    ) {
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
            "products": device::products(info),
            "model_layers_passed": layers,
            "conforms": report.conforms(),
            "waived": report.waived,
            "unclaimed": report.unclaimed.iter().map(|feature| feature.name()).collect::<Vec<_>>(),
            "unproven": report.unproven().map(|feature| feature.name()).collect::<Vec<_>>(),
            "failures": failures.collect::<Vec<_>>(),
        }));
    }
}

fn replay_command(path: &Path, options: &Options) -> String {
    let is_cpu = options.device.family() == "cpu";
    let simd = options.simd.filter(|_| is_cpu).map(|level| format!(" --simd {level}"));
    let products =
        options.products.filter(|_| is_cpu).map(|format| format!(" --products {format}"));
    let tuning = options.tuning.as_ref().map(|file| format!(" --tuning {}", file.display()));
    let shapes = options.static_shapes.then(|| " --static-shapes".into());
    let flags: String = [simd, products, tuning, shapes].into_iter().flatten().collect();
    // A port's program has a name of its own.
    let program = options.port.as_ref().and_then(|_| std::env::args().next());
    let program = program.as_deref().unwrap_or("heedful");
    format!("{program} run {} --device {}{flags}", path.display(), options.device)
}
