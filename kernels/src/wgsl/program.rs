//! The programs of an operation, and what their keys mean.

use heedful_hal::{DeviceError, wgpu::WgpuLimits};

use super::{policy, records::Token, tiling};
use crate::{Bucket, DType, KernelKey, Operation, Role, Spec, Tiles};

const MAX_WAVE_TOKENS: usize = 1 << 16;

/// Where each operation's programs are among its keys. Attention's own come after these.
pub const STAGE: usize = 0;
pub const WRITER: usize = 1;
/// Only with key lists.
pub const REPEATS: usize = 2;

pub fn keys(
    limits: &WgpuLimits,
    operation: Operation,
    spec: &Spec,
    bucket: &Bucket,
    tiles: &Tiles,
) -> Result<Vec<KernelKey>, DeviceError> {
    tiling::check_limits(spec, limits)?;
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
            keys.extend(attend_keys(limits, spec, bucket, tiles)?);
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

/// The program that stages oversized inputs copies bytes, so every spec shares it.
pub fn stage_key() -> KernelKey {
    KernelKey::new(Role::Reduce, Spec::new(1, 1, 1, DType::F32)).with_variant(1)
}

pub fn repeats_key() -> KernelKey {
    stage_key().with_variant(2)
}

pub fn unstage_key() -> KernelKey {
    stage_key().with_variant(3)
}

/// With static shapes each kernel compiles in how many tokens a wave takes. Otherwise all buckets
/// share programs.
fn attend_keys(
    limits: &WgpuLimits,
    spec: &Spec,
    bucket: &Bucket,
    tiles: &Tiles,
) -> Result<Vec<KernelKey>, DeviceError> {
    let attending = policy::compiled_in(spec);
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

pub fn most_tokens(limits: &WgpuLimits) -> usize {
    MAX_WAVE_TOKENS.min(limits.binding_bytes / 8 / size_of::<Token>())
}

/// How many tokens a wave has room for, if that is compiled in.
pub fn static_tokens(key: &KernelKey, limits: &WgpuLimits) -> Option<usize> {
    let tokens = key.bucket.tokens.max(key.bucket.seqs);
    limits.static_shapes.then(|| tokens.min(most_tokens(limits)).max(1))
}
