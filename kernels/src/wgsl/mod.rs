//! The kernels for devices that compile WGSL.
//!
//! Attention takes two launches. Prefill or decode leaves a softmax state for each row and split
//! in f32, and reduce joins them and writes the caller's tensors. So no program needs more than
//! WebGPU's eight bindings, and Q, K and V may share a buffer with the output, which wgpu allows in
//! no single dispatch. A step whose states would be large runs in waves that reuse the memory.

mod append;
mod attend;
mod bindings;
mod input;
mod launch;
mod merge;
mod pieces;
mod plan;
mod policy;
mod program;
mod records;
mod recurrent;
mod scratch;
mod source;
mod stage;
mod tiling;
mod waves;

use heedful_hal::{
    Device, DeviceError, Handover,
    wgpu::{WgpuLimits, WgpuMemory, WgslSource},
};
use launch::Kernel;
use plan::Plan;
use program::STAGE;

use crate::{
    AppendArgs, AttendArgs, Bucket, CheckedBatch, Compiled, Feature, KernelKey, Kernels, MergeArgs,
    Operation, Operators, Role, Spec, Tile, Tiles,
};

impl<D> Kernels<D> for WgslSource
where
    D: Device<Source = Self, Memory = WgpuMemory, Limits = WgpuLimits>,
{
    type Plan = Plan<D>;

    fn features(_: &D) -> Vec<Feature> {
        Feature::of_gpus()
    }

    fn operators(_: &D) -> Operators<D> {
        recurrent::operators()
    }

    fn keys(
        device: &D,
        operation: Operation,
        spec: &Spec,
        bucket: &Bucket,
        tiles: &Tiles,
    ) -> Result<Vec<KernelKey>, DeviceError> {
        program::keys(device.limits(), operation, spec, bucket, tiles)
    }

    fn source(device: &D, key: &KernelKey) -> Result<Self, DeviceError> {
        source::generate(key, device.limits())
    }

    fn tile_candidates(device: &D, spec: &Spec, role: Role) -> Vec<Tile> {
        tiling::candidates(spec, role, device.limits())
    }

    fn new_plan(
        _: &D,
        spec: &Spec,
        _: &Bucket,
        programs: Vec<Compiled<D>>,
    ) -> Result<Plan<D>, DeviceError> {
        Ok(Plan::new(*spec, programs))
    }

    fn lower(device: &D, plan: &mut Plan<D>, batch: &CheckedBatch) -> Result<(), DeviceError> {
        plan.lower(device, batch)
    }

    fn plan_bytes(plan: &Plan<D>) -> usize {
        plan.bytes()
    }

    unsafe fn attend(
        device: &D,
        plan: &mut Plan<D>,
        args: AttendArgs<'_, WgpuMemory>,
    ) -> Result<(), DeviceError> {
        // SAFETY: the caller's promises are the ones that this needs.
        let queued = unsafe { attend::run(device, plan, args) };
        queued.and(Kernel::new(device, &plan.programs[STAGE]).hand_over(Handover::Now))
    }

    unsafe fn append(
        device: &D,
        programs: &[Compiled<D>],
        args: AppendArgs<'_, WgpuMemory>,
    ) -> Result<(), DeviceError> {
        // SAFETY: the caller's promises are the ones that this needs.
        let queued = unsafe { append::run(device, programs, args) };
        // The layer's attention follows, and can take this along.
        queued.and(Kernel::new(device, &programs[STAGE]).hand_over(Handover::BeforeUse))
    }

    unsafe fn merge(
        device: &D,
        programs: &[Compiled<D>],
        args: MergeArgs<'_, WgpuMemory>,
    ) -> Result<(), DeviceError> {
        // SAFETY: the caller's promises are the ones that this needs.
        let queued = unsafe { merge::run(device, programs, args) };
        queued.and(Kernel::new(device, &programs[STAGE]).hand_over(Handover::Now))
    }
}
