//! Refuses a driver that ends long loops early, as Mesa 22.3's lavapipe does after 65,535 turns.
//!
//! No program is safe on such a driver, and it reports nothing, so it is tried when it is opened.

use super::{Wgpu, WgpuProgram, WgslSource};
use crate::{Device, DeviceError, Launch, View, ViewMut};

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

pub(super) fn run(device: &Wgpu) -> Result<(), DeviceError> {
    let program =
        WgpuProgram::new(&device.gpu, &WgslSource::new("driver check", COUNT_TURNS, 0, 1))?;
    let mut result = device.alloc(size_of::<u32>())?;
    let outputs = &mut [ViewMut::new(&mut *result)];
    device.queue_launch(&program, Launch::new([1; 3], &[], outputs, &TURNS))?;
    let mut turns = 0u32;
    device.read(View::new(&result), bytemuck::bytes_of_mut(&mut turns))?;
    if turns == TURNS {
        return Ok(());
    }
    let (name, driver) = (&device.info.name, &device.info.driver);
    Err(DeviceError::Missing(format!(
        "{name} failed its self-check: its driver ({driver}) ended a loop of {TURNS} turns after \
         {turns}, so it would give wrong results. Install a newer driver; Mesa 26.2 is known to \
         work, and scripts/with-devices in Heedful's repository sets it up"
    )))
}
