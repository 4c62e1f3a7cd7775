//! [`Device`] and [`Kernels`] as one object-safe trait, which every back end has.

use std::{any::Any, sync::Arc};

use heedful_hal::{DeviceError, DeviceInfo, Launch, View, ViewMut};
use heedful_kernels::{
    AppendArgs, AttendArgs, CheckedBatch, Compiled, KernelKey, Kernels, MergeArgs, Operation,
    Phase, Role, Tile, Tiles, Wraps,
};

use super::AnyMemory;
use crate::{Backend, Bucket, Feature, Mask, Spec};

pub(super) type Result<T = ()> = std::result::Result<T, DeviceError>;
type Programs<'a, 'p> = &'a mut dyn Iterator<Item = (KernelKey, &'p AnyProgram)>;

/// The source of a program for an [`AnyDevice`](super::AnyDevice).
pub struct AnySource(pub(super) Box<dyn Any>);

/// A program that an [`AnyDevice`](super::AnyDevice) compiled.
pub struct AnyProgram(pub(super) Arc<dyn Any + Send + Sync>);

/// A step in the form that the kernels of an [`AnyDevice`](super::AnyDevice) read.
pub struct AnyPlan {
    pub(super) inner: Box<dyn Any + Send>,
    /// [`Kernels::plan_bytes`] of `inner`, which is asked without the device.
    pub(super) bytes: fn(&dyn Any) -> usize,
}

/// Each method is the one of its name in [`Device`](crate::Device) or [`Kernels`], with the same
/// rules of safety.
pub(super) trait Erased: Any + Send + Sync {
    fn info(&self) -> &DeviceInfo;
    fn alloc(&self, bytes: usize) -> Result<AnyMemory>;
    fn write(&self, target: ViewMut<'_, AnyMemory>, data: &[u8]) -> Result;
    fn read(&self, source: View<'_, AnyMemory>, data: &mut [u8]) -> Result;
    fn copy_within(
        &self,
        memory: ViewMut<'_, AnyMemory>,
        bytes: usize,
        copies: &[(usize, usize)],
    ) -> Result;
    fn compile(&self, source: &AnySource) -> Result<AnyProgram>;
    unsafe fn launch(&self, program: &AnyProgram, launch: Launch<'_, '_, AnyMemory>) -> Result;
    fn sync(&self) -> Result;
    fn disk_hits(&self) -> u64;

    fn features(&self) -> Vec<Feature>;
    fn keys(&self, _: Operation, _: &Spec, _: &Bucket, _: &Tiles) -> Result<Vec<KernelKey>>;
    fn source(&self, key: &KernelKey) -> Result<AnySource>;
    fn check_mask(&self, spec: &Spec, mask: &Mask, phase: Phase) -> Result;
    fn tile_candidates(&self, spec: &Spec, role: Role) -> Vec<Tile>;
    fn new_plan(&self, spec: &Spec, bucket: &Bucket, programs: Programs<'_, '_>)
    -> Result<AnyPlan>;
    fn lower(&self, plan: &mut AnyPlan, batch: &CheckedBatch) -> Result;
    unsafe fn attend(&self, plan: &mut AnyPlan, args: AttendArgs<'_, AnyMemory>) -> Result;
    unsafe fn append(&self, programs: Programs<'_, '_>, args: AppendArgs<'_, AnyMemory>) -> Result;
    unsafe fn merge(&self, programs: Programs<'_, '_>, args: MergeArgs<'_, AnyMemory>) -> Result;
}

/// A newtype, so that the methods above do not clash with those that they call.
pub(super) struct Held<D>(pub D);

impl<D: Backend> Erased for Held<D> {
    fn info(&self) -> &DeviceInfo {
        self.0.info()
    }

    fn alloc(&self, bytes: usize) -> Result<AnyMemory> {
        self.0.alloc(bytes).map(AnyMemory::new)
    }

    fn write(&self, target: ViewMut<'_, AnyMemory>, data: &[u8]) -> Result {
        self.0.write(AnyMemory::inner_view_mut(target)?, data)
    }

    fn read(&self, source: View<'_, AnyMemory>, data: &mut [u8]) -> Result {
        self.0.read(AnyMemory::inner_view(source)?, data)
    }

    fn copy_within(
        &self,
        memory: ViewMut<'_, AnyMemory>,
        bytes: usize,
        copies: &[(usize, usize)],
    ) -> Result {
        self.0.copy_within(AnyMemory::inner_view_mut(memory)?, bytes, copies)
    }

    fn compile(&self, source: &AnySource) -> Result<AnyProgram> {
        let source = source.0.downcast_ref().ok_or_else(|| foreign("source"))?;
        Ok(AnyProgram(Arc::new(self.0.compile(source)?)))
    }

    unsafe fn launch(&self, program: &AnyProgram, launch: Launch<'_, '_, AnyMemory>) -> Result {
        let program = program.0.downcast_ref().ok_or_else(|| foreign("program"))?;
        let inputs = launch.inputs.iter().copied().map(AnyMemory::inner_view);
        let inputs = inputs.collect::<Result<Vec<_>>>()?;
        let outputs = launch.outputs.iter_mut().map(ViewMut::reborrow);
        let mut outputs = outputs.map(AnyMemory::inner_view_mut).collect::<Result<Vec<_>>>()?;
        let Launch { grid, params, useful_threads, handover, .. } = launch;
        let (inputs, outputs) = (&inputs[..], &mut outputs[..]);
        let inner = Launch { grid, inputs, outputs, params, useful_threads, handover };
        // SAFETY: the caller vouches for this program on these very bytes.
        unsafe { self.0.launch(program, inner) }
    }

    fn sync(&self) -> Result {
        self.0.sync()
    }

    fn disk_hits(&self) -> u64 {
        self.0.disk_hits()
    }

    fn features(&self) -> Vec<Feature> {
        D::Source::features(&self.0)
    }

    fn keys(
        &self,
        operation: Operation,
        spec: &Spec,
        bucket: &Bucket,
        tiles: &Tiles,
    ) -> Result<Vec<KernelKey>> {
        D::Source::keys(&self.0, operation, spec, bucket, tiles)
    }

    fn source(&self, key: &KernelKey) -> Result<AnySource> {
        Ok(AnySource(Box::new(D::Source::source(&self.0, key)?)))
    }

    fn check_mask(&self, spec: &Spec, mask: &Mask, phase: Phase) -> Result {
        D::Source::check_mask(&self.0, spec, mask, phase)
    }

    fn tile_candidates(&self, spec: &Spec, role: Role) -> Vec<Tile> {
        D::Source::tile_candidates(&self.0, spec, role)
    }

    fn new_plan(
        &self,
        spec: &Spec,
        bucket: &Bucket,
        programs: Programs<'_, '_>,
    ) -> Result<AnyPlan> {
        let plan = D::Source::new_plan(&self.0, spec, bucket, inner_programs(programs)?)?;
        let bytes = |plan: &dyn Any| plan.downcast_ref().map_or(0, D::Source::plan_bytes);
        Ok(AnyPlan { inner: Box::new(plan), bytes })
    }

    fn lower(&self, plan: &mut AnyPlan, batch: &CheckedBatch) -> Result {
        D::Source::lower(&self.0, inner_plan(plan)?, batch)
    }

    unsafe fn attend(&self, plan: &mut AnyPlan, args: AttendArgs<'_, AnyMemory>) -> Result {
        let (plan, args) = (inner_plan(plan)?, AnyMemory::inner_attend(args)?);
        // SAFETY: the caller's promise holds for the same plan and the same bytes.
        unsafe { D::Source::attend(&self.0, plan, args) }
    }

    unsafe fn append(&self, programs: Programs<'_, '_>, args: AppendArgs<'_, AnyMemory>) -> Result {
        let (programs, args) = (inner_programs(programs)?, AnyMemory::inner_append(args)?);
        // SAFETY: the caller's promise holds for the same programs and the same bytes.
        unsafe { D::Source::append(&self.0, &programs, args) }
    }

    unsafe fn merge(&self, programs: Programs<'_, '_>, args: MergeArgs<'_, AnyMemory>) -> Result {
        let (programs, args) = (inner_programs(programs)?, AnyMemory::inner_merge(args)?);
        // SAFETY: the caller's promise holds for the same programs and the same bytes.
        unsafe { D::Source::merge(&self.0, &programs, args) }
    }
}

fn inner_plan<P: Any>(plan: &mut AnyPlan) -> Result<&mut P> {
    plan.inner.downcast_mut().ok_or_else(|| foreign("plan"))
}

pub(super) fn inner_programs<'p, D: Backend, S>(
    programs: impl Iterator<Item = (KernelKey<S>, &'p AnyProgram)>,
) -> Result<Vec<Compiled<D, S>>> {
    let inner = |(key, program): (_, &AnyProgram)| {
        let program = Arc::clone(&program.0).downcast().map_err(|_| foreign("program"))?;
        Ok(Compiled { key, program })
    };
    programs.map(inner).collect()
}

pub(super) fn foreign(what: &str) -> DeviceError {
    DeviceError::Invalid(format!("the {what} was made for another kind of device"))
}
