//! A device together with the programs that have been compiled for it.

use std::{
    fmt,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
};

use heedful_hal::{CacheStats, ProgramCache};
use heedful_kernels::{CheckedBatch, Compiled, KernelKey, Kernels, Operation};

use crate::{
    Backend, Bucket, Cpu, Error, Feature, LateCompile, Result, Spec, tuning::Tuning,
    warm_up::explain_new_key,
};

/// A device and its program cache, shared by every layer of a model. Clones share both.
///
/// ```
/// use heedful::{Cpu, Feature, Runtime};
///
/// let runtime = Runtime::new(Cpu::builder().threads(2).build()?);
/// assert!(runtime.features().contains(&Feature::Q8_0));
/// # Ok::<(), heedful::Error>(())
/// ```
pub struct Runtime<D: Backend>(Arc<Shared<D>>);

struct Shared<D: Backend> {
    device: Arc<D>,
    features: Vec<Feature>,
    tuning: Tuning,
    cache: ProgramCache<KernelKey, D::Program>,
    /// Only its memory is wanted: faulting in fresh pages would double the time of planning.
    spare_batch: Mutex<CheckedBatch>,
    after_warm_up: Mutex<AfterWarmUp>,
}

#[derive(Default)]
struct AfterWarmUp {
    /// `None` until a warm-up has finished.
    policy: Option<LateCompile>,
    compiles: u64,
}

impl Runtime<Cpu> {
    /// All the CPU's cores, at its best SIMD level.
    pub fn cpu() -> Result<Self> {
        Ok(Self::new(Cpu::new()?))
    }
}

impl<D: Backend> Runtime<D> {
    /// Starts with no programs, and with the back end's default tiles.
    pub fn new(device: D) -> Self {
        Self::sharing(Arc::new(device), Tuning::default())
    }

    /// Another runtime on the same device, with no programs yet, that uses `tuning`.
    #[must_use]
    pub fn with_tuning(&self, tuning: Tuning) -> Self {
        Self::sharing(Arc::clone(&self.0.device), tuning)
    }

    fn sharing(device: Arc<D>, tuning: Tuning) -> Self {
        let (cache, spare_batch, after_warm_up) = Default::default();
        let features = D::Source::features(&*device);
        Self(Arc::new(Shared { device, features, tuning, cache, spare_batch, after_warm_up }))
    }

    /// The device.
    pub fn device(&self) -> &D {
        &self.0.device
    }

    /// The features that the device understands. A spec with any other is refused.
    pub fn features(&self) -> &[Feature] {
        &self.0.features
    }

    /// The tuned tiles in use.
    pub fn tuning(&self) -> &Tuning {
        &self.0.tuning
    }

    /// The program cache's hits, misses and compile time so far.
    pub fn stats(&self) -> CacheStats {
        self.0.cache.stats()
    }

    /// The programs that plans have compiled since a [`warm_up`](Self::warm_up) finished.
    pub fn compiles_after_warm_up(&self) -> u64 {
        self.after_warm_up().compiles
    }

    pub(crate) fn finish_warm_up(&self, policy: LateCompile) {
        self.after_warm_up().policy = Some(policy);
    }

    fn after_warm_up(&self) -> MutexGuard<'_, AfterWarmUp> {
        self.0.after_warm_up.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(crate) fn take_spare_batch(&self) -> CheckedBatch {
        std::mem::take(&mut self.0.spare_batch.lock().unwrap_or_else(PoisonError::into_inner))
    }

    pub(crate) fn keep_spare_batch(&self, batch: CheckedBatch) {
        *self.0.spare_batch.lock().unwrap_or_else(PoisonError::into_inner) = batch;
    }

    /// Every program is named here first, so this is the one place where features are checked.
    pub(crate) fn keys(
        &self,
        operation: Operation,
        spec: &Spec,
        bucket: &Bucket,
    ) -> Result<Vec<KernelKey>> {
        if let Some(feature) = spec.features().find(|feature| !self.features().contains(feature)) {
            let device = &self.device().info().name;
            let message = format!("the spec has {feature}, which {device} does not support");
            return Err(Error::Unsupported(message));
        }
        let tiles = self.0.tuning.tiles(self.device(), spec);
        Ok(D::Source::keys(self.device(), operation, spec, bucket, &tiles)?)
    }

    pub(crate) fn programs(
        &self,
        operation: Operation,
        spec: &Spec,
        bucket: &Bucket,
    ) -> Result<Vec<Compiled<D>>> {
        self.keys(operation, spec, bucket)?.into_iter().map(|key| self.program(key)).collect()
    }

    /// Compiles as part of a warm-up, which is allowed even after an earlier one.
    pub(crate) fn compile_ahead(&self, key: &KernelKey) -> Result<()> {
        self.0.cache.get_or_compile(key, || self.compile(key)).map(drop)
    }

    fn program(&self, key: KernelKey) -> Result<Compiled<D>> {
        let program = self.0.cache.get_or_compile(&key, || self.compile_on_demand(&key))?;
        Ok(Compiled::new(key, program))
    }

    fn compile_on_demand(&self, key: &KernelKey) -> Result<D::Program> {
        let Some(policy) = self.after_warm_up().policy else { return self.compile(key) };
        let message = explain_new_key(key, self.0.cache.keys());
        match policy {
            LateCompile::Error => return Err(Error::CompileAfterWarmUp(message)),
            LateCompile::Warn => tracing::warn!("{message}"),
        }
        self.compile(key).inspect(|_| self.after_warm_up().compiles += 1)
    }

    fn compile(&self, key: &KernelKey) -> Result<D::Program> {
        let _span = tracing::info_span!("compile", ?key).entered();
        Ok(self.device().compile(&D::Source::source(self.device(), key)?)?)
    }
}

impl<D: Backend> Clone for Runtime<D> {
    fn clone(&self) -> Self {
        Self(Arc::clone(&self.0))
    }
}

impl<D: Backend> fmt::Debug for Runtime<D> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut runtime = f.debug_struct("Runtime");
        runtime.field("device", self.device().info()).field("stats", &self.stats()).finish()
    }
}
