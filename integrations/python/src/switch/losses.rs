//! The calls on which PyTorch's own kernel is the faster, as `benchmarks/switch.py` finds them.
//!
//! The rules are fixed rather than timed, so that a program gives the same bits in every run.

use std::sync::LazyLock;

use heedful::{DType, Products, SimdLevel, Spec, hal::cpu::CpuLimits};

/// Up to this many rows to a KV head, a call only streams its keys, which Heedful does faster.
const DECODE_ROWS: usize = 12;
/// With fewer rows in all, passing a call back would cost about as much as serving it loses.
const FEW_ROWS: usize = 256;
/// Up to this many keys, the time goes on reading each query and writing its result.
const FEW_KEYS: usize = 32;
/// Past this head size, a call is little but two large products.
const WIDE_HEAD: usize = 256;

#[derive(Default)]
struct Processor {
    /// MKL, which has PyTorch's products, uses AVX-512 only on Intel's.
    is_amd: bool,
    has_amx: bool,
}

#[cfg(target_arch = "x86_64")]
static PROCESSOR: LazyLock<Processor> = LazyLock::new(|| Processor {
    is_amd: is_x86_feature_detected!("sse4a"),
    has_amx: is_x86_feature_detected!("avx512bf16")
        && std::arch::x86_64::__cpuid_count(7, 0).edx & 1 << 22 != 0,
});
#[cfg(not(target_arch = "x86_64"))]
static PROCESSOR: LazyLock<Processor> = LazyLock::new(Processor::default);

/// Why PyTorch should keep a call, if it should.
pub fn loss(
    limits: &CpuLimits,
    spec: &Spec,
    [batch, tokens, keys]: [usize; 3],
    has_mask: bool,
) -> Option<&'static str> {
    let (Spec { head_dim, .. }, Processor { is_amd, has_amx }) = (*spec, &*PROCESSOR);
    let rows = tokens * spec.group_size();
    if rows <= DECODE_ROWS || batch * spec.kv_heads * rows < FEW_ROWS {
        return None;
    }
    let is_avx512 = limits.simd == SimdLevel::Avx512;
    let has_equal_vectors = !(*is_amd && is_avx512);
    let is_f32 = spec.dtype == DType::F32;
    if keys <= 2 || is_f32 && keys <= 4 {
        return Some("PyTorch is as fast on 4 keys or fewer");
    }
    if *has_amx && !is_f32 && limits.products != Products::Amx {
        return Some("PyTorch uses AMX, and Heedful's products do not");
    }
    if head_dim > WIDE_HEAD && if is_f32 { has_equal_vectors } else { *has_amx } {
        return Some("PyTorch is as fast on heads over 256, on this CPU");
    }
    // PyTorch takes a pass of its own for a mask.
    if is_f32 && keys <= FEW_KEYS && (head_dim <= 16 || has_equal_vectors && !has_mask) {
        return Some("PyTorch is as fast in float32 on 32 keys or fewer");
    }
    let wastes_lanes = is_avx512 && head_dim < 64 && !head_dim.is_multiple_of(16);
    (is_f32 && has_equal_vectors && wastes_lanes)
        .then_some("PyTorch is faster on small heads that are no multiple of 16, on this CPU")
}
