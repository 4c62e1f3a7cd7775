//! The device itself.

use std::fmt;

use super::{
    copy,
    dispatch::Dispatch,
    driver_check,
    gpu::{Faults, Gpu},
    limits::WgpuLimits,
    memory::WgpuMemory,
    program::{self, WgpuProgram, WgslSource},
    recorded::Recorded,
    submit::Submitter,
    transfer,
};
use crate::{Device, DeviceError, DeviceInfo, DeviceKind, Handover, Launch, View, ViewMut};

/// A GPU behind wgpu.
///
/// Launches reach its queue in batches, as their [`Handover`] allows, or as one
/// batch within [`in_one_submit`](Self::in_one_submit).
pub struct Wgpu {
    info: DeviceInfo,
    pub(super) gpu: Gpu,
    pub(super) submitter: Submitter,
    pub(super) recorded: Recorded,
    /// Writes part of a word, which a queue cannot.
    patch: WgpuProgram,
    /// Copies bytes at any alignment, which a queue cannot either.
    copy: WgpuProgram,
}

impl Wgpu {
    /// Runs `work`, and then gives the queue all that this thread launched in it as one submit.
    ///
    /// Plan first: a copy to or from the host, a compile or a wait within `work` is an error, and
    /// so is a second recording. [`v31::record`](super::v31::record) mixes launches with your own commands instead.
    ///
    /// ```no_run
    /// # use heedful_hal::{DeviceError, wgpu::Wgpu};
    /// # fn run_layer(_: usize) -> Result<(), DeviceError> { Ok(()) }
    /// let device = Wgpu::new()?;
    /// device.in_one_submit(|| (0..32).try_for_each(run_layer))?;
    /// # Ok::<(), DeviceError>(())
    /// ```
    pub fn in_one_submit<T, E: From<DeviceError>>(
        &self,
        work: impl FnOnce() -> Result<T, E>,
    ) -> Result<T, E> {
        let (result, dispatches) = self.submitter.record(work)?;
        self.submitter.push(&self.gpu, dispatches, Handover::Now)?;
        result
    }

    /// How many batches of launches have been submitted to the queue.
    pub fn submits(&self) -> u64 {
        self.submitter.submits()
    }

    /// `limits` may claim more than the driver then proves.
    pub(super) fn start(
        device: wgpu::Device,
        queue: wgpu::Queue,
        faults: Faults,
        limits: WgpuLimits,
    ) -> Result<Self, DeviceError> {
        let params_layout = program::bind_group_layout(&device, [wgpu::BufferBindingType::Uniform]);
        let mut gpu = Gpu { device, queue, limits, faults, params_layout };
        let submitter = Submitter::new(&gpu)?;
        gpu.limits = driver_check::proven_limits(&gpu, &submitter)?;
        Ok(Self {
            info: describe(&gpu.device.adapter_info(), &gpu.limits),
            patch: WgpuProgram::new(&gpu, &transfer::patch_source())?,
            copy: WgpuProgram::new(&gpu, &copy::source())?,
            recorded: Recorded::default(),
            gpu,
            submitter,
        })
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
    let matrices = limits.matrices.map_or("no".into(), |kind| format!("{0} x {0}", kind.side));
    DeviceInfo::new("wgpu", &adapter.name, kind, driver.trim())
        .with_detail("driver", driver.trim())
        .with_detail("subgroups", subgroups)
        .with_detail("f16", if limits.f16 { "yes" } else { "no" })
        .with_detail("matrices", matrices)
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
        self.submitter.flush(&self.gpu, "a copy from the host")?;
        self.recorded.check_write(target.as_view())?;
        transfer::write(&self.gpu, &self.submitter, &self.patch, target, data)
    }

    fn read(&self, source: View<'_, WgpuMemory>, data: &mut [u8]) -> Result<(), DeviceError> {
        self.submitter.flush(&self.gpu, "a copy to the host")?;
        transfer::read(&self.gpu, source, data)
    }

    fn copy_within(
        &self,
        memory: ViewMut<'_, WgpuMemory>,
        bytes: usize,
        copies: &[(usize, usize)],
    ) -> Result<(), DeviceError> {
        copy::within(&self.gpu, &self.submitter, &self.copy, memory, bytes, copies)
    }

    fn compile(&self, source: &WgslSource) -> Result<WgpuProgram, DeviceError> {
        self.submitter.flush(&self.gpu, "a compile")?;
        let program = WgpuProgram::new(&self.gpu, source)?;
        // Some drivers put off their own compile until a program is first dispatched.
        let rehearsal = Dispatch::on_zeros(&self.gpu, &self.submitter.spares, &program)?;
        self.submitter.push(&self.gpu, rehearsal, Handover::WithNext)?;
        self.sync()?;
        Ok(program)
    }

    unsafe fn launch(
        &self,
        program: &WgpuProgram,
        launch: Launch<'_, '_, WgpuMemory>,
    ) -> Result<(), DeviceError> {
        self.submitter.launch(&self.gpu, program, launch)
    }

    fn sync(&self) -> Result<(), DeviceError> {
        self.submitter.flush(&self.gpu, "a wait")?;
        // Waiting on a lost device succeeds, but reading from one does not.
        transfer::read(&self.gpu, self.submitter.spares.word(), &mut [0; 4])
    }
}

impl fmt::Debug for Wgpu {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut wgpu = f.debug_struct("Wgpu");
        wgpu.field("name", &self.info.name).field("limits", &self.gpu.limits).finish()
    }
}
