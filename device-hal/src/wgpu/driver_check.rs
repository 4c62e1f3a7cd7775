//! Small programs that show, when a device is opened, what its driver does not report.

use super::{
    gpu::Gpu,
    limits::{Matrices, WgpuLimits},
    memory::WgpuMemory,
    program::{WgpuProgram, WgslSource},
    submit::Submitter,
    transfer,
};
use crate::{DeviceError, Launch, View, ViewMut};

const TURNS: u32 = 70_000;

/// The xorshift keeps a compiler from replacing the loop by its result.
const COUNT_TURNS: &str = "
    struct Params { turns: u32 }
    @group(0) @binding(0) var<storage, read_write> result: array<u32>;

    @compute @workgroup_size(1)
    fn main() {
        var turns = 0u;
        for (var noise = 1u; turns < params.turns && noise != 0u; turns++) {
            noise ^= noise << 13u;
            noise ^= noise >> 17u;
            noise ^= noise << 5u;
        }
        result[0] = turns;
    }";

/// The parameter is the least f16, so the result is its bits as an f32 unless it is flushed.
const UNPACK: &str = "
    struct Params { bits: u32 }
    @group(0) @binding(0) var<storage, read_write> result: array<f32>;

    @compute @workgroup_size(1)
    fn main() {
        result[0] = unpack2x16float(params.bits).x;
    }";

/// The same, for an f32 that passes through an f16.
const CONVERT: &str = "
    enable f16;
    struct Params { value: f32 }
    @group(0) @binding(0) var<storage, read_write> result: array<f32>;
    var<workgroup> half: f16;

    @compute @workgroup_size(1)
    fn main() {
        half = f16(params.value);
        workgroupBarrier();
        result[0] = f32(half);
    }";

/// Multiplies a matrix whose diagonal is the parameter by one that counts its elements, and counts
/// the wrong ones. Rows have a pitch, and one operand is transposed, as in attention.
const MULTIPLY: &str = "
    struct Params { value: f32 }
    @group(0) @binding(0) var<storage, read_write> wrong: array<atomic<u32>>;
    const PITCH = SIDE + 8u;
    var<workgroup> left: array<f16, SIDE * PITCH>;
    var<workgroup> right: array<f16, SIDE * PITCH>;
    var<workgroup> sums: array<f32, SIDE * PITCH>;

    fn multiply() {
        let a = coopLoadT<LeftMatrix>(&left[0], PITCH);
        let b = coopLoad<RightMatrix>(&right[0], PITCH);
        coopStoreT(coopMultiplyAdd(a, b, SumMatrix()), &sums[0], PITCH);
    }

    @compute @workgroup_size(SUBGROUP_THREADS)
    fn main(@builtin(local_invocation_index) thread: u32, @builtin(subgroup_id) subgroup: u32) {
        for (var i = thread; i < SIDE * PITCH; i += SUBGROUP_THREADS) {
            left[i] = f16(select(0.0, params.value, i / PITCH == i % PITCH));
            right[i] = f16(i);
        }
        workgroupBarrier();
        if subgroup == 0u {
            multiply();
        }
        workgroupBarrier();
        for (var i = thread; i < SIDE * SIDE; i += SUBGROUP_THREADS) {
            let expected = params.value * f32(i % SIDE * PITCH + i / SIDE);
            atomicAdd(&wrong[0], u32(sums[i / SIDE * PITCH + i % SIDE] != expected));
        }
    }";

const LEAST_F16: f32 = 1.0 / (1 << 24) as f32;

/// The one word that `code` makes of one word.
fn result_of(gpu: &Gpu, submitter: &Submitter, code: &str, param: u32) -> Result<u32, DeviceError> {
    let program = WgpuProgram::new(gpu, &WgslSource::new("driver check", code, 0, 1))?;
    let (mut result, mut word) = (WgpuMemory::zeroed(gpu, size_of::<u32>())?, 0u32);
    let outputs = &mut [ViewMut::new(&mut result)];
    submitter.launch(gpu, &program, Launch::new([1; 3], &[], outputs, &param))?;
    transfer::read(gpu, View::new(&result), bytemuck::bytes_of_mut(&mut word)).map(|()| word)
}

/// The device's limits, with only those uses of f16 that lose no value.
pub(super) fn proven_limits(gpu: &Gpu, submitter: &Submitter) -> Result<WgpuLimits, DeviceError> {
    let (limits, least) = (gpu.limits, LEAST_F16.to_bits());
    let f16 = limits.f16 && result_of(gpu, submitter, CONVERT, least)? == least;
    let multiplies = |matrices: &Matrices| {
        let fault = match result_of(gpu, submitter, &(matrices.prelude() + MULTIPLY), least) {
            Ok(0) => return true,
            Ok(wrong) => format!("{wrong} elements of a product are wrong"),
            Err(error) => error.to_string(),
        };
        let name = gpu.device.adapter_info().name;
        crate::warn(format!("{name}'s matrices failed their self-check and are not used: {fault}"));
        false
    };
    Ok(WgpuLimits {
        matrices: limits.matrices.filter(|matrices| f16 && multiplies(matrices)),
        unpacks_subnormals: limits.unpacks_subnormals
            && result_of(gpu, submitter, UNPACK, 1)? == least,
        f16,
        ..limits
    })
}

/// Refuses a driver that ends long loops early, as Mesa 22.3's lavapipe does after 65,535 turns.
/// No program is safe on it.
pub(super) fn run(gpu: &Gpu, submitter: &Submitter) -> Result<(), DeviceError> {
    let turns = result_of(gpu, submitter, COUNT_TURNS, TURNS)?;
    if turns == TURNS {
        return Ok(());
    }
    let wgpu::AdapterInfo { name, driver_info: driver, .. } = gpu.device.adapter_info();
    Err(DeviceError::Missing(format!(
        "{name} failed its self-check: its driver ({driver}) ended a loop of {TURNS} turns after \
         {turns}, so it would give wrong results. Install a newer driver; Mesa 26.2 is known to \
         work, and scripts/with-devices in Heedful's repository sets it up"
    )))
}
