//! The CPU device: host memory, and programs that run a grid of blocks on a pool of threads.

mod buffer;
mod executor;
mod helpers;
mod products;
mod program;
mod simd_level;

use std::{
    env, fmt,
    sync::{
        Mutex, MutexGuard, PoisonError,
        atomic::{AtomicU64, Ordering},
    },
    time::Duration,
};

pub use buffer::HostBuffer;
use executor::OwnPool;
pub use executor::{AmbientRayon, Executor, run_on_c_pool};
pub use products::Products;
use program::MAX_OUTPUTS;
pub use program::{Block, CpuProgram, CpuSource, SharedOutput};
pub use simd_level::SimdLevel;

use strum::VariantArray;

use crate::{Device, DeviceError, DeviceInfo, DeviceKind, Launch, View, ViewMut, by_name};

const MAX_THREADS: usize = 1024;

/// The host's cores. A launch has finished when it returns.
pub struct Cpu {
    info: DeviceInfo,
    limits: CpuLimits,
    executor: Box<dyn Executor>,
    /// Workspaces that no thread is using. Compiling sizes them, so that launching need not.
    workspaces: Mutex<Vec<HostBuffer>>,
}

/// What CPU programs may assume.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct CpuLimits {
    /// The vector instructions to use.
    pub simd: SimdLevel,
    /// The number format of prefill's matrix products.
    pub products: Products,
    /// How many blocks can run at once.
    pub threads: usize,
    /// About how long it takes to get another thread working.
    pub wake_time: Duration,
}

/// Options for a [`Cpu`].
#[derive(Default)]
#[must_use]
pub struct CpuBuilder {
    threads: Option<usize>,
    simd: Option<SimdLevel>,
    products: Option<Products>,
    executor: Option<Box<dyn Executor>>,
}

impl CpuBuilder {
    /// Runs on this many threads, the caller's included. The default is one for each core.
    pub fn threads(self, threads: usize) -> Self {
        Self { threads: Some(threads), executor: None, ..self }
    }

    /// Runs on the host program's pool, instead of on [`threads`](Self::threads) of our own.
    pub fn executor(self, executor: impl Executor) -> Self {
        Self { executor: Some(Box::new(executor)), ..self }
    }

    /// Forces a SIMD level. The default is `HEEDFUL_SIMD`, or the best that the CPU has.
    pub fn simd(self, simd: SimdLevel) -> Self {
        Self { simd: Some(simd), ..self }
    }

    /// Chooses the format that prefill multiplies in. The default is `HEEDFUL_PRODUCTS`, or
    /// [`Products::best`].
    pub fn products(self, products: Products) -> Self {
        Self { products: Some(products), ..self }
    }

    /// Starts the threads.
    pub fn build(self) -> Result<Cpu, DeviceError> {
        let levels = list(SimdLevel::available());
        let (simd, source) = setting(self.simd, "the SIMD level", "HEEDFUL_SIMD")?;
        let simd = simd.unwrap_or_else(SimdLevel::best);
        if !simd.is_available() {
            let message = format!("{source} is {simd}, but this CPU has only {levels}");
            return Err(DeviceError::Unsupported(message));
        }
        let (products, source) = setting(self.products, "products", "HEEDFUL_PRODUCTS")?;
        let products = products.unwrap_or_else(|| Products::best(simd));
        if !products.is_available(simd) {
            let formats = list(Products::ALL.iter().filter(|each| each.is_available(simd)));
            return Err(DeviceError::Unsupported(format!(
                "{source} is {products}, but at the SIMD level {simd} this CPU has only {formats}"
            )));
        }
        let executor = match self.executor {
            Some(executor) => executor,
            None => Box::new(own_pool(self.threads)?),
        };
        let (threads, wake_time) = (executor.threads().max(1), executor.wake_time());
        let limits = CpuLimits { simd, products, threads, wake_time };
        let info = DeviceInfo::new("cpu", &model_name(), DeviceKind::Cpu, simd.name())
            .with_detail("threads", limits.threads)
            .with_detail("simd", simd)
            .with_detail("simd_levels", levels)
            .with_detail("products", products);
        Ok(Cpu { info, limits, executor, workspaces: Mutex::default() })
    }
}

/// What the builder was `given` as `field`, or else what `variable` holds, and which of them it was.
fn setting<'a, T: VariantArray + fmt::Display + Copy>(
    given: Option<T>,
    field: &'a str,
    variable: &'a str,
) -> Result<(Option<T>, &'a str), DeviceError> {
    match env::var_os(variable).filter(|text| given.is_none() && !text.is_empty()) {
        Some(text) => Ok((Some(by_name(variable, &text.to_string_lossy())?), variable)),
        None => Ok((given, field)),
    }
}

fn list(names: impl Iterator<Item: fmt::Display>) -> String {
    Vec::from_iter(names.map(|name| name.to_string())).join(", ")
}

fn own_pool(threads: Option<usize>) -> Result<OwnPool, DeviceError> {
    let cores = || std::thread::available_parallelism().map_or(1, usize::from).min(MAX_THREADS);
    match threads.unwrap_or_else(cores) {
        threads @ 1..=MAX_THREADS => OwnPool::new(threads),
        threads => Err(DeviceError::Invalid(format!(
            "threads is {threads}, but must be from 1 to {MAX_THREADS}"
        ))),
    }
}

fn model_name() -> String {
    use std::io::{BufRead, BufReader};
    let from_linux = || {
        let lines = BufReader::new(std::fs::File::open("/proc/cpuinfo").ok()?).lines();
        let line = lines.map_while(Result::ok).find(|line| line.starts_with("model name"))?;
        Some(line.split_once(':')?.1.trim().to_owned())
    };
    from_linux().unwrap_or_else(|| std::env::consts::ARCH.to_owned())
}

impl Cpu {
    /// All cores, at the best SIMD level.
    pub fn new() -> Result<Self, DeviceError> {
        Self::builder().build()
    }

    /// Chooses threads or a SIMD level.
    pub fn builder() -> CpuBuilder {
        CpuBuilder::default()
    }

    fn idle_workspaces(&self) -> MutexGuard<'_, Vec<HostBuffer>> {
        self.workspaces.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Allocates only when launches from several threads overlap for the first time.
    fn take_workspace(&self, bytes: usize) -> Result<HostBuffer, DeviceError> {
        let idle = self.idle_workspaces().pop().filter(|workspace| workspace.len() >= bytes);
        idle.map_or_else(|| HostBuffer::zeroed(bytes), Ok)
    }
}

impl Device for Cpu {
    type Source = CpuSource;
    type Program = CpuProgram;
    type Memory = [u8];
    type Buffer = HostBuffer;
    type Limits = CpuLimits;

    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    fn limits(&self) -> &CpuLimits {
        &self.limits
    }

    fn alloc(&self, bytes: usize) -> Result<HostBuffer, DeviceError> {
        HostBuffer::zeroed(bytes)
    }

    fn write(&self, mut target: ViewMut<'_>, data: &[u8]) -> Result<(), DeviceError> {
        copy(data, target.bytes_mut())
    }

    fn read(&self, source: View<'_>, data: &mut [u8]) -> Result<(), DeviceError> {
        copy(source.bytes(), data)
    }

    fn copy_within(
        &self,
        mut memory: ViewMut<'_>,
        bytes: usize,
        copies: &[(usize, usize)],
    ) -> Result<(), DeviceError> {
        for &(from, to) in copies {
            let last = from.max(to);
            memory.as_view().slice(last..last.saturating_add(bytes))?;
            memory.bytes_mut().copy_within(from..from + bytes, to);
        }
        Ok(())
    }

    fn compile(&self, source: &CpuSource) -> Result<CpuProgram, DeviceError> {
        let mut workspaces = self.idle_workspaces();
        workspaces.retain(|workspace| workspace.len() >= source.workspace_bytes);
        let bytes = workspaces.first().map_or(source.workspace_bytes, |kept| kept.len());
        while workspaces.len() < self.limits.threads {
            workspaces.push(HostBuffer::zeroed(bytes)?);
        }
        Ok(CpuProgram(*source))
    }

    unsafe fn launch(
        &self,
        CpuProgram(source): &CpuProgram,
        launch: Launch<'_, '_, [u8]>,
    ) -> Result<(), DeviceError> {
        let Launch { grid, inputs, outputs: views, params, useful_threads, .. } = launch;
        let [width, height, depth] = grid.map(u64::from);
        let blocks = (width * height).saturating_mul(depth);
        if views.len() > MAX_OUTPUTS {
            let message = format!("a launch has {} outputs, but {MAX_OUTPUTS} fit", views.len());
            return Err(DeviceError::Invalid(message));
        }
        let mut outputs = [SharedOutput::new(&mut []); MAX_OUTPUTS];
        for (output, view) in outputs.iter_mut().zip(views.iter_mut()) {
            *output = SharedOutput::new(view.bytes_mut());
        }
        let outputs = &outputs[..views.len()];

        let next = AtomicU64::new(0);
        let worker = || {
            // A worker that gets no workspace leaves its share to the others.
            let Ok(mut buffer) = self.take_workspace(source.workspace_bytes) else { return };
            let claim = || Some(next.fetch_add(1, Ordering::Relaxed)).filter(|&i| i < blocks);
            while let Some(i) = claim() {
                let index = [i % width, i / width % height, i / width / height].map(|i| i as u32);
                self.executor.run_block(&mut || {
                    let workspace = &mut buffer[..source.workspace_bytes];
                    // SAFETY: the caller vouches for the program on these arguments, and the
                    // counter hands out each block once. To run it twice would only repeat it.
                    unsafe { (source.entry)(Block { index, inputs, outputs, params, workspace }) };
                });
            }
            self.idle_workspaces().push(buffer);
        };
        match blocks.min(useful_threads.clamp(1, self.limits.threads) as u64) {
            0 => {}
            1 => worker(),
            workers => self.executor.run(workers as usize, &worker),
        }
        if next.into_inner() < blocks {
            return Err(DeviceError::OutOfMemory { bytes: source.workspace_bytes });
        }
        Ok(())
    }

    fn sync(&self) -> Result<(), DeviceError> {
        Ok(())
    }
}

fn copy(from: &[u8], to: &mut [u8]) -> Result<(), DeviceError> {
    if from.len() != to.len() {
        let message = format!("cannot copy {} bytes to a range of {}", from.len(), to.len());
        return Err(DeviceError::Invalid(message));
    }
    to.copy_from_slice(from);
    Ok(())
}

impl fmt::Debug for Cpu {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Cpu").field("name", &self.info.name).field("limits", &self.limits).finish()
    }
}
