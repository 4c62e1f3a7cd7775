//! A device together with the programs that have been compiled for it.

use std::{fmt, sync::Arc};

use heedful_hal::{CacheStats, ProgramCache};
use heedful_kernels::{Compiled, KernelKey, Kernels, Operation};

use crate::{Backend, Bucket, Cpu, Result, Spec, tuning::Tuning};

/// A device and its program cache, shared by every layer of a model. Clones share both.
pub struct Runtime<D: Backend>(Arc<Shared<D>>);

struct Shared<D: Backend> {
    device: Arc<D>,
    tuning: Tuning,
    cache: ProgramCache<KernelKey, D::Program>,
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
        Self(Arc::new(Shared { device, tuning, cache: ProgramCache::default() }))
    }

    /// The device.
    pub fn device(&self) -> &D {
        &self.0.device
    }

    /// The tuned tiles in use.
    pub fn tuning(&self) -> &Tuning {
        &self.0.tuning
    }

    /// The program cache's hits, misses and compile time so far.
    pub fn stats(&self) -> CacheStats {
        self.0.cache.stats()
    }

    pub(crate) fn keys(
        &self,
        operation: Operation,
        spec: &Spec,
        bucket: &Bucket,
    ) -> Result<Vec<KernelKey>> {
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

    fn program(&self, key: KernelKey) -> Result<Compiled<D>> {
        let program = self.0.cache.get_or_compile(&key, || {
            let _span = tracing::info_span!("compile", ?key).entered();
            self.device().compile(&D::Source::source(self.device(), &key)?)
        })?;
        Ok(Compiled::new(key, program))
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
