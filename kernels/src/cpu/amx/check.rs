//! One small step on tiles and in f32, before a process trusts its tiles.

use std::sync::{Arc, LazyLock};

use heedful_hal::{
    Device, DeviceError, View, ViewMut,
    cpu::{Cpu, CpuSource, Products, SimdLevel},
    warn,
};

use super::kernel;
use crate::{
    AttendArgs, CheckedBatch, CheckedSequence, Compiled, DType, KernelKey, Mask, Operand, Role,
    Span, Spec,
    cpu::{
        blocking::{PREFILL_TILES, Shape},
        plan::CpuPlan,
        prefill,
        product::Single,
        simd::{Simd, avx512::Avx512},
    },
};

/// A whole panel and a part of one, on several blocks of which the last is an edge.
const ROWS: usize = 40;
const KEYS: usize = 150;
const DIM: usize = 32;

/// Values lie within 1, and this is the tolerance of an f32 query.
const MOST_ERROR: f32 = 5e-5;

/// Whether tiles give what f32 gives. If not, this warns once, and prefill stays in f32.
pub fn agrees_with_f32() -> bool {
    static AGREES: LazyLock<bool> = LazyLock::new(|| {
        let fault = match largest_error() {
            Ok(error) if error <= MOST_ERROR => return true,
            Ok(error) => format!("they differ from f32 by {error}"),
            Err(error) => error.to_string(),
        };
        warn(format_args!("AMX tiles are not used, since {fault}"));
        false
    });
    *AGREES
}

fn largest_error() -> Result<f32, DeviceError> {
    let cpu = Cpu::builder().threads(1).simd(SimdLevel::Avx512).products(Products::Amx).build()?;
    let spec = Spec::new(1, 1, DIM, DType::F32).with_kv_dtype(DType::F16);
    let key = KernelKey::new(Role::Prefill, spec).with_tile(PREFILL_TILES[PREFILL_TILES.len() - 1]);
    let tiles = kernel::source(&key).expect("the device has tiles");
    let vectors = prefill::source::<Avx512, Single<Avx512>>(&key);
    let on_tiles = attend(&cpu, key, tiles, kernel::shape(&spec))?;
    let in_f32 = attend(&cpu, key, vectors, Shape::of_vectors(Avx512::PANEL_ROWS, 1))?;
    let errors = on_tiles.iter().zip(in_f32).map(|(a, b)| (a - b).abs());
    Ok(errors.max_by(f32::total_cmp).unwrap_or(f32::NAN))
}

fn attend(
    cpu: &Cpu,
    key: KernelKey,
    source: CpuSource,
    shape: Shape,
) -> Result<Vec<f32>, DeviceError> {
    // One short prompt launches only prefill, so its program may stand in for the others.
    let program = Arc::new(cpu.compile(&source)?);
    let programs = [Role::Prefill, Role::Decode, Role::Reduce]
        .map(|role| Compiled { key: KernelKey { role, ..key }, program: Arc::clone(&program) });
    let batch = &CheckedBatch {
        mask: Mask::causal(),
        sequences: vec![CheckedSequence {
            queries: Span { len: ROWS, ..Span::default() },
            keys: Span { len: KEYS, ..Span::default() },
            q_offset: (KEYS - ROWS) as i64,
            visible: 0..KEYS,
            ..CheckedSequence::default()
        }],
        ..CheckedBatch::default()
    };
    let mut plan = CpuPlan::new(cpu, shape, &programs)?;
    plan.lower(batch)?;

    let values = Vec::from_iter((0..KEYS * DIM).map(|i| ((i * i % 1009) as f32).sin()));
    let (kv, mut out) = (DType::F16.encode_all(&values), vec![0f32; ROWS * DIM]);
    let q = bytemuck::cast_slice(&values[..ROWS * DIM]);
    let args = AttendArgs {
        batch,
        q: head(View::new(q), ROWS),
        k: head(View::new(&kv[..]), KEYS),
        v: head(View::new(&kv[..]), KEYS),
        out: head(ViewMut::new(bytemuck::cast_slice_mut(&mut out)), ROWS),
        lse: None,
        scale: 0.25,
        v_scale: 1.0,
        softcap: None,
        sinks: None,
        alibi_slopes: None,
        mask: None,
        bias: None,
        key_indices: None,
        k_scales: None,
        v_scales: None,
    };
    // SAFETY: the tensors hold the batch that has just been lowered.
    unsafe { plan.attend(cpu, args) }?;
    Ok(out)
}

fn head<V>(view: V, tokens: usize) -> Operand<V> {
    Operand { view, shape: [1, tokens, 1, DIM], strides: [0, DIM, 0] }
}
