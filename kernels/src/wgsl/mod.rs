//! The kernels for devices that compile WGSL.
//!
//! Attention takes two launches. Prefill or decode leaves a softmax state for each row and split
//! in f32, and reduce joins them and writes the caller's tensors. So no program needs more than
//! WebGPU's eight bindings, and Q, K and V may share a buffer with the output, which wgpu allows in
//! no single dispatch. A step whose states would be large runs in waves that reuse the memory.

mod append;
mod attend;
mod input;
mod launch;
mod merge;
mod plan;
mod scratch;
mod source;
mod tiling;
mod work;

use heedful_hal::{
    Device, DeviceError,
    wgpu::{WgpuLimits, WgpuMemory, WgslSource},
};
use plan::Plan;

use crate::{
    AppendArgs, AttendArgs, Bucket, CheckedBatch, Compiled, DType, KernelKey, Kernels, MergeArgs,
    Operation, Role, Spec, Tile, Tiles,
};

/// A device that these kernels run on.
pub trait WgslDevice:
    Device<Source = WgslSource, Memory = WgpuMemory, Limits = WgpuLimits>
{
}

impl<D: Device<Source = WgslSource, Memory = WgpuMemory, Limits = WgpuLimits>> WgslDevice for D {}

impl<D> Kernels<D> for WgslSource
where
    D: Device<Source = Self, Memory = WgpuMemory, Limits = WgpuLimits>,
{
    type Plan = Plan<D>;

    fn keys(
        device: &D,
        operation: Operation,
        spec: &Spec,
        bucket: &Bucket,
        tiles: &Tiles,
    ) -> Result<Vec<KernelKey>, DeviceError> {
        tiling::check_limits(device.limits())?;
        let appended = |dim, stored| {
            Spec::new(spec.kv_heads, spec.kv_heads, dim, spec.dtype).with_kv_dtype(stored)
        };
        let mut result = Spec::new(spec.q_heads, 1, spec.v_head_dim, spec.dtype);
        let mut keys = vec![stage_key()];
        match operation {
            Operation::Attend => {
                (result.sinks, result.alibi) = (spec.sinks, spec.alibi);
                keys.push(KernelKey::new(Role::Reduce, result));
                keys.extend(attend_keys(device.limits(), spec, bucket, tiles)?);
            }
            Operation::AppendKeys => {
                keys.push(KernelKey::new(Role::AppendKeys, appended(spec.head_dim, spec.k_dtype)));
            }
            Operation::AppendValues => {
                let values = appended(spec.v_head_dim, spec.v_dtype);
                keys.push(KernelKey::new(Role::AppendValues, values));
            }
            Operation::Merge => keys.push(KernelKey::new(Role::Merge, result)),
        }
        Ok(keys)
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
        unsafe { attend::run(device, plan, args) }
    }

    unsafe fn append(
        device: &D,
        programs: &[Compiled<D>],
        args: AppendArgs<'_, WgpuMemory>,
    ) -> Result<(), DeviceError> {
        // SAFETY: the caller's promises are the ones that this needs.
        unsafe { append::run(device, programs, args) }
    }

    unsafe fn merge(
        device: &D,
        programs: &[Compiled<D>],
        args: MergeArgs<'_, WgpuMemory>,
    ) -> Result<(), DeviceError> {
        // SAFETY: the caller's promises are the ones that this needs.
        unsafe { merge::run(device, programs, args) }
    }
}

/// Where each operation's programs are among its keys. Attention's own come after these.
const STAGE: usize = 0;
const WRITER: usize = 1;

/// The program that stages oversized inputs copies bytes, so every spec shares it.
fn stage_key() -> KernelKey {
    KernelKey::new(Role::Reduce, Spec::new(1, 1, 1, DType::F32)).with_variant(1)
}

/// Each kernel compiles in how many tokens a launch takes, and no other axis of the bucket.
fn attend_keys(
    limits: &WgpuLimits,
    spec: &Spec,
    bucket: &Bucket,
    tiles: &Tiles,
) -> Result<Vec<KernelKey>, DeviceError> {
    // Reduce adds the sinks.
    let attending = Spec { sinks: false, ..*spec };
    let key =
        |role, tile, bucket| KernelKey::new(role, attending).with_tile(tile).with_bucket(bucket);
    let decode = tiling::choose(spec, Role::Decode, tiles.decode, limits)?;
    let mut keys = Vec::from_iter(
        decode.map(|tile| key(Role::Decode, tile, Bucket::new(bucket.seqs, 0, 0, 0))),
    );
    if bucket.query_len > 1 || decode.is_none() {
        let tile = tiling::choose(spec, Role::Prefill, tiles.prefill, limits)?;
        let tile = tile.ok_or_else(|| tiling::no_tile_fits(spec, limits))?;
        keys.push(key(Role::Prefill, tile, Bucket::new(0, bucket.tokens, 0, 0)));
    }
    Ok(keys)
}
