//! Small known cases that an accelerator must get right before it serves.
//!
//! A driver's faults are silent and depend on the program, so the cases use the model's own spec.

use heedful_hal::DeviceKind;

use crate::{
    Attention, Backend, Batch, Cpu, DType, DeviceTensor, Error, Inputs, KvCache, KvLayout, Mask,
    Outputs, Result, Runtime, Sequence, Spec,
};

/// New tokens and keys: a prefill on a prefix that fits no tile, a decode that is long enough to
/// be split, and a query with no keys.
const SEQUENCES: [(usize, usize); 3] = [(37, 45), (1, 300), (1, 0)];

/// A cache holds whole pages, so larger ones would make the check as large as a real step.
const MAX_PAGE_SIZE: usize = 1024;

/// Mesa 22.3 ends a thread's loops after 65,535 turns. Attention shares its work out too well to
/// be sure of that many, but a merge visits its states one by one.
const MERGED_STATES: usize = 70_000;

/// Compares the device with the CPU on `spec`, using programs that `runtime` does not count.
pub(crate) fn run<D: Backend>(runtime: &Runtime<D>, spec: &Spec) -> Result<()> {
    let info = runtime.device().info();
    if info.kind == DeviceKind::Cpu {
        return Ok(());
    }
    let runtime = runtime.with_tuning(runtime.tuning().clone());
    for check in [check_long_loop, check_attention] {
        match check(&runtime, spec) {
            // What a device declines, it cannot get wrong.
            Ok(()) | Err(Error::Unsupported(_)) => {}
            Err(Error::SelfCheck(fault)) => {
                return Err(Error::SelfCheck(format!(
                    "{} failed its self-check: {fault}. Its driver ({}) is likely at fault: \
                     install a newer one, or use another device",
                    info.name, info.driver
                )));
            }
            Err(other) => return Err(other),
        }
    }
    Ok(())
}

fn check_long_loop<D: Backend>(runtime: &Runtime<D>, _: &Spec) -> Result<()> {
    let (device, spec) = (runtime.device(), Spec::new(1, 1, 1, DType::F32));
    let plan = Attention::new(runtime, spec)?.plan_merge(1)?;
    // The states weigh the same and only the last has a value, so their mean is 1.
    let mut values = vec![0.0; MERGED_STATES];
    values[MERGED_STATES - 1] = MERGED_STATES as f32;
    let outs = DeviceTensor::from_f32(device, DType::F32, &[MERGED_STATES, 1, 1, 1], &values)?;
    let lses = DeviceTensor::zeros(device, DType::F32, &[MERGED_STATES, 1, 1])?;
    let mut out = DeviceTensor::zeros(device, DType::F32, &[1, 1, 1])?;
    plan.merge_states(outs.view(), lses.view(), out.view_mut())?;
    let what = format!("after a loop of {MERGED_STATES} turns, a merge's out");
    compare(&what, &out.to_f32(device)?, &[1.0], 1e-2, 0.0)
}

fn check_attention<D: Backend>(runtime: &Runtime<D>, spec: &Spec) -> Result<()> {
    let mut spec = *spec;
    spec.page_size = spec.page_size.map(|size| size.min(MAX_PAGE_SIZE));
    let [out, lse] = attend(runtime, spec)?;
    let [cpu_out, cpu_lse] = attend(&Runtime::new(Cpu::builder().threads(1).build()?), spec)?;
    // Twice the stated tolerance, since the CPU may use its own share.
    let tolerance = match spec.dtype {
        DType::F32 => 1e-4,
        DType::F16 => 8e-3,
        _ => 6e-2,
    };
    let rms = (cpu_out.iter().map(|x| x * x).sum::<f32>() / cpu_out.len() as f32).sqrt();
    compare("attention's out", &out, &cpu_out, tolerance, rms)?;
    compare("attention's lse", &lse, &cpu_lse, tolerance, 1.0)
}

fn compare(what: &str, got: &[f32], expected: &[f32], tolerance: f32, floor: f32) -> Result<()> {
    let agrees = |(&got, &expected): (&f32, &f32)| {
        let is_near = (got - expected).abs() <= tolerance * (expected.abs() + floor);
        got == expected || (expected.is_finite() && is_near)
    };
    got.iter().zip(expected).position(|pair| !agrees(pair)).map_or(Ok(()), |i| {
        Err(Error::SelfCheck(format!("{what}[{i}] is {}, but should be {}", got[i], expected[i])))
    })
}

/// The `out` and `lse` of [`SEQUENCES`], on inputs that depend on `spec` alone.
fn attend<D: Backend>(runtime: &Runtime<D>, spec: Spec) -> Result<[Vec<f32>; 2]> {
    let (device, attention) = (runtime.device(), Attention::new(runtime, spec)?);
    let (batch, slots, pages) = lay_out(spec.page_size);
    let mut plan = attention.plan(&batch, Mask::causal())?;
    let (tokens, keys) = (batch.shape().tokens, batch.shape().keys);

    let mut noise = Noise(1);
    let mut random = |dtype, shape: &[usize], round: fn(f32) -> f32| {
        let values: Vec<_> = (0..shape.iter().product()).map(|_| round(noise.next())).collect();
        DeviceTensor::from_f32(device, dtype, shape, &values)
    };
    let is_paged = spec.page_size.is_some();
    let given_as = |stored| if is_paged { spec.dtype } else { stored };
    let q = random(spec.dtype, &[tokens, spec.q_heads, spec.head_dim], |x| 3.0 * x)?;
    let k = random(given_as(spec.k_dtype), &[keys, spec.kv_heads, spec.head_dim], |x| x)?;
    let v = random(given_as(spec.v_dtype), &[keys, spec.kv_heads, spec.v_head_dim], |x| x)?;
    let per_head = random(DType::F32, &[spec.q_heads], |x| 0.1 * x.abs())?;
    let mask = random(DType::Bool, &[tokens, 1, keys], |x| f32::from(x > -0.5))?;
    let bias = random(DType::F32, &[tokens, 1, keys], |x| x)?;

    let mut cache;
    let mut inputs = Inputs::new(q.view(), k.view(), v.view());
    if is_paged {
        cache = KvCache::new(&attention, pages, KvLayout::TokenMajor)?;
        cache.append(&attention.plan_append(&slots)?, k.view(), v.view())?;
        inputs = cache.inputs(q.view())?;
    }
    inputs = if spec.softcap { inputs.softcap(2.0) } else { inputs };
    inputs = if spec.sinks { inputs.sinks(per_head.view()) } else { inputs };
    inputs = if spec.alibi { inputs.alibi_slopes(per_head.view()) } else { inputs };
    inputs = if spec.mask { inputs.mask(mask.view()) } else { inputs };
    inputs = if spec.bias { inputs.bias(bias.view()) } else { inputs };

    let mut out = random(spec.dtype, &[tokens, spec.q_heads, spec.v_head_dim], |_| f32::NAN)?;
    let mut lse = random(DType::F32, &[tokens, spec.q_heads], |_| f32::NAN)?;
    plan.run(inputs, Outputs::new(out.view_mut()).lse(lse.view_mut()))?;
    Ok([out.to_f32(device)?, lse.to_f32(device)?])
}

/// The batch, each key's slot, and the number of pages. Each sequence's pages run backwards.
fn lay_out(page_size: Option<usize>) -> (Batch, Vec<i64>, usize) {
    let (mut batch, mut slots, mut pages) = (Batch::new(), Vec::new(), 0);
    for (tokens, keys) in SEQUENCES {
        let mut table = Vec::new();
        if let Some(size) = page_size {
            table.extend((pages..pages + keys.div_ceil(size)).rev().map(|page| page as i64));
            slots
                .extend((0..keys).map(|key| table[key / size] * size as i64 + (key % size) as i64));
            pages += table.len();
        }
        batch.push_paged(Sequence::new(tokens, keys), table);
    }
    (batch, slots, pages)
}

/// Numbers from -1 to 1, by xorshift.
struct Noise(u32);

impl Noise {
    fn next(&mut self) -> f32 {
        self.0 ^= self.0 << 13;
        self.0 ^= self.0 >> 17;
        self.0 ^= self.0 << 5;
        self.0 as i32 as f32 / i32::MAX as f32
    }
}
