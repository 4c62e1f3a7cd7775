//! Turns a key into a program: a prelude of constants and types, between fixed files.

use heedful_hal::cuda::CudaSource;
use heedful_shaders::cuda as shaders;

use super::{
    schedule::{self, Decoding},
    tiling::{Family, WARP},
};
use crate::{KernelKey, Role};

/// Threads in a block of merge or append.
const TOKEN_THREADS: usize = 128;

pub fn generate(key: &KernelKey) -> CudaSource {
    let KernelKey { role, spec, tile, bucket, .. } = key;
    let family = Family::of(spec);
    let (entry, kernel, threads, shared_bytes) = match role {
        Role::Prefill | Role::Decode => {
            let (entry, kernel) = match family {
                Family::TensorCore => ("attend_tensor_core", shaders::TENSOR_CORE),
                Family::General => ("attend_general", shaders::GENERAL),
            };
            (entry, kernel, family.threads(*tile), family.shared_bytes(spec, *tile))
        }
        Role::Reduce => ("reduce", shaders::REDUCE, WARP, 0),
        Role::Merge => ("merge", shaders::MERGE, TOKEN_THREADS, 0),
        Role::AppendKeys | Role::AppendValues => ("append", shaders::APPEND, TOKEN_THREADS, 0),
    };
    let partial_rows = Decoding::new(spec, *tile).partial_rows(bucket);
    let [staged_k, staged_v] = family.staged(spec);

    let types = [
        ("Q", spec.dtype),
        ("K", spec.k_dtype),
        ("V", spec.v_dtype),
        ("StagedK", staged_k),
        ("StagedV", staged_v),
    ];
    let numbers = [
        ("Q_HEADS", spec.q_heads),
        ("KV_HEADS", spec.kv_heads),
        ("HEAD_DIM", spec.head_dim),
        ("V_DIM", spec.v_head_dim),
        ("PAGE_SIZE", spec.page_size.unwrap_or(0)),
        ("TILE_ROWS", tile.rows),
        ("TILE_KEYS", tile.keys),
        ("THREADS", threads),
        ("SHARED_BYTES", shared_bytes),
        ("CAPACITY", schedule::capacity(key)),
        ("PARTIAL_ROWS", partial_rows),
    ];
    let switches = [
        ("CAN_SPLIT", partial_rows > 0),
        ("HAS_SOFTCAP", spec.softcap),
        ("HAS_SINKS", spec.sinks),
        ("HAS_ALIBI", spec.alibi),
        ("HAS_MASK", spec.mask),
        ("HAS_BIAS", spec.bias),
    ];
    let mut text = String::from(shaders::BASE);
    text.extend(types.map(|(name, of)| format!("using {name} = {};\n", of.name().to_uppercase())));
    text.extend(numbers.map(|(name, value)| format!("constexpr int {name} = {value};\n")));
    text.extend(switches.map(|(name, value)| format!("constexpr bool {name} = {value};\n")));
    text.push_str(kernel);
    CudaSource::new(text, entry, threads as u32).with_shared_bytes(shared_bytes)
}
