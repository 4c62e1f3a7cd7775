//! `heedful run`: runs case files, and compares with their expected values.

use std::{
    collections::{HashMap, HashSet},
    fs,
    path::{Path, PathBuf},
};

use comfy_table::Cell;
use heedful::{Backend, Device, Error, Runtime, hal::DeviceInfo};
use heedful_conformance::{AnyCase, Comparison, Judged};
use serde_json::json;

use crate::{
    Options, device,
    failure::{Failure, Outcome, Status, refuse},
    output,
};

#[derive(clap::Args)]
pub struct Args {
    /// Case files, or folders to search for *.safetensors
    #[arg(required = true, value_name = "CASE")]
    cases: Vec<PathBuf>,
    /// Write each case's `out`, and its `lse` or `state`, to this folder, under the case's file name
    #[arg(long, value_name = "DIR")]
    out_dir: Option<PathBuf>,
}

/// How one case went.
struct Row {
    path: PathBuf,
    /// For each result that the case has expected values of, by its name.
    comparisons: HashMap<&'static str, Comparison>,
    outcome: Outcome,
    /// Why its results were not saved, which says nothing about the case or the device.
    unsaved: Option<String>,
}

/// Where results go, and the files that they must not replace.
struct OutDir<'a> {
    path: &'a Path,
    inputs: HashSet<PathBuf>,
    /// Each file written so far, and the case whose results it holds.
    written: HashMap<PathBuf, PathBuf>,
}

pub fn run(args: Args, options: &Options) -> Outcome {
    args.out_dir.as_deref().map_or(Ok(()), crate::destination::check_folder)?;
    let runtime = &device::open(options)?;
    let skipped = args.out_dir.as_ref().and_then(|dir| dir.canonicalize().ok());
    let found: Vec<_> = args.cases.iter().flat_map(|p| find(p, skipped.as_deref())).collect();
    let mut out_dir = args.out_dir.as_deref().map(|path| OutDir {
        path,
        inputs: found.iter().filter_map(|(path, _)| path.canonicalize().ok()).collect(),
        written: HashMap::new(),
    });

    let (bar, mut rows) = (output::progress("run", found.len() as u64), Vec::new());
    for (path, outcome) in found {
        bar.set_message(path.display().to_string());
        let mut row = Row { path, comparisons: HashMap::new(), outcome, unsaved: None };
        if row.outcome.is_ok() {
            row.outcome = row.run(runtime, out_dir.as_mut());
        }
        bar.suspend(|| row.report(runtime.device().info(), options));
        bar.inc(1);
        rows.push(row);
    }
    drop(bar);
    if !options.json {
        output::line(device::describe(runtime.device().info()) + "\n");
        let header = ["case", "result", "max error", "out/tolerance", "lse or state/tolerance"];
        output::table(&header, 2, rows.iter().map(Row::cells));
    }
    summary(&rows)
}

/// The case files that an argument names, in order, or why it names none.
fn find(path: &Path, skipped: Option<&Path>) -> Vec<(PathBuf, Outcome)> {
    if !path.is_dir() {
        return vec![(path.to_owned(), Ok(()))];
    }
    let (mut found, mut folders) = (Vec::new(), vec![path.to_owned()]);
    while let Some(folder) = folders.pop() {
        let entries = fs::read_dir(&folder).and_then(Iterator::collect::<Result<Vec<_>, _>>);
        let entries = entries.unwrap_or_else(|error| {
            found.push((folder.clone(), Err(Error::file(&folder, error).into())));
            Vec::new()
        });
        // Hidden entries are left out, such as the `._*` files that macOS adds to an archive.
        for entry in entries.iter().filter(|e| !e.file_name().to_string_lossy().starts_with('.')) {
            let path = entry.path();
            // A link to a folder is not followed, so the search ends.
            if entry.file_type().is_ok_and(|kind| kind.is_dir()) {
                let is_out_dir =
                    skipped.is_some() && path.canonicalize().ok().as_deref() == skipped;
                folders.extend((!is_out_dir).then_some(path));
            } else if path.extension().is_some_and(|end| end.eq_ignore_ascii_case("safetensors")) {
                found.push((path, Ok(())));
            }
        }
    }
    if found.is_empty() {
        let error = Error::file(path, "the folder holds no .safetensors file");
        found.push((path.to_owned(), Err(error.into())));
    }
    found.sort_by(|a, b| a.0.cmp(&b.0));
    found
}

impl OutDir<'_> {
    fn save(&mut self, case: &Path, results: &Judged, target: PathBuf) -> heedful::Result<()> {
        fs::create_dir_all(self.path).map_err(|error| Error::file(self.path, error))?;
        results.write(&target)?;
        self.written.insert(target, case.to_owned());
        Ok(())
    }

    fn target_for(&self, case: &Path) -> heedful::Result<PathBuf> {
        let target = self.path.join(case.file_name().unwrap_or_default());
        let clash = match self.written.get(&target) {
            _ if target.canonicalize().is_ok_and(|real| self.inputs.contains(&real)) => {
                "which is an input".to_owned()
            }
            Some(other) if other != case => format!("which holds those of {}", other.display()),
            _ => return Ok(target),
        };
        let target = target.display();
        let message = format!("its results would replace {target}, {clash}: use another --out-dir");
        Err(Error::file(case, message))
    }
}

impl Row {
    fn run<D: Backend>(&mut self, runtime: &Runtime<D>, out_dir: Option<&mut OutDir>) -> Outcome {
        let case = AnyCase::read(&self.path)?;
        let target = out_dir.as_ref().map(|dir| dir.target_for(&self.path)).transpose()?;
        let about_case = |error| Failure::about(self.path.display(), error);
        let judged = case.run(runtime).map_err(about_case)?;
        let named = judged.results.iter().zip(judged.comparisons);
        self.comparisons.extend(named.filter_map(|((name, _), it)| Some((*name, it?))));
        if let Some((dir, target)) = out_dir.zip(target) {
            self.unsaved = dir.save(&self.path, &judged, target).err().map(|e| e.to_string());
        }
        judged.verdict.map_err(about_case)
    }

    fn status(&self) -> &'static str {
        match self.outcome.as_ref().map_err(|failure| failure.status) {
            Ok(()) if self.comparisons.is_empty() => "ran",
            Ok(()) => "passed",
            Err(Status::WrongResult) => "failed",
            Err(Status::Unavailable) => "unsupported",
            Err(_) => "invalid",
        }
    }

    /// The largest error in `out`, then each result's worst error over the error allowed.
    fn figures(&self) -> [Option<f64>; 4] {
        let [out, lse, state] = ["out", "lse", "state"].map(|name| self.comparisons.get(name));
        let share = |comparison: Option<&Comparison>| Some(comparison?.share_of_tolerance);
        [out.map(|out| out.max_error), share(out), share(lse), share(state)]
    }

    fn report(&self, info: &DeviceInfo, options: &Options) {
        let error = self.outcome.as_ref().err().map(|failure| &failure.message);
        error.inspect(|message| output::note(format_args!("error: {message}")));
        if let Some(why) = &self.unsaved {
            output::note(format_args!("error: the results were not saved: {why}"));
        }
        if options.json {
            let [max_error, out, lse, state] = self.figures();
            output::json(&json!({
                "case": self.path.display().to_string(),
                "status": self.status(),
                "max_error": max_error,
                "out_share_of_tolerance": out,
                "lse_share_of_tolerance": lse,
                "state_share_of_tolerance": state,
                "error": error,
                "products": device::products(info),
                "save_error": self.unsaved,
            }));
        }
    }

    fn cells(&self) -> Vec<Cell> {
        let [max_error, out, lse, state] = self.figures();
        let share = |share: Option<f64>| {
            share.map(|x| if x < 1e3 { format!("{x:.3}") } else { format!("{x:.1e}") })
        };
        let figures =
            [max_error.map(|error| format!("{error:.1e}")), share(out), share(lse.or(state))];
        let verdict = output::verdict(self.status(), self.outcome.is_ok());
        let figures = figures.map(|text| Cell::new(text.as_deref().unwrap_or("-")));
        [Cell::new(self.path.display()), verdict].into_iter().chain(figures).collect()
    }
}

/// A wrong result or a lost one outranks an unsupported one, which scripts may choose to let pass.
fn summary(rows: &[Row]) -> Outcome {
    let statuses =
        Vec::from_iter(rows.iter().filter_map(|r| Some(r.outcome.as_ref().err()?.status)));
    let worst_first = [Status::BadInput, Status::WrongResult, Status::Unavailable];
    let (unsaved, all) = (rows.iter().filter(|row| row.unsaved.is_some()).count(), rows.len());
    match (worst_first.into_iter().find(|status| statuses.contains(status)), statuses.len()) {
        (None | Some(Status::Unavailable), _) if unsaved > 0 => {
            refuse(format!("the results of {unsaved} of {all} cases were not saved"))
        }
        (None, _) => Ok(()),
        (Some(status), count) => {
            Err(Failure::new(status, format!("{count} of {all} cases did not pass")))
        }
    }
}
