//! Turns `--device` into a type. This is the only place that lists the devices.

#[cfg(feature = "cuda")]
mod cuda;
#[cfg(feature = "wgpu")]
mod wgpu;

use std::{fmt, str::FromStr};

use heedful::{Backend, Cpu, Runtime};

use crate::{
    Options, commands,
    failure::{Failure, Outcome, Status},
};

pub const FAMILIES: [&str; 3] = ["cpu", "wgpu", "cuda"];

/// Work that can be done on any device.
pub trait Task {
    fn run<D: Backend>(self, runtime: &Runtime<D>, options: &Options) -> Outcome;
}

#[derive(Debug, Clone, Copy)]
pub struct DeviceName {
    pub family: &'static str,
    pub index: usize,
}

/// Opens the device that `--device` names, and runs `task` on it.
pub fn dispatch(task: impl Task, options: &Options) -> Outcome {
    dispatch_to(options.device, task, options)
}

pub fn dispatch_to(name: DeviceName, task: impl Task, options: &Options) -> Outcome {
    let missing = |message: String| Err(Failure::new(Status::Unavailable, message));
    match (name.family, name.index) {
        ("cpu", 0) => start(open_cpu(options)?, task, options),
        ("cpu", _) => missing(format!("the device is {name}, but there is only cpu:0")),
        #[cfg(feature = "wgpu")]
        ("wgpu", index) => wgpu::dispatch(index, task, options),
        #[cfg(feature = "cuda")]
        ("cuda", index) => cuda::dispatch(index, task, options),
        (family, _) => {
            missing(format!("this build lacks {family}: rebuild with --features {family}"))
        }
    }
}

fn start<D: Backend>(device: D, task: impl Task, options: &Options) -> Outcome {
    let mut runtime = Runtime::new(device);
    if let Some(path) = &options.tuning {
        runtime = commands::tune::apply(&runtime, path)?;
    }
    task.run(&runtime, options)
}

fn open_cpu(options: &Options) -> Outcome<Cpu> {
    let mut cpu = Cpu::builder();
    if let Some(threads) = options.threads {
        cpu = cpu.threads(threads.into());
    }
    if let Some(simd) = options.simd {
        cpu = cpu.simd(simd);
    }
    Ok(cpu.build()?)
}

impl FromStr for DeviceName {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let (family, index) = text.split_once(':').unwrap_or((text, "0"));
        let family = FAMILIES.into_iter().find(|known| known.eq_ignore_ascii_case(family));
        let name = family.zip(index.parse().ok()).map(|(family, index)| Self { family, index });
        name.ok_or("must be cpu, wgpu or cuda, with an optional index as in cuda:1")
    }
}

impl fmt::Display for DeviceName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.index {
            0 => write!(f, "{}", self.family),
            index => write!(f, "{}:{index}", self.family),
        }
    }
}
