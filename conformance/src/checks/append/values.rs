//! New tokens that sit where rounding and quantizing go wrong.

use fastrand::Rng;
use heedful::{DType, KvFormat, Result};

use crate::{HostTensor, case::Side, host_tensor::unit_uniform};

/// The edges of the 8-bit types: their largest values, ties, subnormals, and what lies beyond.
const EDGES: [f32; 17] = [
    448.0,
    464.0,
    480.0,
    57344.0,
    61440.0,
    1e30,
    f32::INFINITY,
    f32::NAN,
    0.0,
    1.0625,
    1.1875,
    1.125,
    3.0 / 1024.0,
    3.0 / 131_072.0,
    2.5,
    127.5,
    128.0,
];

/// `[tokens, kv_heads, dim]`, to be divided by the side's scale. Some blocks and groups have a
/// NaN, and some blocks a value that no scale in f16 reaches.
pub(super) fn draw(
    dtype: DType,
    shape: [usize; 3],
    side: Side<'_>,
    rng: &mut Rng,
) -> Result<HostTensor> {
    let group_len = match side.format {
        KvFormat::Elements => {
            return HostTensor::from_fn(dtype, &shape, |_| element(rng) * side.scale);
        }
        KvFormat::Scaled { groups } => shape[2] / groups,
        _ => KvFormat::BLOCK_LEN,
    };
    let groups = shape.iter().product::<usize>() / group_len;
    let huge = side.format.block_bytes().map(|_| 1e7).filter(|_| dtype != DType::F16);
    let mut values = Vec::new();
    for _ in 0..groups {
        values.extend(group(group_len, rng));
        let at = values.len() - 1 - rng.usize(..group_len);
        match (rng.u8(..24), huge) {
            (0, _) => values[at] = f32::NAN,
            (1, Some(huge)) => values[at] = sign(rng) * huge,
            _ => {}
        }
    }
    HostTensor::from_fn(dtype, &shape, |index| values[index] * side.scale)
}

/// Scales shaped like `like`. Some are too small for the values, which saturate, and a few are 0
/// unless all tokens share them.
pub(super) fn draw_scales(
    like: &HostTensor,
    are_shared: bool,
    side: Side<'_>,
    rng: &mut Rng,
) -> Result<HostTensor> {
    let largest = side.elements.dtype().largest();
    HostTensor::from_fn(DType::F32, like.shape(), |_| match rng.u8(..16) {
        0 if !are_shared => 0.0,
        _ => (1.0 + rng.f32()) * 2f32.powi(rng.i32(0..8)) / largest,
    })
}

fn element(rng: &mut Rng) -> f32 {
    match rng.u8(..4) {
        0 => sign(rng) * EDGES[rng.usize(..EDGES.len())],
        _ => unit_uniform(rng) * 2f32.powi(rng.i32(-8..10)),
    }
}

/// Values that share a scale.
fn group(len: usize, rng: &mut Rng) -> Vec<f32> {
    // With these at both signs the scale is 1, every half is a tie, and order picks the sign.
    let peak = match rng.u8(..8) {
        0 => return vec![0.0; len],
        1 => 127,
        2 => 8,
        _ => {
            // The lowest make a block's `d` subnormal in f16.
            let size = 2f32.powi(rng.i32(-12..8));
            return (0..len).map(|_| unit_uniform(rng) * size).collect();
        }
    };
    let halves = (2..len).map(|_| rng.i32(-2 * peak..=2 * peak) as f32 / 2.0);
    let mut values: Vec<_> = [peak as f32, -peak as f32].into_iter().chain(halves).collect();
    rng.shuffle(&mut values);
    values.truncate(len);
    values
}

fn sign(rng: &mut Rng) -> f32 {
    if rng.bool() { 1.0 } else { -1.0 }
}
