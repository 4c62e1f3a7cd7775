//! The wgpu device: WGSL programs on any Vulkan, Metal or DirectX 12 adapter.
//!
//! Only [`v31`] names wgpu's own types, so that a later version of wgpu can stand beside it.

mod builder;
mod driver_check;
mod faults;
mod limits;
mod memory;
mod program;
mod transfer;
pub mod v31;

use std::fmt;

pub use builder::WgpuBuilder;
use faults::Faults;
pub use limits::WgpuLimits;
pub use memory::{Binding, WgpuMemory};
use program::Launcher;
pub use program::{WgpuProgram, WgslSource};

use crate::{Device, DeviceError, DeviceInfo, DeviceKind, Launch, View, ViewMut};

/// A GPU behind wgpu. Each launch is one submission to its queue.
pub struct Wgpu {
    info: DeviceInfo,
    gpu: Gpu,
    launcher: Launcher,
    /// Writes part of a word, which a queue cannot.
    patch: WgpuProgram,
}

/// The handles that every part of the device works with.
struct Gpu {
    device: wgpu::Device,
    queue: wgpu::Queue,
    limits: WgpuLimits,
    faults: Faults,
}

impl Wgpu {
    /// The best adapter, with every useful feature and the highest limits that it has.
    pub fn new() -> Result<Self, DeviceError> {
        Self::builder().build()
    }

    /// Chooses an adapter, or holds it to fewer features or lower limits.
    pub fn builder() -> WgpuBuilder {
        WgpuBuilder::default()
    }

    fn start(
        device: wgpu::Device,
        queue: wgpu::Queue,
        faults: Faults,
    ) -> Result<Self, DeviceError> {
        let limits = WgpuLimits::of(&device);
        let info = describe(&device.adapter_info(), &limits);
        let gpu = Gpu { device, queue, limits, faults };
        let launcher = Launcher::new(&gpu)?;
        let patch = WgpuProgram::new(&gpu, &transfer::patch_source())?;
        Ok(Self { info, gpu, launcher, patch })
    }
}

fn describe(adapter: &wgpu::AdapterInfo, limits: &WgpuLimits) -> DeviceInfo {
    let kind = match adapter.device_type {
        wgpu::DeviceType::Cpu => DeviceKind::Emulated,
        _ => DeviceKind::Accelerator,
    };
    let driver = format!("{} {} on {}", adapter.driver, adapter.driver_info, adapter.backend);
    let subgroups = match (adapter.subgroup_min_size, adapter.subgroup_max_size) {
        _ if !limits.subgroups => "no".to_owned(),
        (least, most) if least == most => least.to_string(),
        (least, most) => format!("{least} to {most}"),
    };
    DeviceInfo::new("wgpu", &adapter.name, kind, driver.trim())
        .with_detail("driver", driver.trim())
        .with_detail("subgroups", subgroups)
        .with_detail("f16", if limits.f16 { "yes" } else { "no" })
        .with_detail("workgroup_bytes", limits.workgroup_bytes)
        .with_detail("binding_bytes", limits.binding_bytes)
}

impl Device for Wgpu {
    type Source = WgslSource;
    type Program = WgpuProgram;
    type Memory = WgpuMemory;
    type Buffer = Box<WgpuMemory>;
    type Limits = WgpuLimits;

    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    fn limits(&self) -> &WgpuLimits {
        &self.gpu.limits
    }

    fn alloc(&self, bytes: usize) -> Result<Box<WgpuMemory>, DeviceError> {
        WgpuMemory::zeroed(&self.gpu, bytes).map(Box::new)
    }

    fn write(&self, target: ViewMut<'_, WgpuMemory>, data: &[u8]) -> Result<(), DeviceError> {
        transfer::write(self, target, data)
    }

    fn read(&self, source: View<'_, WgpuMemory>, data: &mut [u8]) -> Result<(), DeviceError> {
        transfer::read(&self.gpu, source, data)
    }

    fn compile(&self, source: &WgslSource) -> Result<WgpuProgram, DeviceError> {
        let program = WgpuProgram::new(&self.gpu, source)?;
        // Some drivers put off their own compile until a program is first dispatched.
        self.launcher.rehearse(&self.gpu, &program)?;
        self.sync()?;
        Ok(program)
    }

    unsafe fn launch(
        &self,
        program: &WgpuProgram,
        launch: Launch<'_, '_, WgpuMemory>,
    ) -> Result<(), DeviceError> {
        self.launcher.launch(&self.gpu, program, launch)
    }

    fn sync(&self) -> Result<(), DeviceError> {
        // Waiting on a lost device succeeds, but reading from one does not.
        transfer::read(&self.gpu, self.launcher.spare_word(), &mut [0; 4])
    }
}

impl fmt::Debug for Wgpu {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut wgpu = f.debug_struct("Wgpu");
        wgpu.field("name", &self.info.name).field("limits", &self.gpu.limits).finish()
    }
}
