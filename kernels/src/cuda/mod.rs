//! The kernels for CUDA, and for any device that compiles the same source.

mod params;
mod plan;
mod schedule;
mod source;
mod tiling;
mod work;

use heedful_hal::{
    Device, DeviceError, Launch, ViewMut,
    cuda::{CudaLimits, CudaMemory, CudaSource},
};
use params::{AppendParams, MergeParams};
use plan::CudaPlan;
use schedule::Decoding;

use crate::{
    AppendArgs, AttendArgs, Bucket, CheckedBatch, Compiled, KernelKey, Kernels, MergeArgs,
    Operation, Role, Spec, Tile, Tiles,
};

impl<D> Kernels<D> for CudaSource
where
    D: Device<Source = Self, Memory = CudaMemory, Limits = CudaLimits>,
{
    type Plan = CudaPlan<D>;

    fn keys(
        device: &D,
        operation: Operation,
        spec: &Spec,
        bucket: &Bucket,
        tiles: &Tiles,
    ) -> Result<Vec<KernelKey>, DeviceError> {
        // These see one tensor, so their specs keep only its heads and types.
        let per_token = |role, heads, dim, stored| {
            let spec = Spec::new(heads, heads, dim, spec.dtype).with_kv_dtype(stored);
            vec![KernelKey::new(role, spec).with_bucket(Bucket::new(0, bucket.tokens, 0, 0))]
        };
        let append = |dim, stored| per_token(Role::AppendKeys, spec.kv_heads, dim, stored);
        Ok(match operation {
            Operation::Attend => attention_keys(device.limits(), spec, bucket, tiles)?,
            Operation::AppendKeys => append(spec.head_dim, spec.k_dtype),
            Operation::AppendValues => append(spec.v_head_dim, spec.v_dtype),
            Operation::Merge => per_token(Role::Merge, spec.q_heads, spec.v_head_dim, spec.dtype),
        })
    }

    fn source(_: &D, key: &KernelKey) -> Result<Self, DeviceError> {
        Ok(source::generate(key))
    }

    fn tile_candidates(device: &D, spec: &Spec, role: Role) -> Vec<Tile> {
        match role {
            Role::Prefill | Role::Decode => tiling::candidates(device.limits(), spec, role),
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
        if key.bucket.tokens == 0 {
            return Ok(());
        }
        let params = AppendParams::new(&key.spec, &args)?;
        let (inputs, mut outputs) = ([args.slots, args.new.view], [args.cache.view]);
        let launch = Launch::new(schedule::grid(key)?, &inputs, &mut outputs, &params);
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
        let launch = Launch::new(schedule::grid(key)?, &inputs, &mut outputs, &params);
        // SAFETY: each block stays within its own token of tensors that the caller has checked.
        unsafe { device.launch(program, launch) }
    }
}

/// What is bound as `lse` when the caller wants none.
fn no_memory() -> CudaMemory {
    // SAFETY: an empty range is valid anywhere.
    unsafe { CudaMemory::from_raw(0, 0) }
}

/// Prefill if the bucket can hold a sequence for it, decode, and reduce if keys can be split.
fn attention_keys(
    limits: &CudaLimits,
    spec: &Spec,
    bucket: &Bucket,
    tiles: &Tiles,
) -> Result<Vec<KernelKey>, DeviceError> {
    let prefill_tile = tiling::choose(limits, spec, Role::Prefill, tiles.prefill)?;
    let decode_tile = tiling::choose(limits, spec, Role::Decode, tiles.decode)?;
    let decoding = Decoding::new(spec, decode_tile);
    let decode_bucket = decoding.bucket(bucket);
    let key = |role, tile, bucket| KernelKey::new(role, *spec).with_tile(tile).with_bucket(bucket);

    let mut keys = Vec::new();
    if bucket.query_len.min(bucket.tokens) > decoding.max_tokens {
        keys.push(key(Role::Prefill, prefill_tile, schedule::prefill_bucket(bucket, &decoding)));
    }
    keys.push(key(Role::Decode, decode_tile, decode_bucket));
    if decoding.partials(&decode_bucket) > 0 {
        keys.push(key(Role::Reduce, decode_tile, decode_bucket));
    }
    plan::page_capacity(spec, bucket)?;
    keys.iter().try_for_each(|key| schedule::grid(key).map(drop))?;
    Ok(keys)
}
