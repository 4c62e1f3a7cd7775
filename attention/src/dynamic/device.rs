//! A device and its kernels that pass every call on to another's.
//!
//! A method that was left to its default would drop what the other has to say, so none may be.
#![deny(clippy::missing_trait_methods)]

use std::{any::Any, fmt, sync::Arc};

use heedful_hal::{Device, DeviceInfo, Launch, View, ViewMut};
use heedful_kernels::{
    AppendArgs, AttendArgs, CheckedBatch, Compiled, KernelKey, Kernels, MergeArgs, Operation,
    Operator, OperatorKernels, OperatorPlan, Operators, Phase, Role, Tile, Tiles,
};

use super::{
    AnyMemory,
    erased::{AnyPlan, AnyProgram, AnySource, Erased, Held, Result, foreign, inner_programs},
};
use crate::{Backend, Bucket, Feature, Mask, Spec};

/// Any device that can run attention, a port's included: see the [module](super).
pub struct AnyDevice(Box<dyn Erased>, Operators<Self>);

impl AnyDevice {
    /// Hides the type of `device`.
    pub fn new(device: impl Backend) -> Self {
        let operators = passed_on(&device);
        Self(Box::new(Held(device)), operators)
    }

    /// The device inside, if it is a `D`.
    pub fn downcast_ref<D: Backend>(&self) -> Option<&D> {
        (&*self.0 as &dyn Any).downcast_ref::<Held<D>>().map(|held| &held.0)
    }
}

impl Device for AnyDevice {
    type Source = AnySource;
    type Program = AnyProgram;
    type Memory = AnyMemory;
    type Buffer = Box<AnyMemory>;
    type Limits = ();

    fn info(&self) -> &DeviceInfo {
        self.0.info()
    }

    fn limits(&self) -> &() {
        &()
    }

    fn alloc(&self, bytes: usize) -> Result<Box<AnyMemory>> {
        self.0.alloc(bytes).map(Box::new)
    }

    fn write(&self, target: ViewMut<'_, AnyMemory>, data: &[u8]) -> Result {
        self.0.write(target, data)
    }

    fn read(&self, source: View<'_, AnyMemory>, data: &mut [u8]) -> Result {
        self.0.read(source, data)
    }

    fn copy_within(
        &self,
        memory: ViewMut<'_, AnyMemory>,
        bytes: usize,
        copies: &[(usize, usize)],
    ) -> Result {
        self.0.copy_within(memory, bytes, copies)
    }

    fn compile(&self, source: &AnySource) -> Result<AnyProgram> {
        self.0.compile(source)
    }

    unsafe fn launch(&self, program: &AnyProgram, launch: Launch<'_, '_, AnyMemory>) -> Result {
        // SAFETY: the rules are the same.
        unsafe { self.0.launch(program, launch) }
    }

    fn sync(&self) -> Result {
        self.0.sync()
    }

    fn disk_hits(&self) -> u64 {
        self.0.disk_hits()
    }
}

impl Kernels<AnyDevice> for AnySource {
    type Plan = AnyPlan;

    fn features(device: &AnyDevice) -> Vec<Feature> {
        device.0.features()
    }

    fn operators(device: &AnyDevice) -> Operators<AnyDevice> {
        device.1.clone()
    }

    fn keys(
        device: &AnyDevice,
        operation: Operation,
        spec: &Spec,
        bucket: &Bucket,
        tiles: &Tiles,
    ) -> Result<Vec<KernelKey>> {
        device.0.keys(operation, spec, bucket, tiles)
    }

    fn source(device: &AnyDevice, key: &KernelKey) -> Result<Self> {
        device.0.source(key)
    }

    fn check_mask(device: &AnyDevice, spec: &Spec, mask: &Mask, phase: Phase) -> Result {
        device.0.check_mask(spec, mask, phase)
    }

    fn tile_candidates(device: &AnyDevice, spec: &Spec, role: Role) -> Vec<Tile> {
        device.0.tile_candidates(spec, role)
    }

    fn new_plan(
        device: &AnyDevice,
        spec: &Spec,
        bucket: &Bucket,
        programs: Vec<Compiled<AnyDevice>>,
    ) -> Result<AnyPlan> {
        device.0.new_plan(spec, bucket, &mut parts(&programs))
    }

    fn lower(device: &AnyDevice, plan: &mut AnyPlan, batch: &CheckedBatch) -> Result {
        device.0.lower(plan, batch)
    }

    fn plan_bytes(plan: &AnyPlan) -> usize {
        (plan.bytes)(&*plan.inner)
    }

    unsafe fn attend(
        device: &AnyDevice,
        plan: &mut AnyPlan,
        args: AttendArgs<'_, AnyMemory>,
    ) -> Result {
        // SAFETY: the rules are the same.
        unsafe { device.0.attend(plan, args) }
    }

    unsafe fn append(
        device: &AnyDevice,
        programs: &[Compiled<AnyDevice>],
        args: AppendArgs<'_, AnyMemory>,
    ) -> Result {
        // SAFETY: the rules are the same.
        unsafe { device.0.append(&mut parts(programs), args) }
    }

    unsafe fn merge(
        device: &AnyDevice,
        programs: &[Compiled<AnyDevice>],
        args: MergeArgs<'_, AnyMemory>,
    ) -> Result {
        // SAFETY: the rules are the same.
        unsafe { device.0.merge(&mut parts(programs), args) }
    }
}

macro_rules! passed_on {
    ($($variant:ident($spec:ty)),+) => {
        /// The other operators of `device`, as those of the [`AnyDevice`] that holds it.
        fn passed_on<D: Backend>(device: &D) -> Operators<AnyDevice> {
            let (inner, mut operators) = (D::Source::operators(device), Operators::new());
            $(if let Some(kernels) = inner.get::<$spec>() {
                operators = operators.with(Inner(Arc::clone(kernels)));
            })+
            operators
        }
    };
}
heedful_kernels::operators!(passed_on);

/// The kernels or the plan of the device inside.
struct Inner<T>(T);

fn inner<D: Backend>(device: &AnyDevice) -> Result<&D> {
    device.downcast_ref().ok_or_else(|| foreign("operator"))
}

impl<D: Backend, O: Operator> OperatorKernels<AnyDevice, O>
    for Inner<Arc<dyn OperatorKernels<D, O>>>
{
    fn keys(&self, device: &AnyDevice, spec: &O, bucket: &Bucket) -> Result<Vec<KernelKey<O>>> {
        self.0.keys(inner(device)?, spec, bucket)
    }

    fn source(&self, device: &AnyDevice, key: &KernelKey<O>) -> Result<AnySource> {
        Ok(AnySource(Box::new(self.0.source(inner(device)?, key)?)))
    }

    fn new_plan(
        &self,
        device: &AnyDevice,
        spec: &O,
        bucket: &Bucket,
        programs: Vec<Compiled<AnyDevice, O>>,
    ) -> Result<Box<dyn OperatorPlan<AnyDevice, O>>> {
        let programs = inner_programs(parts(&programs))?;
        Ok(Box::new(Inner(self.0.new_plan(inner(device)?, spec, bucket, programs)?)))
    }
}

impl<D: Backend, O: Operator> OperatorPlan<AnyDevice, O> for Inner<Box<dyn OperatorPlan<D, O>>> {
    fn lower(&mut self, device: &AnyDevice, batch: &O::Batch) -> Result {
        self.0.lower(inner(device)?, batch)
    }

    fn bytes(&self) -> usize {
        self.0.bytes()
    }

    unsafe fn run(&mut self, device: &AnyDevice, args: O::Args<'_, AnyMemory>) -> Result {
        let args = O::inner_args::<AnyMemory, D::Memory>(args)?;
        // SAFETY: the caller's promise holds for the same plan and the same bytes.
        unsafe { self.0.run(inner(device)?, args) }
    }
}

fn parts<S: Copy>(
    programs: &[Compiled<AnyDevice, S>],
) -> impl Iterator<Item = (KernelKey<S>, &AnyProgram)> {
    programs.iter().map(|compiled| (compiled.key, &*compiled.program))
}

impl fmt::Debug for AnyDevice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("AnyDevice").field(self.info()).finish()
    }
}
