//! `heedful tune`, which times a device's tiles, and `--tuning`, which uses the result.

use std::{
    collections::BTreeSet,
    path::{Path, PathBuf},
};

use comfy_table::Cell;
use heedful::{
    Backend, DType, Runtime, Spec, backend::Tile, hal::DeviceKind, model::Model, tuning::Tuning,
};
use heedful_benches::speed::{Choice, Workload, tune};
use serde_json::json;

use super::bench::describe;
use crate::{
    Options, destination,
    device::{self, Task},
    failure::Outcome,
    output,
};

#[derive(clap::Args)]
pub struct Args {
    /// Tune for this model's layers [default: those of the built-in workloads]
    #[arg(long, value_name = "CONFIG.json")]
    model: Option<PathBuf>,
    /// Tune for the layers of these workloads
    #[arg(long, value_name = "WORKLOADS.json", conflicts_with = "model")]
    workloads: Option<PathBuf>,
    /// Where to store the result; entries from --tuning are kept in it
    #[arg(long, value_name = "FILE", default_value = "heedful-tuning.json")]
    out: PathBuf,
    /// The type that the model runs in [default: the config's]
    #[arg(long, value_name = "TYPE", requires = "model")]
    dtype: Option<DType>,
    /// The type of the model's cache [default: the same]
    #[arg(long, value_name = "TYPE", requires = "model")]
    kv_dtype: Option<DType>,
    /// Keys in a page of the model's cache; 0 for no cache [default: 16, or 0 for an encoder]
    #[arg(long, value_name = "N", requires = "model")]
    page_size: Option<usize>,
}

struct Tune {
    specs: BTreeSet<Spec>,
    out: PathBuf,
}

pub fn run(args: Args, options: &Options) -> Outcome {
    let specs = match (&args.model, &args.workloads) {
        (Some(path), _) => specs_of_model(path, &args)?,
        (_, Some(path)) => Workload::read_all(path)?.iter().map(Workload::spec).collect(),
        (None, None) => Workload::standard().iter().map(Workload::spec).collect(),
    };
    destination::check(Some(&args.out), &[&args.model, &args.workloads])?;
    device::dispatch(Tune { specs, out: args.out }, options)
}

/// The runtime that `--tuning` asks for.
pub fn apply<D: Backend>(runtime: &Runtime<D>, path: &Path) -> Outcome<Runtime<D>> {
    Ok(runtime.with_tuning(Tuning::load(path, runtime.device())?))
}

fn specs_of_model(path: &Path, args: &Args) -> Outcome<BTreeSet<Spec>> {
    let model = Model::read(path)?;
    model.notes().iter().for_each(|note| output::note(format!("note: {note}")));
    let page_size = args.page_size.unwrap_or(if model.is_encoder() { 0 } else { 16 });
    let model = model.map_specs(|mut spec| {
        spec.dtype = args.dtype.unwrap_or(spec.dtype);
        spec.page_size = (page_size > 0).then_some(page_size);
        spec.with_kv_dtype(args.kv_dtype.unwrap_or(spec.dtype))
    })?;
    Ok(model.kinds().iter().map(|kind| kind.spec).collect())
}

impl Task for Tune {
    fn run<D: Backend>(self, runtime: &Runtime<D>, options: &Options) -> Outcome {
        let (mut tuning, mut choices) = (runtime.tuning().clone(), Vec::new());
        let bar = output::progress("tune", self.specs.len() as u64);
        for &spec in bar.wrap_iter(self.specs.iter()) {
            bar.set_message(summarise(&spec));
            choices.extend(tune(runtime, spec, &mut tuning)?.into_iter().map(|one| (spec, one)));
        }
        drop(bar);

        let info = runtime.device().info();
        if options.json {
            let emulated = info.kind == DeviceKind::Emulated;
            choices
                .iter()
                .for_each(|(spec, choice)| output::json(&to_json(spec, choice, emulated)));
        } else {
            output::line(describe(info) + "\n");
            let header = ["layer", "role", "candidates", "default", "chosen", "speedup"];
            output::table(&header, 2, choices.iter().map(|(spec, choice)| to_row(spec, choice)));
        }
        tuning.save(&self.out, runtime.device())?;
        output::note(format!("stored; use it with --tuning {}", self.out.display()));
        Ok(())
    }
}

fn to_json(spec: &Spec, choice: &Choice, emulated: bool) -> serde_json::Value {
    let tile = |tile: Tile| json!({ "rows": tile.rows, "keys": tile.keys });
    json!({
        "layer": summarise(spec),
        "role": role(choice),
        "candidates": choice.candidates,
        "default": tile(choice.default),
        "chosen": tile(choice.tile),
        "speedup": choice.speedup,
        "emulated": emulated,
    })
}

fn to_row(spec: &Spec, choice: &Choice) -> Vec<Cell> {
    let [default, chosen] =
        [choice.default, choice.tile].map(|tile| format!("{} x {}", tile.rows, tile.keys));
    let (candidates, speedup) = (choice.candidates.to_string(), format!("{:.2}x", choice.speedup));
    [summarise(spec), role(choice), candidates, default, chosen, speedup].map(Cell::new).into()
}

fn role(choice: &Choice) -> String {
    format!("{:?}", choice.role).to_lowercase()
}

fn summarise(spec: &Spec) -> String {
    let Spec { q_heads, kv_heads, head_dim, v_head_dim, dtype, k_dtype, .. } = *spec;
    let features = [
        (spec.softcap, "softcap"),
        (spec.sinks, "sinks"),
        (spec.alibi, "alibi"),
        (spec.mask, "mask"),
        (spec.bias, "bias"),
    ];
    let mut parts = vec![format!("{q_heads}/{kv_heads} heads of {head_dim}"), dtype.to_string()];
    parts.extend((v_head_dim != head_dim).then(|| format!("values of {v_head_dim}")));
    parts.extend((k_dtype != dtype).then(|| format!("{k_dtype} cache")));
    parts.extend(spec.page_size.map(|keys| format!("pages of {keys}")));
    parts.extend(features.into_iter().filter(|(on, _)| *on).map(|(_, name)| name.to_owned()));
    parts.join(", ")
}
