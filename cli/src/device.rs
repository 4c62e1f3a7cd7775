//! Opens the device that `--device` names: one of Heedful's own, or a port's.

use std::fmt;

use heedful::{
    Backend, Cpu, Runtime,
    dynamic::{self, AnyDevice, Family},
    hal::{DeviceInfo, DeviceKind},
    tuning::Tuning,
};

use crate::{
    Options,
    failure::{Failure, Outcome, Status},
};

/// A device from outside Heedful.
pub struct Port {
    pub name: &'static str,
    open: Box<dyn Fn(usize) -> heedful::Result<AnyDevice>>,
}

impl Port {
    pub fn new<D: Backend>(
        name: &'static str,
        open: impl Fn(usize) -> heedful::Result<D> + 'static,
    ) -> Self {
        Self { name, open: Box::new(move |index| open(index).map(AnyDevice::new)) }
    }
}

#[derive(Debug, Clone, Copy)]
pub struct DeviceName {
    pub family: &'static str,
    pub index: usize,
}

/// The runtime that the common options ask for.
pub fn open(options: &Options) -> Outcome<Runtime<AnyDevice>> {
    if options.static_shapes && !["cuda", "wgpu"].contains(&options.device.family) {
        let message =
            format!("--static-shapes is for cuda and wgpu, but the device is {}", options.device);
        return Err(Failure::new(Status::Unavailable, message));
    }
    tuned(options.device.open(options)?, options)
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

/// The names that `--device` takes.
pub fn families(port: Option<&'static str>) -> impl Iterator<Item = &'static str> {
    port.into_iter().chain(Family::ALL.iter().map(|family| family.name()))
}

/// The hardware and threads that a timing depends on. Baselines keep it.
pub fn machine(info: &DeviceInfo) -> String {
    match (info.kind, detail(info, "threads")) {
        (DeviceKind::Emulated, _) => format!("{}, emulated in software: not GPU speed", info.name),
        (_, Some("1")) => format!("{}, {}, 1 thread", info.name, info.driver),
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

fn detail<'a>(info: &'a DeviceInfo, wanted: &str) -> Option<&'a str> {
    info.details.iter().find(|(name, _)| name == wanted).map(|(_, value)| value.as_str())
}

impl DeviceName {
    pub fn parser(port: Option<&'static str>) -> impl Fn(&str) -> Result<Self, String> + Clone {
        move |text| {
            let (family, index) = text.split_once(':').unwrap_or((text, "0"));
            let family = families(port).find(|known| known.eq_ignore_ascii_case(family));
            let name = family.zip(index.parse().ok()).map(|(family, index)| Self { family, index });
            name.ok_or_else(|| {
                let port = port.map(|name| format!("{name}, ")).unwrap_or_default();
                format!("must be {port}cpu, wgpu or cuda, with an optional index as in cuda:1")
            })
        }
    }

    pub fn open(self, options: &Options) -> Outcome<AnyDevice> {
        if let Some(port) = options.port.as_ref().filter(|port| port.name == self.family) {
            return Ok((port.open)(self.index)?);
        }
        let mut cpu = Cpu::builder();
        if let Some(threads) = options.threads {
            cpu = cpu.threads(threads.into());
        }
        if let Some(simd) = options.simd {
            cpu = cpu.simd(simd);
        }
        if let Some(products) = options.products {
            cpu = cpu.products(products);
        }
        match self.family {
            #[cfg(feature = "cuda")]
            "cuda" => open_cuda(self.index, options).map(AnyDevice::new),
            #[cfg(feature = "wgpu")]
            "wgpu" => open_wgpu(self.index, options).map(AnyDevice::new),
            _ => Ok(self.to_string().parse::<dynamic::DeviceName>()?.open(cpu)?),
        }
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
