//! The first half of a port: memory, a compiler and a queue.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use heedful::{
    Device,
    backend::Phase,
    hal::{DeviceError, DeviceInfo, DeviceKind, Launch, View, ViewMut},
};

use crate::{Graph, hardware};

/// The largest allocation, which stands for the size of the card's memory.
const MAX_BUFFER_BYTES: usize = u32::MAX as usize;

/// A simulated static-shape accelerator.
#[derive(Debug)]
pub struct StaticShape {
    info: DeviceInfo,
    features: Features,
    compiles: AtomicU64,
    pairs_paid: AtomicU64,
}

/// What the device's kernels can do.
#[derive(Debug, Clone, Default)]
pub struct Features {
    without_windows: Vec<Phase>,
}

impl Features {
    /// Whether windows and chunks work in `phase`.
    pub fn has_windows(&self, phase: Phase) -> bool {
        !self.without_windows.contains(&phase)
    }
}

impl StaticShape {
    /// A device with windows in both phases.
    pub fn new() -> Self {
        let version = env!("CARGO_PKG_VERSION");
        Self {
            info: DeviceInfo::new("static-shape", "simulator", DeviceKind::Emulated, version),
            features: Features::default(),
            compiles: AtomicU64::new(0),
            pairs_paid: AtomicU64::new(0),
        }
    }

    /// Takes away windows and chunks in `phase`. ROCm's attention once had none.
    #[must_use]
    pub fn without_windows(mut self, phase: Phase) -> Self {
        self.features.without_windows.push(phase);
        self
    }

    /// How many times the compiler has run, whatever any cache above it believes.
    pub fn compiles(&self) -> u64 {
        self.compiles.load(Relaxed)
    }

    /// The query-key pairs that launches have paid for: all that their shapes hold, real or not.
    pub fn pairs_paid(&self) -> u64 {
        self.pairs_paid.load(Relaxed)
    }
}

impl Default for StaticShape {
    fn default() -> Self {
        Self::new()
    }
}

impl Device for StaticShape {
    type Source = Graph;
    /// The simulator interprets graphs. A real port keeps its compiler's output here.
    type Program = Graph;
    type Memory = [u8];
    type Buffer = Vec<u8>;
    type Limits = Features;

    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    fn limits(&self) -> &Features {
        &self.features
    }

    fn alloc(&self, bytes: usize) -> Result<Vec<u8>, DeviceError> {
        let fits = bytes <= MAX_BUFFER_BYTES;
        fits.then(|| vec![0; bytes]).ok_or(DeviceError::OutOfMemory { bytes })
    }

    fn write(&self, mut target: ViewMut<'_>, data: &[u8]) -> Result<(), DeviceError> {
        copy(data, target.bytes_mut())
    }

    fn read(&self, source: View<'_>, data: &mut [u8]) -> Result<(), DeviceError> {
        copy(source.bytes(), data)
    }

    fn compile(&self, graph: &Graph) -> Result<Graph, DeviceError> {
        self.compiles.fetch_add(1, Relaxed);
        Ok(graph.clone())
    }

    unsafe fn launch(
        &self,
        graph: &Graph,
        launch: Launch<'_, '_, [u8]>,
    ) -> Result<(), DeviceError> {
        graph.check_shape(&launch)?;
        self.pairs_paid.fetch_add(graph.pairs, Relaxed);
        hardware::run(graph, launch);
        Ok(())
    }

    fn sync(&self) -> Result<(), DeviceError> {
        Ok(())
    }
}

fn copy(from: &[u8], to: &mut [u8]) -> Result<(), DeviceError> {
    if from.len() != to.len() {
        let (from, to) = (from.len(), to.len());
        return Err(DeviceError::Invalid(format!("{from} bytes cannot be copied to {to}")));
    }
    to.copy_from_slice(from);
    Ok(())
}
