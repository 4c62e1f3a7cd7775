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
mod records;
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

use crate::{
    AppendArgs, AttendArgs, Bucket, CheckedBatch, Compiled, DType, Feature, KernelKey, Kernels,
    KeyLists, MergeArgs, Operation, Role, Spec, Tile, Tiles,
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

    fn features(_: &D) -> Vec<Feature> {
        use Feature::*;
        let later = [KeyRanges, KeyLists, Invariant, Int8, Scales, Q8_0, Q4_0, InfiniteLse];
        [Feature::BASELINE, &later].concat()
    }

    fn keys(
        device: &D,
        operation: Operation,
        spec: &Spec,
        bucket: &Bucket,
        tiles: &Tiles,
    ) -> Result<Vec<KernelKey>, DeviceError> {
        tiling::check_limits(spec, device.limits())?;
        let appended = |dim, stored, format| {
            let spec = Spec::new(spec.kv_heads, spec.kv_heads, dim, spec.dtype);
            spec.with_kv_dtype(stored).with_kv_format(format)
        };
        let mut result = Spec::new(spec.q_heads, 1, spec.v_head_dim, spec.dtype);
        let mut keys = vec![stage_key()];
        match operation {
            Operation::Attend => {
                (result.sinks, result.alibi) = (spec.sinks, spec.alibi);
                keys.push(KernelKey::new(Role::Reduce, result));
                keys.extend(spec.key_lists.map(|_| repeats_key()));
                keys.extend(attend_keys(device.limits(), spec, bucket, tiles)?);
            }
            Operation::AppendKeys => {
                let new_keys = appended(spec.head_dim, spec.k_dtype, spec.k_format);
                keys.push(KernelKey::new(Role::AppendKeys, new_keys));
            }
            Operation::AppendValues => {
                let values = appended(spec.v_head_dim, spec.v_dtype, spec.v_format);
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

/// Where each operation's programs are among its keys. Attention's own come after these.
const STAGE: usize = 0;
const WRITER: usize = 1;
/// Only with key lists.
const REPEATS: usize = 2;

/// The program that stages oversized inputs copies bytes, so every spec shares it.
fn stage_key() -> KernelKey {
    KernelKey::new(Role::Reduce, Spec::new(1, 1, 1, DType::F32)).with_variant(1)
}

fn repeats_key() -> KernelKey {
    stage_key().with_variant(2)
}

/// With static shapes each kernel compiles in how many tokens a wave takes. Otherwise all buckets
/// share programs.
fn attend_keys(
    limits: &WgpuLimits,
    spec: &Spec,
    bucket: &Bucket,
    tiles: &Tiles,
) -> Result<Vec<KernelKey>, DeviceError> {
    // Reduce adds the sinks, and the rest matter only to the plan.
    let attending = Spec {
        sinks: false,
        invariant: false,
        key_ranges: spec.key_ranges.map(|_| 0),
        key_lists: spec.key_lists.map(|lists| KeyLists { entries: 0, ..lists }),
        ..*spec
    };
    let key = |role, tile, axes| {
        let axes = if limits.static_shapes { axes } else { Bucket::default() };
        KernelKey::new(role, attending).with_tile(tile).with_bucket(axes)
    };
    let (by_seqs, by_tokens) =
        (Bucket::new(bucket.seqs, 0, 0, 0), Bucket::new(0, bucket.tokens, 0, 0));
    let mut keys = Vec::new();
    match tiling::choose(spec, Role::Decode, tiles.decode, limits)? {
        // A token with a list of its own is served alone, however many its sequence has.
        Some(tile) if spec.key_lists.is_some() => {
            return Ok(vec![key(Role::Decode, tile, by_tokens)]);
        }
        Some(tile) => keys.push(key(Role::Decode, tile, by_seqs)),
        None => {}
    }
    if bucket.query_len > 1 || keys.is_empty() {
        let tile = tiling::choose(spec, Role::Prefill, tiles.prefill, limits)?;
        let tile = tile.ok_or_else(|| tiling::no_tile_fits(spec, limits))?;
        keys.push(key(Role::Prefill, tile, by_tokens));
    }
    Ok(keys)
}
