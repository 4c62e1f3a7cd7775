//! Small programs that show, when a device is opened, what its driver does not report.

use super::{
    gpu::Gpu,
    limits::WgpuLimits,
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
    Ok(WgpuLimits {
        unpacks_subnormals: limits.unpacks_subnormals
            && result_of(gpu, submitter, UNPACK, 1)? == least,
        f16: limits.f16 && result_of(gpu, submitter, CONVERT, least)? == least,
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
