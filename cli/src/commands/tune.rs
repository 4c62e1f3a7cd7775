//! `heedful tune`, which times a device's tiles and stores the best.

use std::{collections::BTreeSet, path::PathBuf};

use heedful::{
    AnySpec, Attention, Device, KvTypes, Spec,
    hal::{DeviceInfo, DeviceKind},
    tuning::Tuning,
};
use heedful_benches::speed::{Choice, Workload, tune};
use serde_json::json;

use crate::{
    Options, destination, device,
    failure::{Outcome, refuse},
    model, output,
};

#[derive(clap::Args)]
pub struct Args {
    /// Tune for the layers of these workloads [default: the built-in ones]
    #[arg(long, value_name = "WORKLOADS.json", conflicts_with = "model")]
    workloads: Option<PathBuf>,
    /// Add the result to this file, with the entries of --tuning
    #[arg(long, value_name = "FILE", default_value = "heedful-tuning.json")]
    out: PathBuf,
    #[command(flatten)]
    served: model::Only,
}

pub fn run(args: Args, options: &Options) -> Outcome {
    let specs = specs(&args)?;
    destination::check(&[&Some(args.out.clone())], &[&args.served.args.model, &args.workloads])?;
    Tuning::check_path(&args.out)?;
    let runtime = device::open(options)?;
    let (mut tuning, mut choices) = (runtime.tuning().clone(), Vec::new());
    // A layer that the device cannot serve is found before any other is timed.
    for &spec in &specs {
        Attention::new(&runtime, spec)?;
    }
    let bar = output::progress("tune", specs.len() as u64);
    for &spec in bar.wrap_iter(specs.iter()) {
        bar.set_message(summarise(&spec));
        choices.extend(tune(&runtime, spec, &mut tuning)?.into_iter().map(|one| (spec, one)));
    }
    drop(bar);

    let info = runtime.device().info();
    if options.json {
        choices.iter().for_each(|(spec, choice)| output::json(&to_json(spec, choice, info)));
    } else {
        output::line(device::describe(info) + "\n");
        let header = ["layer", "role", "candidates", "default", "chosen", "speedup"];
        output::table(&header, 2, choices.iter().map(|(spec, choice)| to_row(spec, choice)));
    }
    tuning.save(&args.out, runtime.device())?;
    output::note(format!("stored; use it with --tuning {}", args.out.display()));
    Ok(())
}

fn specs(args: &Args) -> Outcome<BTreeSet<Spec>> {
    let specs: Vec<_> = match (args.served.read()?, &args.workloads) {
        (Some(model), _) => model.specs().collect(),
        (_, Some(path)) => Workload::read_all(path)?.iter().map(Workload::spec).collect(),
        (None, None) => Workload::standard().iter().map(Workload::spec).collect(),
    };
    let tiled = |spec| if let AnySpec::Attention(spec) = spec { Some(spec) } else { None };
    let specs = BTreeSet::from_iter(specs.into_iter().filter_map(tiled));
    if specs.is_empty() {
        return refuse("no workload is of softmax attention, which alone has tiles to choose");
    }
    Ok(specs)
}

fn to_json(spec: &Spec, choice: &Choice, info: &DeviceInfo) -> serde_json::Value {
    json!({
        "layer": summarise(spec),
        "role": role(choice),
        "candidates": choice.candidates,
        "default": choice.default,
        "chosen": choice.tile,
        "speedup": choice.speedup,
        "emulated": info.kind == DeviceKind::Emulated,
        "products": device::products(info),
    })
}

fn to_row(spec: &Spec, choice: &Choice) -> [String; 6] {
    let [default, chosen] =
        [choice.default, choice.tile].map(|tile| format!("{} x {}", tile.rows, tile.keys));
    let (candidates, speedup) = (choice.candidates.to_string(), format!("{:.2}x", choice.speedup));
    [summarise(spec), role(choice), candidates, default, chosen, speedup]
}

fn role(choice: &Choice) -> String {
    format!("{:?}", choice.role).to_lowercase()
}

/// The heads and types, and then every other field that a plain spec does not have.
fn summarise(spec: &Spec) -> String {
    let (Spec { q_heads, kv_heads, head_dim, dtype, .. }, types) = (*spec, KvTypes::of(spec));
    let mut parts = vec![format!("{q_heads}/{kv_heads} heads of {head_dim}"), dtype.to_string()];
    parts.extend((types.to_string() != dtype.name()).then(|| format!("{types} cache")));
    let (own, plain) =
        (json!(spec), json!(types.apply(Spec::new(q_heads, kv_heads, head_dim, dtype))));
    let others =
        own.as_object().into_iter().flatten().filter(|(name, value)| plain[name] != **value);
    parts.extend(others.map(|(name, value)| match value.as_bool() {
        Some(true) => name.clone(),
        _ => format!("{name} {}", value.to_string().replace('"', "")),
    }));
    parts.join(", ")
}
