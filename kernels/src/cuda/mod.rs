//! The kernels for CUDA, and for any device that compiles the same source.

mod params;
mod plan;
mod policy;
mod program;
mod records;
mod recurrent;
mod source;
mod stored;
mod tiling;

use heedful_hal::{
    Device, DeviceError, Launch, View, ViewMut,
    cuda::{CudaLimits, CudaMemory, CudaSource},
};
use params::{AppendParams, MergeParams, no_memory};
use plan::CudaPlan;

use crate::{
    AppendArgs, AppendScales, AttendArgs, Bucket, CheckedBatch, Compiled, Feature, KernelKey,
    Kernels, MergeArgs, Operation, Operators, Phase, Role, Spec, Tile, Tiles,
};

impl<D> Kernels<D> for CudaSource
where
    D: Device<Source = Self, Memory = CudaMemory, Limits = CudaLimits>,
{
    type Plan = CudaPlan<D>;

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

    fn source(_: &D, key: &KernelKey) -> Result<Self, DeviceError> {
        Ok(source::generate(key))
    }

    fn tile_candidates(device: &D, spec: &Spec, role: Role) -> Vec<Tile> {
        match role {
            Role::Prefill => tiling::candidates(device.limits(), spec, Phase::Prefill),
            Role::Decode => tiling::candidates(device.limits(), spec, Phase::Decode),
            _ => Vec::new(),
        }
    }

    fn new_plan(
        device: &D,
        spec: &Spec,
        bucket: &Bucket,
        programs: Vec<Compiled<D>>,
    ) -> Result<Self::Plan, DeviceError> {
        CudaPlan::new(device, spec, bucket, programs)
    }

    fn lower(device: &D, plan: &mut Self::Plan, batch: &CheckedBatch) -> Result<(), DeviceError> {
        plan.lower(device, batch)
    }

    fn plan_bytes(plan: &Self::Plan) -> usize {
        plan.bytes()
    }

    unsafe fn attend(
        device: &D,
        plan: &mut Self::Plan,
        args: AttendArgs<'_, CudaMemory>,
    ) -> Result<(), DeviceError> {
        // SAFETY: the caller's promise.
        unsafe { plan.attend(device, args) }
    }

    unsafe fn append(
        device: &D,
        programs: &[Compiled<D>],
        args: AppendArgs<'_, CudaMemory>,
    ) -> Result<(), DeviceError> {
        let Compiled { key, program } = &programs[0];
        let params = AppendParams::new(&key.spec, &args)?;
        let AppendArgs { new, mut cache, slots, mut scales, .. } = args;
        let (unread, mut unwritten) = (no_memory(), no_memory());
        let (mut given, mut computed) = (View::new(&unread), ViewMut::new(&mut unwritten));
        match &mut scales {
            Some(AppendScales::Given(scales)) => given = scales.view,
            Some(AppendScales::Computed(scales)) => computed = scales.view.reborrow(),
            None => {}
        }
        let (inputs, mut outputs) = ([slots, new.view, given], [cache.view.reborrow(), computed]);
        let tokens = new.shape[0] * new.shape[1];
        let launch = Launch::new([tokens as u32, 1, 1], &inputs, &mut outputs, &params);
        // SAFETY: there is a slot for each block, and the caller vouches for the slots.
        unsafe { device.launch(program, launch) }
    }

    unsafe fn merge(
        device: &D,
        programs: &[Compiled<D>],
        args: MergeArgs<'_, CudaMemory>,
    ) -> Result<(), DeviceError> {
        let Compiled { key, program } = &programs[0];
        let params = MergeParams::new(&key.spec, &args)?;
        let MergeArgs { outs, lses, mut out, mut lse } = args;
        let mut nothing = no_memory();
        let lse = lse.as_mut().map_or(ViewMut::new(&mut nothing), |lse| lse.view.reborrow());
        let (inputs, mut outputs) = ([outs.view, lses.view], [out.view.reborrow(), lse]);
        let launch = Launch::new([outs.shape[1] as u32, 1, 1], &inputs, &mut outputs, &params);
        // SAFETY: each block stays within its own token of tensors that the caller has checked.
        unsafe { device.launch(program, launch) }
    }
}
