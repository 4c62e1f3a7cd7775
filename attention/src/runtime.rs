//! A device together with the programs that have been compiled for it.

use std::{
    collections::HashMap,
    fmt,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
};

use heedful_hal::{CacheStats, DeviceKind, ProgramCache};
use heedful_kernels::{Compiled, KernelKey, Kernels, Operation, Role};

use crate::{
    Backend, Bucket, Cpu, Error, Feature, Result, Spec,
    late_compile::{LateCompile, explain_new_key},
    self_check::{self, Subject},
    tuning::Tuning,
};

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
    self_check: bool,
}

struct Shared<D: Backend> {
    device: Arc<D>,
    features: Vec<Feature>,
    tuning: Tuning,
    /// Whether prefill takes its plainest tile, where no self-check decides that.
    plain: bool,
    cache: ProgramCache<KernelKey, D::Program>,
    verdicts: ProgramCache<Subject, Verdict>,
    /// What the last self-check compiled. A plan takes its programs from here if it can.
    checked_programs: Mutex<HashMap<KernelKey, D::Program>>,
    after_warm_up: Mutex<AfterWarmUp<D>>,
}

/// Whether the device needs its plain kernels to pass a self-check, or why it fails even then.
type Verdict = Result<bool>;

struct AfterWarmUp<D: Backend> {
    /// `None` until a warm-up has finished.
    policy: Option<LateCompile>,
    compiles: u64,
    /// Held, so that the caches never drop them.
    programs: HashMap<KernelKey, Arc<D::Program>>,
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
        Self::sharing(Arc::new(device), Tuning::default(), false).with_self_check(!is_off)
    }

    /// Another runtime on the same device, with no programs yet, that uses `tuning`.
    #[must_use]
    pub fn with_tuning(&self, tuning: Tuning) -> Self {
        let device = Arc::clone(&self.shared.device);
        Self::sharing(device, tuning, false).with_self_check(self.self_check)
    }

    /// A clone whose self-check is on or off.
    ///
    /// It is on unless `HEEDFUL_SELF_CHECK` is 0. Turn it off only where results are judged anyway.
    #[must_use]
    pub fn with_self_check(&self, self_check: bool) -> Self {
        Self { shared: Arc::clone(&self.shared), self_check }
    }

    fn sharing(device: Arc<D>, tuning: Tuning, plain: bool) -> Self {
        let (cache, verdicts, checked_programs, programs, held) = Default::default();
        let after_warm_up = AfterWarmUp { policy: None, compiles: 0, programs, verdicts: held };
        let shared = Shared {
            features: D::Source::features(&*device),
            device,
            tuning,
            plain,
            cache,
            verdicts,
            checked_programs,
            after_warm_up: Mutex::new(after_warm_up),
        };
        Self { shared: Arc::new(shared), self_check: false }
    }

    /// The device.
    pub fn device(&self) -> &D {
        &self.shared.device
    }

    /// The features that the device understands. A spec with any other is refused.
    pub fn features(&self) -> &[Feature] {
        &self.shared.features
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

    /// Refuses what the device cannot do, and compiles nothing.
    pub(crate) fn keys(
        &self,
        operation: Operation,
        spec: &Spec,
        bucket: &Bucket,
    ) -> Result<Vec<KernelKey>> {
        self.keys_of_kind(self.shared.plain, operation, spec, bucket)
    }

    /// Every program is named here first, so this is the one place where features are checked.
    fn keys_of_kind(
        &self,
        plain: bool,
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
        if plain {
            tiles.prefill = D::Source::tile_candidates(self.device(), spec, Role::Prefill).pop();
        }
        Ok(D::Source::keys(self.device(), operation, spec, bucket, &tiles)?)
    }

    /// The programs of a plan, once the device has passed its self-check.
    pub(crate) fn programs(
        &self,
        operation: Operation,
        spec: &Spec,
        bucket: &Bucket,
    ) -> Result<Vec<Compiled<D>>> {
        let keys = self.checked_keys(operation, spec, bucket, self.self_check)?;
        let program = |key| {
            let program =
                self.shared.cache.get_or_compile(&key, || self.compile_on_demand(&key))?;
            Ok(Compiled { key, program })
        };
        keys.into_iter().map(program).collect()
    }

    /// The keys of a warm-up. Without `self_check`, the spec is trusted from then on.
    pub(crate) fn keys_ahead(
        &self,
        operation: Operation,
        spec: &Spec,
        bucket: &Bucket,
        self_check: bool,
    ) -> Result<Vec<KernelKey>> {
        let self_check = self_check && self.self_check;
        let subject = Subject::of(operation, spec);
        let verdict = self.verdict(subject, self_check)?;
        self.after_warm_up().verdicts.insert(subject, verdict);
        self.checked_keys(operation, spec, bucket, self_check)
    }

    /// Compiles as part of a warm-up, which is allowed even after an earlier one.
    pub(crate) fn compile_ahead(&self, key: &KernelKey) -> Result<()> {
        let program = self.shared.cache.get_or_compile(key, || self.compile(key))?;
        self.after_warm_up().programs.insert(*key, program);
        Ok(())
    }

    fn checked_keys(
        &self,
        operation: Operation,
        spec: &Spec,
        bucket: &Bucket,
        self_check: bool,
    ) -> Result<Vec<KernelKey>> {
        let keys = self.keys(operation, spec, bucket)?;
        if !self_check || self.is_the_reference() {
            return Ok(keys);
        }
        match &*self.verdict(Subject::of(operation, spec), true)? {
            Ok(false) => Ok(keys),
            Ok(true) => self.keys_of_kind(true, operation, spec, bucket),
            Err(fault) => Err(fault.clone()),
        }
    }

    fn is_the_reference(&self) -> bool {
        self.device().info().kind == DeviceKind::Cpu
    }

    /// An error that says nothing of the device's arithmetic, such as a lack of memory, is not kept.
    fn verdict(&self, subject: Subject, self_check: bool) -> Result<Arc<Verdict>> {
        self.shared.verdicts.get_or_compile(&subject, || {
            if !self_check || self.is_the_reference() {
                return Ok(Ok(false));
            }
            match self.check_kernels(subject, false) {
                Err(fault @ Error::SelfCheck(_)) if self.has_plainer_kernels(subject) => {
                    if self.check_kernels(subject, true).is_err() {
                        return Ok(Err(fault));
                    }
                    heedful_hal::warn(format!("{fault}. Until then, slower kernels are used"));
                    Ok(Ok(true))
                }
                Err(fault @ Error::SelfCheck(_)) => Ok(Err(fault)),
                other => other.map(|()| Ok(false)),
            }
        })
    }

    fn has_plainer_kernels(&self, subject: Subject) -> bool {
        let Subject::Attention(spec) = subject else { return false };
        let bucket = Bucket::new(4, 64, 64, 4096);
        let keys = |plain| self.keys_of_kind(plain, Operation::Attend, &spec, &bucket);
        keys(true) != keys(false)
    }

    /// The check has programs of its own, so that it counts as no compile of the model's.
    fn check_kernels(&self, subject: Subject, plain: bool) -> Result<()> {
        let runtime = Self::sharing(Arc::clone(&self.shared.device), self.tuning().clone(), plain);
        self_check::run(&runtime, subject)?;
        *lock(&self.shared.checked_programs) = runtime.shared.cache.take_idle();
        Ok(())
    }

    fn compile_on_demand(&self, key: &KernelKey) -> Result<D::Program> {
        let Some(policy) = self.after_warm_up().policy else { return self.compile(key) };
        let message = explain_new_key(key, self.shared.cache.keys());
        match policy {
            LateCompile::Error => return Err(Error::CompileAfterWarmUp(message)),
            LateCompile::Warn => heedful_hal::warn(message),
        }
        self.compile(key).inspect(|_| self.after_warm_up().compiles += 1)
    }

    fn compile(&self, key: &KernelKey) -> Result<D::Program> {
        let _span = tracing::info_span!("compile", ?key).entered();
        if let Some(program) = lock(&self.shared.checked_programs).remove(key) {
            return Ok(program);
        }
        Ok(self.device().compile(&D::Source::source(self.device(), key)?)?)
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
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
