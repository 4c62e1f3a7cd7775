//! The programs of an operation, and what their keys mean.
//!
//! Buckets share programs, since grids are given at launch. On a device with static shapes each key
//! holds its bucket, whose capacity is then compiled in.

use heedful_hal::{DeviceError, cuda::CudaLimits};

use super::{policy, records::Capacities, stored::Stored, tiling};
use crate::{Bucket, KernelKey, Operation, Phase, Role, Spec, Tiles};

/// What a key's role and variant stand for.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Program {
    Attend {
        phase: Phase,
        joins_spans: bool,
    },
    /// Finds the tiles of one phase's items that masks hide.
    Survey(Phase),
    /// Finds the entries that key lists repeat.
    Repeats,
    Reduce,
    Merge,
    Append,
}

const JOINS_SPANS: u32 = 1;
const SURVEY: u32 = 2;
const REPEATS: u32 = 3;

impl Program {
    pub fn of(key: &KernelKey) -> Self {
        let phase = match key.role {
            Role::Prefill => Phase::Prefill,
            Role::Decode => Phase::Decode,
            Role::Reduce => return Self::Reduce,
            Role::Merge => return Self::Merge,
            _ => return Self::Append,
        };
        match key.variant {
            SURVEY => Self::Survey(phase),
            REPEATS => Self::Repeats,
            variant => Self::Attend { phase, joins_spans: variant == JOINS_SPANS },
        }
    }

    /// The phase whose items it takes, if it takes items.
    pub fn phase(self) -> Option<Phase> {
        match self {
            Self::Attend { phase, .. } | Self::Survey(phase) => Some(phase),
            Self::Repeats => Some(Phase::Decode),
            Self::Reduce | Self::Merge | Self::Append => None,
        }
    }
}

/// The keys of `operation`, in the order in which they are launched.
pub fn keys(
    limits: &CudaLimits,
    operation: Operation,
    spec: &Spec,
    bucket: &Bucket,
    tiles: &Tiles,
) -> Result<Vec<KernelKey>, DeviceError> {
    tiling::check_heads(spec)?;
    let [k, v] = Stored::both(spec);
    let append =
        |stored: Stored| KernelKey::new(Role::AppendKeys, stored.alone(spec.kv_heads, spec.dtype));
    let keys = match operation {
        Operation::Attend => attention_keys(limits, spec, bucket, tiles)?,
        Operation::AppendKeys => vec![append(k)],
        Operation::AppendValues => vec![append(v)],
        Operation::Merge => {
            let outputs = Spec::new(spec.q_heads, spec.q_heads, spec.v_head_dim, spec.dtype);
            vec![KernelKey::new(Role::Merge, outputs)]
        }
    };
    let compiled_in = if limits.static_shapes { *bucket } else { Bucket::default() };
    Ok(keys.into_iter().map(|key| key.with_bucket(compiled_in)).collect())
}

/// Prefill if the bucket can hold a sequence for it, decode, and reduce if keys can be split.
fn attention_keys(
    limits: &CudaLimits,
    spec: &Spec,
    bucket: &Bucket,
    tiles: &Tiles,
) -> Result<Vec<KernelKey>, DeviceError> {
    let prefill = tiling::choose(limits, spec, Phase::Prefill, tiles.prefill)?;
    let decode = tiling::choose(limits, spec, Phase::Decode, tiles.decode)?;
    let capacities = Capacities::new(spec, bucket, [prefill, decode])?;

    let mut keys = Vec::new();
    let prefills = (capacities.items[0] > 0).then_some((Phase::Prefill, Role::Prefill, prefill));
    for (phase, role, tile) in prefills.into_iter().chain([(Phase::Decode, Role::Decode, decode)]) {
        let key = KernelKey::new(role, *spec).with_tile(tile);
        keys.extend(policy::is_surveyed(spec).then(|| key.with_variant(SURVEY)));
        keys.extend(spec.key_lists.map(|_| key.with_variant(REPEATS)));
        let joins_spans = policy::joins_spans(spec, bucket, phase);
        keys.push(if joins_spans { key.with_variant(JOINS_SPANS) } else { key });
    }
    keys.extend((capacities.states > 0).then(|| KernelKey::new(Role::Reduce, *spec)));
    Ok(keys)
}
