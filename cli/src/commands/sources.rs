//! `heedful sources`: writes the programs that a GPU would compile for some workloads.

// A build with no GPU keeps the command, to say what it lacks.
#![cfg_attr(not(any(feature = "cuda", feature = "wgpu")), expect(dead_code, unused_variables))]

use std::{collections::HashSet, fs, path::PathBuf};

use comfy_table::Cell;
use heedful::{Backend, Error, backend::Role};
use heedful_benches::speed::Workload;
use serde_json::json;

use crate::{
    Options, destination, device,
    failure::{Failure, Outcome, refuse},
    output,
};

#[derive(clap::Args)]
pub struct Args {
    /// A JSON list of workloads [default: the built-in ones]
    #[arg(value_name = "WORKLOADS.json")]
    workloads: Option<PathBuf>,
    /// Write the programs in this folder
    #[arg(long, value_name = "DIR")]
    out_dir: PathBuf,
    /// The architecture, such as sm_90 for cuda or rdna3 for wgpu. With it, no GPU is needed
    /// [default: the GPU's own]
    #[arg(long)]
    arch: Option<String>,
}

struct Program<'a> {
    workload: &'a str,
    role: Role,
    text: String,
}

pub fn run(args: Args, options: &Options) -> Outcome {
    let workloads =
        args.workloads.as_deref().map_or_else(|| Ok(Workload::standard()), Workload::read_all)?;
    device::check_flags(options)?;
    destination::check_folder(&args.out_dir)?;
    let (programs, ending) = generate(&workloads, args.arch.as_deref(), options)?;

    fs::create_dir_all(&args.out_dir).map_err(|error| Error::file(&args.out_dir, error))?;
    let (mut taken, mut rows) = (HashSet::new(), Vec::new());
    for Program { workload, role, text } in programs {
        let role = role_name(role);
        let path = args.out_dir.join(format!(
            "{}.{ending}",
            destination::file_stem(&format!("{workload:.80}-{role}"), &mut taken)
        ));
        heedful::write_atomically(&path, text.as_bytes())?;
        let file = path.display().to_string();
        match options.json {
            true => output::json(&json!({ "workload": workload, "role": role, "file": file })),
            false => rows.push([workload, &role, &file].map(Cell::new).into()),
        }
    }
    if !options.json {
        output::table(&["workload", "role", "file"], 3, rows);
    }
    Ok(())
}

/// The programs, and the ending of their files.
fn generate<'a>(
    workloads: &'a [Workload],
    arch: Option<&str>,
    options: &Options,
) -> Outcome<(Vec<Program<'a>>, &'static str)> {
    match (options.device.family(), arch) {
        #[cfg(feature = "cuda")]
        ("cuda", Some(arch)) => {
            let Ok(sm) = arch.strip_prefix("sm_").unwrap_or(arch).parse() else {
                return refuse(format!("--arch is {arch:?}, but for cuda must be such as sm_90"));
            };
            let target =
                heedful::hal::cuda::CudaTarget::new(sm)?.static_shapes(options.static_shapes);
            Ok((programs(target, workloads, options, |source| source.text)?, "cu"))
        }
        #[cfg(feature = "cuda")]
        ("cuda", None) => {
            let gpu = device::open_cuda(options.device.index(), options).map_err(|failure| {
                Failure::new(failure.status, failure.message + ". With --arch, no GPU is needed")
            });
            Ok((programs(gpu?, workloads, options, |source| source.text)?, "cu"))
        }
        #[cfg(feature = "wgpu")]
        ("wgpu", None) => {
            let gpu = device::open_wgpu(options.device.index(), options)?;
            Ok((programs(gpu, workloads, options, |source| source.text())?, "wgsl"))
        }
        #[cfg(feature = "wgpu")]
        ("wgpu", Some(arch)) => {
            let target =
                heedful::hal::wgpu::WgpuTarget::new(arch)?.static_shapes(options.static_shapes);
            Ok((programs(target, workloads, options, |source| source.text())?, "wgsl"))
        }
        (family, _) => {
            // This says so if the build lacks the device.
            options.device.open(None, options)?;
            refuse(format!("{family} has no sources to write: give --device cuda or wgpu"))
        }
    }
}

fn programs<'a, D: Backend>(
    device: D,
    workloads: &'a [Workload],
    options: &Options,
    text: fn(D::Source) -> String,
) -> Outcome<Vec<Program<'a>>> {
    let (runtime, mut programs) = (device::tuned(device, options)?, Vec::new());
    for workload in workloads {
        let name = workload.name();
        let sources = runtime
            .sources(workload.spec(), &workload.shape())
            .map_err(|error| Failure::about(format_args!("workload {name:?}"), error));
        let program = |(role, source)| Program { workload: name, role, text: text(source) };
        programs.extend(sources?.into_iter().map(program));
    }
    Ok(programs)
}

fn role_name(role: Role) -> String {
    format!("{role:?}").replace("Append", "append_").to_lowercase()
}
