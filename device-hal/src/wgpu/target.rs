//! The adapters for which sources can be generated with no GPU.

use super::{
    device::Wgpu,
    limits::{Matrices, WgpuLimits},
};
use crate::{DeviceError, DeviceInfo, DeviceKind, target::Target};

/// An adapter that need not be present: sources can be generated for it, but nothing runs.
///
/// ```
/// # use heedful_hal::{Device, wgpu::WgpuTarget};
/// let radeon = WgpuTarget::new("rdna3")?;
/// assert_eq!(radeon.limits().matrices.map(|matrices| matrices.side), Some(16));
/// # Ok::<(), heedful_hal::DeviceError>(())
/// ```
pub type WgpuTarget = Target<Wgpu>;

impl WgpuTarget {
    /// The architecture with this name. There is one: `rdna3`, as Mesa's RADV describes it.
    pub fn new(name: &str) -> Result<Self, DeviceError> {
        if name != "rdna3" {
            let message = format!("the architecture is {name:?}, but wgpu knows only rdna3");
            return Err(DeviceError::Invalid(message));
        }
        let sizes = wgpu::Limits {
            max_compute_workgroup_storage_size: 64 << 10,
            max_compute_invocations_per_workgroup: 1024,
            max_compute_workgroup_size_x: 1024,
            ..wgpu::Limits::defaults()
        };
        let matrices = Some(Matrices { side: 16, subgroup_threads: 64 });
        let limits = WgpuLimits { matrices, ..WgpuLimits::of(Matrices::FEATURES, &sizes) };
        Ok(Self { info: DeviceInfo::new("wgpu", name, DeviceKind::Accelerator, "none"), limits })
    }

    /// Sets [`WgpuLimits::static_shapes`].
    #[must_use]
    pub fn static_shapes(mut self, static_shapes: bool) -> Self {
        self.limits.static_shapes = static_shapes;
        self
    }
}
