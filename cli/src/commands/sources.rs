//! `heedful sources`: writes the programs that a GPU would compile for some workloads.

// A build with no GPU keeps the command, to say what it lacks.
#![cfg_attr(not(any(feature = "cuda", feature = "wgpu")), expect(dead_code, unused_variables))]

use std::{
    collections::HashSet,
    fs,
    path::{Path, PathBuf},
};

use heedful::{Backend, Error};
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

pub fn run(args: Args, options: &Options) -> Outcome {
    let workloads =
        args.workloads.as_deref().map_or_else(|| Ok(Workload::standard()), Workload::read_all)?;
    device::check_flags(options)?;
    destination::check_folder(&args.out_dir)?;
    let (folder, is_static) = (&args.out_dir, options.static_shapes);
    match (options.device.family(), args.arch.as_deref()) {
        #[cfg(feature = "cuda")]
        ("cuda", Some(arch)) => {
            let Ok(sm) = arch.strip_prefix("sm_").unwrap_or(arch).parse() else {
                return refuse(format!("--arch is {arch:?}, but for cuda must be such as sm_90"));
            };
            let target = heedful::hal::cuda::CudaTarget::new(sm)?.static_shapes(is_static);
            write(target, &workloads, folder, options, |source| (source.text, "cu"))
        }
        #[cfg(feature = "cuda")]
        ("cuda", None) => {
            let gpu = device::open_cuda(options.device.index(), options).map_err(|failure| {
                Failure::new(failure.status, failure.message + ". With --arch, no GPU is needed")
            });
            write(gpu?, &workloads, folder, options, |source| (source.text, "cu"))
        }
        #[cfg(feature = "wgpu")]
        ("wgpu", None) => {
            let gpu = device::open_wgpu(options.device.index(), options)?;
            write(gpu, &workloads, folder, options, |source| (source.text(), "wgsl"))
        }
        #[cfg(feature = "wgpu")]
        ("wgpu", Some(arch)) => {
            let target = heedful::hal::wgpu::WgpuTarget::new(arch)?.static_shapes(is_static);
            write(target, &workloads, folder, options, |source| (source.text(), "wgsl"))
        }
        (family, _) => {
            // This says so if the build lacks the device.
            options.device.open(None, options)?;
            refuse(format!("{family} has no sources to write: give --device cuda or wgpu"))
        }
    }
}

/// Writes nothing unless every workload has programs. `as_file` gives one's text and its ending.
fn write<D: Backend>(
    device: D,
    workloads: &[Workload],
    folder: &Path,
    options: &Options,
    as_file: fn(D::Source) -> (String, &'static str),
) -> Outcome {
    let (runtime, mut programs) = (device::tuned(device, options)?, Vec::new());
    for workload in workloads {
        let name = &workload.name;
        let sources = runtime.sources(workload.spec(), &workload.shape());
        let sources =
            sources.map_err(|why| Failure::about(format_args!("workload {name:?}"), why))?;
        programs.extend(sources.into_iter().map(|(role, source)| (name, role, as_file(source))));
    }

    fs::create_dir_all(folder).map_err(|error| Error::file(folder, error))?;
    let (mut taken, mut rows) = (HashSet::new(), Vec::new());
    for (workload, role, (text, ending)) in programs {
        let role = format!("{role:?}").replace("Append", "append_").to_lowercase();
        let stem = destination::file_stem(&format!("{workload:.80}-{role}"), &mut taken);
        let path = folder.join(stem).with_extension(ending);
        heedful::write_atomically(&path, text.as_bytes())?;
        rows.push(
            json!({ "workload": workload, "role": role, "file": path.display().to_string() }),
        );
    }
    output::records(options.json, &["workload", "role", "file"], 3, &rows);
    Ok(())
}
