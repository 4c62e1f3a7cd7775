//! What programs may assume of a GPU, whether or not one is present.

use std::convert::Infallible;

use super::{CudaBuffer, CudaMemory, CudaSource};
use crate::{Device, DeviceError, DeviceInfo, DeviceKind, Launch, View, ViewMut};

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

/// What CUDA programs may assume.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub struct CudaLimits {
    /// The compute capability, as in `sm_90`.
    pub sm: u32,
    /// The most shared memory that a block may ask for.
    pub shared_bytes: usize,
    /// Whether a program should have its grid compiled in, as on hardware with static shapes.
    /// Otherwise one program serves every grid.
    pub static_shapes: bool,
}

/// A GPU that need not be present: sources can be generated for it, but nothing runs.
///
/// ```
/// # use heedful_hal::{Device, cuda::CudaTarget};
/// let hopper = CudaTarget::new(90)?;
/// assert_eq!(hopper.limits().shared_bytes, 227 << 10);
/// # Ok::<(), heedful_hal::DeviceError>(())
/// ```
#[derive(Debug, Clone)]
pub struct CudaTarget {
    info: DeviceInfo,
    limits: CudaLimits,
}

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

    fn refuse<T>(&self, action: &str) -> Result<T, DeviceError> {
        let name = &self.info.name;
        Err(DeviceError::Unsupported(format!("cannot {action}: {name} only describes a GPU")))
    }
}

impl Device for CudaTarget {
    type Source = CudaSource;
    type Program = Infallible;
    type Memory = CudaMemory;
    type Buffer = CudaBuffer;
    type Limits = CudaLimits;

    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    fn limits(&self) -> &CudaLimits {
        &self.limits
    }

    fn alloc(&self, _: usize) -> Result<CudaBuffer, DeviceError> {
        self.refuse("allocate")
    }

    fn write(&self, _: ViewMut<'_, CudaMemory>, _: &[u8]) -> Result<(), DeviceError> {
        self.refuse("write")
    }

    fn read(&self, _: View<'_, CudaMemory>, _: &mut [u8]) -> Result<(), DeviceError> {
        self.refuse("read")
    }

    fn compile(&self, _: &CudaSource) -> Result<Infallible, DeviceError> {
        self.refuse("compile")
    }

    unsafe fn launch(
        &self,
        program: &Infallible,
        _: Launch<'_, '_, CudaMemory>,
    ) -> Result<(), DeviceError> {
        match *program {}
    }

    fn sync(&self) -> Result<(), DeviceError> {
        Ok(())
    }
}
