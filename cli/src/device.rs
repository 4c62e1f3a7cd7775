//! Opens the device that `--device` names: one of Heedful's own, or a port's.

use std::fmt;

use heedful::{
    Backend, Cpu, Runtime,
    dynamic::{AnyDevice, DeviceName},
    hal::{DeviceInfo, DeviceKind, cpu::CpuBuilder},
    tuning::Tuning,
};

use crate::{
    Options,
    failure::{Failure, Outcome, Status, refuse},
};

/// A device from outside Heedful.
pub struct Port {
    pub name: &'static str,
    pub open: Box<dyn Fn(usize) -> heedful::Result<AnyDevice>>,
}

/// What `--device` names.
#[derive(Debug, Clone, Copy)]
pub enum Target {
    Own(DeviceName),
    Port { name: &'static str, index: usize },
}

/// The runtime that the common options ask for.
pub fn open(options: &Options) -> Outcome<Runtime<AnyDevice>> {
    open_on(options.threads.first().copied(), options)
}

pub fn open_on(threads: Option<u16>, options: &Options) -> Outcome<Runtime<AnyDevice>> {
    check_flags(options)?;
    tuned(options.device.open(threads, options)?, options)
}

/// Refuses a flag that the device would ignore. The variables are for whenever a CPU is used.
pub fn check_flags(options: &Options) -> Outcome {
    let (device, family) = (options.device, options.device.family());
    let given = ["simd", "products"].into_iter().find(|flag| options.is_given(flag));
    if let Some(flag) = given.filter(|_| family != "cpu") {
        return refuse(format!("--{flag} is for cpu, but the device is {device}"));
    }
    if options.static_shapes && !["cuda", "wgpu"].contains(&family) {
        let message = format!("--static-shapes is for cuda and wgpu, but the device is {device}");
        return Err(Failure::new(Status::Unavailable, message));
    }
    Ok(())
}

/// A runtime on `device`, with the tiles of `--tuning`.
pub fn tuned<D: Backend>(device: D, options: &Options) -> Outcome<Runtime<D>> {
    let tuning = options.tuning.as_ref().map(|path| Tuning::load(path, &device)).transpose()?;
    Ok(Runtime::new(device).with_tuning(tuning.unwrap_or_default()))
}

#[cfg(feature = "cuda")]
pub fn open_cuda(index: usize, options: &Options) -> Outcome<heedful::hal::cuda::Cuda> {
    let builder = heedful::hal::cuda::Cuda::builder().index(index);
    Ok(builder.static_shapes(options.static_shapes).build()?)
}

#[cfg(feature = "wgpu")]
pub fn open_wgpu(index: usize, options: &Options) -> Outcome<heedful::hal::wgpu::Wgpu> {
    let builder = heedful::hal::wgpu::Wgpu::builder().adapter(index).with_env()?;
    Ok(builder.static_shapes(options.static_shapes).build()?)
}

/// The hardware and threads that a timing depends on. Baselines keep it.
pub fn machine(info: &DeviceInfo) -> String {
    match (info.kind, threads(info)) {
        (DeviceKind::Emulated, _) => format!("{}, emulated in software: not GPU speed", info.name),
        (_, Some(1)) => format!("{}, {}, 1 thread", info.name, info.driver),
        (_, Some(count)) => format!("{}, {}, {count} threads", info.name, info.driver),
        (_, None) => format!("{}, {}", info.name, info.driver),
    }
}

/// All that a result depends on, in one line.
pub fn describe(info: &DeviceInfo) -> String {
    machine(info) + &products(info).map(|name| format!(", {name} products")).unwrap_or_default()
}

/// What a CPU multiplies in, wherever the inputs suit it.
pub fn products(info: &DeviceInfo) -> Option<&str> {
    detail(info, "products")
}

pub fn threads(info: &DeviceInfo) -> Option<usize> {
    detail(info, "threads")?.parse().ok()
}

fn detail<'a>(info: &'a DeviceInfo, wanted: &str) -> Option<&'a str> {
    info.details.iter().find(|(name, _)| name == wanted).map(|(_, value)| value.as_str())
}

impl Target {
    pub fn parser(port: Option<&'static str>) -> impl Fn(&str) -> Result<Self, String> + Clone {
        move |text| {
            let (family, index) = text.split_once(':').unwrap_or((text, "0"));
            match port.filter(|name| name.eq_ignore_ascii_case(family)).zip(index.parse().ok()) {
                Some((name, index)) => Ok(Self::Port { name, index }),
                None => text.parse().map(Self::Own).map_err(|error: heedful::Error| {
                    error.to_string() + &port.map(|name| format!(", or {name}")).unwrap_or_default()
                }),
            }
        }
    }

    pub fn family(self) -> &'static str {
        match self {
            Self::Own(name) => name.family.name(),
            Self::Port { name, .. } => name,
        }
    }

    #[cfg(any(feature = "cuda", feature = "wgpu"))]
    pub fn index(self) -> usize {
        let (Self::Own(DeviceName { index, .. }) | Self::Port { index, .. }) = self;
        index
    }

    pub fn open(self, threads: Option<u16>, options: &Options) -> Outcome<AnyDevice> {
        let cpu = threads.into_iter().fold(Cpu::builder(), |cpu, count| cpu.threads(count.into()));
        let cpu = options.simd.into_iter().fold(cpu, CpuBuilder::simd);
        let cpu = options.products.into_iter().fold(cpu, CpuBuilder::products);
        match self {
            Self::Port { index, .. } => {
                Ok((options.port.as_ref().expect("only a port's name parses as one").open)(index)?)
            }
            #[cfg(feature = "cuda")]
            _ if self.family() == "cuda" => open_cuda(self.index(), options).map(AnyDevice::new),
            #[cfg(feature = "wgpu")]
            _ if self.family() == "wgpu" => open_wgpu(self.index(), options).map(AnyDevice::new),
            Self::Own(name) => Ok(name.open(cpu)?),
        }
    }
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Own(name) => name.fmt(f),
            Self::Port { name, index: 0 } => f.write_str(name),
            Self::Port { name, index } => write!(f, "{name}:{index}"),
        }
    }
}
