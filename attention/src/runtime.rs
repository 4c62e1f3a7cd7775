//! A device together with the programs that have been compiled for it.

use std::{
    collections::HashMap,
    fmt,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
};

use heedful_hal::{CacheStats, ProgramCache};
use heedful_kernels::{
    Compiled, KernelKey, Kernels, Operation, Operator, OperatorKernels, Operators, Role,
};

use crate::{
    AnySpec, Backend, Bucket, Cpu, Error, Feature, Result, Spec,
    late_compile::{LateCompile, explain_new_key},
    tuning::Tuning,
};

/// The name of any operator's program.
pub(crate) type AnyKey = KernelKey<AnySpec>;

pub(crate) fn erased<S: Copy + Into<AnySpec>>(keys: Vec<KernelKey<S>>) -> Vec<AnyKey> {
    keys.into_iter().map(KernelKey::erased).collect()
}

/// A device and its program cache, shared by every layer of a model. Clones share both.
///
/// On any device but the CPU, the first plan of each spec waits for a self-check: a small known
/// case, compared with the CPU. A spec that fails is refused with [`Error::SelfCheck`].
///
/// ```
/// use heedful::{Cpu, Feature, Runtime};
///
/// let runtime = Runtime::new(Cpu::builder().threads(2).build()?);
/// assert!(runtime.features().contains(&Feature::Q8_0));
/// # Ok::<(), heedful::Error>(())
/// ```
pub struct Runtime<D: Backend> {
    shared: Arc<Shared<D>>,
    pub(crate) self_check: bool,
    /// Whether prefill takes its plainest tile, since the usual one has failed a self-check.
    pub(crate) plain: bool,
}

struct Shared<D: Backend> {
    device: Arc<D>,
    features: Vec<Feature>,
    operators: Operators<D>,
    tuning: Tuning,
    cache: ProgramCache<AnyKey, D::Program>,
    verdicts: ProgramCache<Subject, Verdict>,
    /// What the last self-check compiled. A plan takes its programs from here if it can.
    checked_programs: Mutex<HashMap<AnyKey, D::Program>>,
    after_warm_up: Mutex<AfterWarmUp<D>>,
}

/// What one self-check vouches for.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Subject {
    /// All that a layer does: for attention, appending and attending.
    Layer(AnySpec),
    Merge(Spec),
}

/// Whether the device needs its plain kernels to pass a self-check, or why it fails even then.
pub(crate) type Verdict = Result<bool>;

struct AfterWarmUp<D: Backend> {
    /// `None` until a warm-up has finished.
    policy: Option<LateCompile>,
    compiles: u64,
    /// Held, so that the caches never drop them.
    programs: HashMap<AnyKey, Arc<D::Program>>,
    verdicts: HashMap<Subject, Arc<Verdict>>,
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
        let is_off = std::env::var_os("HEEDFUL_SELF_CHECK").is_some_and(|value| value == "0");
        Self::sharing(Arc::new(device), Tuning::default()).with_self_check(!is_off)
    }

    /// Another runtime on the same device, with no programs yet, that uses `tuning`.
    #[must_use]
    pub fn with_tuning(&self, tuning: Tuning) -> Self {
        let device = Arc::clone(&self.shared.device);
        Self::sharing(device, tuning).with_self_check(self.self_check)
    }

    /// A clone whose self-check is on or off.
    ///
    /// It is on unless `HEEDFUL_SELF_CHECK` is 0. Turn it off only where results are judged anyway.
    #[must_use]
    pub fn with_self_check(&self, self_check: bool) -> Self {
        Self { shared: Arc::clone(&self.shared), self_check, plain: self.plain }
    }

    fn sharing(device: Arc<D>, tuning: Tuning) -> Self {
        let (cache, verdicts, checked_programs, programs, held) = Default::default();
        let after_warm_up = AfterWarmUp { policy: None, compiles: 0, programs, verdicts: held };
        let shared = Shared {
            features: D::Source::features(&*device),
            operators: D::Source::operators(&*device),
            device,
            tuning,
            cache,
            verdicts,
            checked_programs,
            after_warm_up: Mutex::new(after_warm_up),
        };
        Self { shared: Arc::new(shared), self_check: false, plain: false }
    }

    /// The device.
    pub fn device(&self) -> &D {
        &self.shared.device
    }

    /// The features that the device understands. A spec with any other is refused.
    pub fn features(&self) -> &[Feature] {
        &self.shared.features
    }

    /// Whether the device has the operator whose spec is an `O`, such as a
    /// [`DeltaSpec`](crate::linear::DeltaSpec).
    pub fn has_operator<O: Operator>(&self) -> bool {
        self.shared.operators.get::<O>().is_some()
    }

    /// The tuned tiles in use.
    pub fn tuning(&self) -> &Tuning {
        &self.shared.tuning
    }

    /// The program cache's hits, misses and compile time so far.
    pub fn stats(&self) -> CacheStats {
        self.shared.cache.stats()
    }

    /// The programs that plans have compiled since a [`warm_up`](Self::warm_up) finished.
    pub fn compiles_after_warm_up(&self) -> u64 {
        self.after_warm_up().compiles
    }

    pub(crate) fn finish_warm_up(&self, policy: LateCompile) {
        self.after_warm_up().policy = Some(policy);
    }

    fn after_warm_up(&self) -> MutexGuard<'_, AfterWarmUp<D>> {
        lock(&self.shared.after_warm_up)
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
        let mut tiles = self.tuning().tiles(self.device(), spec);
        if self.plain {
            tiles.prefill = D::Source::tile_candidates(self.device(), spec, Role::Prefill).pop();
        }
        Ok(D::Source::keys(self.device(), operation, spec, bucket, &tiles)?)
    }

    /// The programs of an append or a merge, which has a number of tokens and no batch.
    pub(crate) fn keys_for_tokens(
        &self,
        operation: Operation,
        spec: &Spec,
        tokens: usize,
    ) -> Result<Vec<KernelKey>> {
        // Released ports read that number from a bucket.
        self.keys(operation, spec, &Bucket { tokens, ..Bucket::default() })
    }

    /// The device's kernels for an operator besides attention.
    pub(crate) fn kernels<O: Operator>(&self) -> Result<&dyn OperatorKernels<D, O>> {
        Ok(self.shared.operators.require(self.device())?)
    }

    pub(crate) fn compiled<S: Copy + Into<AnySpec>>(
        &self,
        keys: Vec<KernelKey<S>>,
    ) -> Result<Vec<Compiled<D, S>>> {
        let program = |key: KernelKey<S>| {
            let name = key.erased();
            let program =
                self.shared.cache.get_or_compile(&name, || self.compile_on_demand(&name))?;
            Ok(Compiled { key, program })
        };
        keys.into_iter().map(program).collect()
    }

    /// Compiles as part of a warm-up, which is allowed even after an earlier one.
    pub(crate) fn compile_ahead(&self, key: &AnyKey) -> Result<()> {
        let program = self.shared.cache.get_or_compile(key, || self.compile(key))?;
        self.after_warm_up().programs.insert(*key, program);
        Ok(())
    }

    /// The verdict on `subject`, which `judge` gives if there is none yet. An error from `judge`
    /// says nothing of the device's arithmetic, and is not kept.
    pub(crate) fn verdict(
        &self,
        subject: Subject,
        judge: impl FnOnce() -> Result<Verdict>,
    ) -> Result<Arc<Verdict>> {
        self.shared.verdicts.get_or_compile(&subject, judge)
    }

    /// Keeps the verdict on `subject` for good. If it has none, the device is trusted.
    pub(crate) fn settle(&self, subject: Subject) -> Result<()> {
        let verdict = self.verdict(subject, || Ok(Ok(false)))?;
        self.after_warm_up().verdicts.insert(subject, verdict);
        Ok(())
    }

    /// Takes over what a self-check compiled on a runtime of its own.
    pub(crate) fn inherit_programs(&self, checked: &Self) {
        *lock(&self.shared.checked_programs) = checked.shared.cache.take_idle();
    }

    fn compile_on_demand(&self, key: &AnyKey) -> Result<D::Program> {
        let Some(policy) = self.after_warm_up().policy else { return self.compile(key) };
        let message = explain_new_key(key, self.shared.cache.keys());
        match policy {
            LateCompile::Error => return Err(Error::CompileAfterWarmUp(message)),
            LateCompile::Warn => heedful_hal::warn(message),
        }
        self.compile(key).inspect(|_| self.after_warm_up().compiles += 1)
    }

    fn compile(&self, key: &AnyKey) -> Result<D::Program> {
        let _span = tracing::info_span!("compile", ?key).entered();
        if let Some(program) = lock(&self.shared.checked_programs).remove(key) {
            return Ok(program);
        }
        Ok(self.device().compile(&self.source(key)?)?)
    }

    pub(crate) fn source(&self, key: &AnyKey) -> Result<D::Source> {
        Ok(key.source(self.device(), &self.shared.operators)?)
    }
}

pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl<D: Backend> Clone for Runtime<D> {
    fn clone(&self) -> Self {
        self.with_self_check(self.self_check)
    }
}

impl<D: Backend> fmt::Debug for Runtime<D> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut runtime = f.debug_struct("Runtime");
        runtime.field("device", self.device().info()).field("stats", &self.stats()).finish()
    }
}
