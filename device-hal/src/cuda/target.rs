//! The NVIDIA architectures for which sources can be generated with no GPU.

use super::{device::Cuda, limits::CudaLimits};
use crate::{DeviceError, DeviceInfo, DeviceKind, target::Target};

/// Each architecture's most shared memory for a block in KiB, from the CUDA programming guide.
const ARCHITECTURES: [(u32, usize); 10] = [
    (80, 163),
    (86, 99),
    (87, 163),
    (89, 99),
    (90, 227),
    (100, 227),
    (103, 227),
    (110, 227),
    (120, 99),
    (121, 99),
];

/// A GPU that need not be present: sources can be generated for it, but nothing runs.
///
/// ```
/// # use heedful_hal::{Device, cuda::CudaTarget};
/// let hopper = CudaTarget::new(90)?;
/// assert_eq!(hopper.limits().shared_bytes, 227 << 10);
/// # Ok::<(), heedful_hal::DeviceError>(())
/// ```
pub type CudaTarget = Target<Cuda>;

impl CudaTarget {
    /// The architecture `sm`, such as 90 for an H100. One that is unknown or too old is an error.
    pub fn new(sm: u32) -> Result<Self, DeviceError> {
        let Some(&(_, kib)) = ARCHITECTURES.iter().find(|&&(known, _)| known == sm) else {
            let known = ARCHITECTURES.map(|(sm, _)| format!("sm_{sm}")).join(", ");
            let message = format!("the architecture is sm_{sm}, but must be one of {known}");
            return Err(DeviceError::Invalid(message));
        };
        let info = DeviceInfo::new("cuda", &format!("sm_{sm}"), DeviceKind::Accelerator, "none");
        Ok(Self { info, limits: CudaLimits { sm, shared_bytes: kib << 10, static_shapes: false } })
    }

    /// Sets [`CudaLimits::static_shapes`].
    #[must_use]
    pub fn static_shapes(mut self, static_shapes: bool) -> Self {
        self.limits.static_shapes = static_shapes;
        self
    }
}
