//! Opening a CUDA device.

use std::{ffi::c_void, path::PathBuf, sync::Arc};

use super::{
    compiler::Compiler,
    device::Cuda,
    disk_cache::{self, DiskCache},
    driver::{self, Gpu},
    limits::CudaLimits,
    nvrtc,
    queue::Queue,
    sys::Attribute,
};
use crate::{DeviceError, DeviceInfo, DeviceKind};

/// The first architecture with `cp.async` and bf16 tensor cores.
const OLDEST_SM: u32 = 80;
const DEFAULT_CACHE_BYTES: u64 = 512 << 20;

impl Cuda {
    /// The first GPU, with a stream of its own.
    pub fn new() -> Result<Self, DeviceError> {
        Self::builder().build()
    }

    /// Chooses a GPU, borrows a stream, or places the disk cache.
    pub fn builder() -> CudaBuilder {
        CudaBuilder::default()
    }
}

/// Options for a [`Cuda`].
#[derive(Debug)]
#[must_use]
pub struct CudaBuilder {
    target: Target,
    cache_dir: Option<PathBuf>,
    cache_bytes: u64,
    nvrtc_dirs: Vec<PathBuf>,
    static_shapes: bool,
}

#[derive(Debug)]
enum Target {
    Index(usize),
    Borrowed { context: *mut c_void, stream: *mut c_void },
}

impl Default for CudaBuilder {
    fn default() -> Self {
        let cache_dir = disk_cache::default_dir();
        Self {
            target: Target::Index(0),
            cache_dir,
            cache_bytes: DEFAULT_CACHE_BYTES,
            nvrtc_dirs: Vec::new(),
            static_shapes: false,
        }
    }
}

impl CudaBuilder {
    /// Opens this GPU, in its primary context and with a new stream. The default is 0.
    pub fn index(self, index: usize) -> Self {
        Self { target: Target::Index(index), ..self }
    }

    /// Works on the caller's `CUstream` in the caller's `CUcontext`, and destroys neither.
    ///
    /// A null `stream` is the context's default stream.
    ///
    /// # Safety
    ///
    /// `stream` must belong to `context`, and both must outlive the device and all its buffers,
    /// programs and graphs. With the per-thread default stream, those must stay on one thread.
    pub unsafe fn borrow_stream(self, context: *mut c_void, stream: *mut c_void) -> Self {
        Self { target: Target::Borrowed { context, stream }, ..self }
    }

    /// Keeps compiled programs in this folder, which processes may share.
    ///
    /// The default is `cuda` in `$HEEDFUL_CACHE_DIR`, or else `heedful/cuda` in the user's cache
    /// folder. What it holds is run, so only those whom you trust should be able to write to it.
    pub fn cache_dir(self, dir: impl Into<PathBuf>) -> Self {
        Self { cache_dir: Some(dir.into()), ..self }
    }

    /// Caps the disk cache, whose least recently used programs go first. The default is 512 MiB,
    /// and 0 turns the cache off.
    pub fn cache_bytes(self, cache_bytes: u64) -> Self {
        Self { cache_bytes, ..self }
    }

    /// Looks for NVRTC in this folder too, after the library path and before the usual places.
    pub fn nvrtc_dir(mut self, dir: impl Into<PathBuf>) -> Self {
        self.nvrtc_dirs.push(dir.into());
        self
    }

    /// Asks for a program for each shape, so that the GPU can stand in for hardware that needs
    /// them. See [`CudaLimits::static_shapes`].
    pub fn static_shapes(self, static_shapes: bool) -> Self {
        Self { static_shapes, ..self }
    }

    /// Loads the driver and NVRTC, and opens the device.
    pub fn build(self) -> Result<Cuda, DeviceError> {
        let driver = driver::start()?;
        let queue = match self.target {
            Target::Index(index) => Queue::open(Gpu::at(index)?)?,
            Target::Borrowed { context, stream } => {
                // SAFETY: the promise of `borrow_stream`'s caller.
                unsafe { Queue::borrow(context, stream) }?
            }
        };
        let gpu = queue.gpu();
        let name = gpu.name()?;
        let sm = gpu.attribute(Attribute::ComputeCapabilityMajor)? * 10
            + gpu.attribute(Attribute::ComputeCapabilityMinor)?;
        if sm < OLDEST_SM {
            return Err(DeviceError::Unsupported(format!(
                "{name} is sm_{sm}, but the CUDA device needs sm_{OLDEST_SM} or later: use wgpu"
            )));
        }
        let shared_bytes = gpu.attribute(Attribute::MaxSharedMemoryPerBlockOptin)?;
        let limits = CudaLimits {
            sm,
            shared_bytes: shared_bytes as usize,
            static_shapes: self.static_shapes,
        };
        let compiler = Compiler::new(nvrtc::find(driver, &self.nvrtc_dirs)?, sm)?;
        let cache_dir = self.cache_dir.filter(|_| self.cache_bytes > 0);

        let is_emulated = name.to_lowercase().contains("emulator");
        let kind = if is_emulated { DeviceKind::Emulated } else { DeviceKind::Accelerator };
        let versions = format!("CUDA {driver}, {}", compiler.name);
        let info = DeviceInfo::new("cuda", &name, kind, &versions)
            .with_detail("architecture", format!("sm_{sm}"))
            .with_detail("multiprocessors", gpu.attribute(Attribute::MultiprocessorCount)?)
            .with_detail("memory_bytes", gpu.memory_bytes()?)
            .with_detail("shared_bytes", shared_bytes)
            .with_detail("static_shapes", self.static_shapes)
            .with_detail("disk_cache", cache_dir.as_deref().unwrap_or("off".as_ref()).display());
        let disk_cache = cache_dir.map(|dir| DiskCache::new(dir, self.cache_bytes));
        Ok(Cuda { queue: Arc::new(queue), info, limits, compiler, disk_cache, disk_hits: 0.into() })
    }
}
