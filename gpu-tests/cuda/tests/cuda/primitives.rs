//! Each PTX primitive, lane by lane, against the layouts in the PTX ISA.
//!
//! The emulator passes these in CI. A GPU that passes them too agrees with the emulator.

use std::array::from_fn;

use bytemuck::{Pod, Zeroable};
use heedful::{
    DType,
    hal::{
        Device, Launch, View, ViewMut,
        cuda::{Cuda, CudaSource},
    },
};

use crate::Outcome;

const HALVES: [DType; 2] = [DType::F16, DType::BF16];
/// The row whose copy is told to write zeros.
const ABSENT_ROW: usize = 11;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Given {
    rows: [[u16; 8]; 32],
    a: [[[u16; 8]; 32]; 2],
    b: [[[u16; 4]; 32]; 2],
    values: [[f32; 2]; 32],
    bytes: [[u8; 8]; 32],
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Found {
    loaded: [[u16; 2]; 4],
    transposed: [[u16; 2]; 4],
    products: [[f32; 4]; 2],
    packed: [[u16; 2]; 2],
    widened: f32,
    shuffled: f32,
    power: f32,
    codes: [[u16; 8]; 4],
    narrow_copies: [u8; 16],
    from_run: u32,
    votes: u32,
}

fn probe(given: &Given) -> Outcome<[Found; 32]> {
    let (cuda, mut found) = (Cuda::new()?, [Found::zeroed(); 32]);
    let text = [heedful_shaders::cuda::BASE, include_str!("primitives.cu")].concat();
    let program = cuda.compile(&CudaSource::new(text, "probe", 32).with_shared_bytes(512))?;
    let (mut input, mut output) =
        (cuda.alloc(size_of::<Given>())?, cuda.alloc(size_of_val(&found))?);
    cuda.write(ViewMut::new(&mut input), bytemuck::bytes_of(given))?;
    let (inputs, mut outputs) = ([View::new(&*input)], [ViewMut::new(&mut *output)]);
    let launch = Launch::new([1; 3], &inputs, &mut outputs, &(ABSENT_ROW as i32));
    // SAFETY: the kernel reads one `Given`, and each of its lanes writes one `Found`.
    unsafe { cuda.launch(&program, launch) }?;
    cuda.read(View::new(&output), bytemuck::cast_slice_mut(&mut found))?;
    Ok(found)
}

pub fn matrix_loads_follow_the_isa() -> Outcome {
    let mut rows = from_fn(|row| from_fn(|column| (1 + 8 * row + column) as u16));
    let found = probe(&Given { rows, ..Given::zeroed() })?;
    rows[ABSENT_ROW] = [0; 8];
    for (lane, found) in found.iter().enumerate() {
        let (group, first) = (lane / 4, 2 * (lane % 4));
        assert_eq!(found.loaded, from_fn(|m| from_fn(|i| rows[8 * m + group][first + i])));
        assert_eq!(found.transposed, from_fn(|m| from_fn(|i| rows[8 * m + first + i][group])));
    }
    Ok(())
}

pub fn matrix_products_follow_the_isa() -> Outcome {
    // Small integers, so that every sum is exact in any order.
    let a = |row: usize, k: usize| ((row * 16 + k).pow(2) % 23) as f32 - 11.0;
    let b = |k: usize, column: usize| ((k * 8 + column).pow(3) % 19) as f32 - 9.0;
    let a_of =
        |lane: usize, i: usize| a(lane / 4 + (i & 2) * 4, 2 * (lane % 4) + (i & 1) + (i & 4) * 2);
    let b_of = |lane: usize, i: usize| b(2 * (lane % 4) + (i & 1) + (i & 2) * 4, lane / 4);
    let found = probe(&Given {
        a: HALVES.map(|dtype| from_fn(|lane| from_fn(|i| dtype.encode(a_of(lane, i)) as u16))),
        b: HALVES.map(|dtype| from_fn(|lane| from_fn(|i| dtype.encode(b_of(lane, i)) as u16))),
        ..Given::zeroed()
    })?;
    for (lane, found) in found.iter().enumerate() {
        let wanted: [f32; 4] = from_fn(|i| {
            let (row, column) = (lane / 4 + (i & 2) * 4, 2 * (lane % 4) + (i & 1));
            (4 * lane + i) as f32 + (0..16).map(|k| a(row, k) * b(k, column)).sum::<f32>()
        });
        assert_eq!(found.products, [wanted; 2], "lane {lane}");
    }
    Ok(())
}

/// Long sums are sized for products that are cut, and hidden keys rely on the rule for zeros.
pub fn products_are_cut_and_those_of_zeros_change_nothing() -> Outcome {
    let products = |a: f32, b: f32| -> Outcome<[Found; 32]> {
        let a = HALVES.map(|dtype| [[dtype.encode(a) as u16; 8]; 32]);
        probe(&Given {
            a,
            b: HALVES.map(|dtype| [[dtype.encode(b) as u16; 4]; 32]),
            ..Given::zeroed()
        })
    };
    // The accumulators of the upper lanes lie from 64 to 127, and this adds 3/4 of their last place.
    for found in [products(0.0, 60000.0)?, products(1.5 / 2048.0, 1.0 / 2048.0)?] {
        for (lane, found) in found.iter().enumerate().skip(16) {
            assert_eq!(found.products, [from_fn(|i| (4 * lane + i) as f32); 2], "lane {lane}");
        }
    }
    Ok(())
}

pub fn every_byte_is_widened_and_copied_exactly() -> Outcome {
    let bytes = from_fn(|lane| from_fn(|i| (8 * lane + i) as u8));
    for (bytes, found) in bytes.iter().zip(probe(&Given { bytes, ..Given::zeroed() })?) {
        for (dtype, codes) in
            [DType::F8E4M3, DType::F8E4M3, DType::F8E5M2, DType::I8].iter().zip(found.codes)
        {
            for (&byte, code) in bytes.iter().zip(codes) {
                let (wanted, found) = (dtype.decode(byte.into()), DType::F16.decode(code.into()));
                assert!(found == wanted || found.is_nan() && wanted.is_nan(), "{dtype} {byte}");
            }
        }
        assert_eq!(found.narrow_copies[..], [bytes, &bytes[4..], &[0; 4]].concat());
    }
    Ok(())
}

pub fn conversions_shuffles_and_exp2_follow_the_isa() -> Outcome {
    // Ties of both types, an overflow and a subnormal of f16, and the ends of exp2's range.
    let lows = [2049.0, 2051.0, 257.0, 259.0, 7e4, 3e-7, -0.0, -1.3];
    let highs = [f32::NEG_INFINITY, -140.0, 0.0, 10.1, -0.37, -20.5, -100.25];
    let values = from_fn(|lane| [lows[lane % 8], highs[lane % 7]]);
    for (lane, found) in probe(&Given { values, ..Given::zeroed() })?.iter().enumerate() {
        let [low, high] = values[lane];
        assert_eq!(found.packed, HALVES.map(|dtype| values[lane].map(|x| dtype.encode(x) as u16)));
        assert_eq!(found.widened, DType::F16.decode(DType::F16.encode(low)));
        assert_eq!(found.shuffled, values[lane ^ 5][0]);
        assert_eq!((found.from_run as usize, found.votes), (lane / 8 * 8 + 3, 1));
        let power = if high < -126.0 { 0.0 } else { high.exp2() };
        assert!((found.power - power).abs() <= 3.0 * f32::EPSILON * power, "2^{high}");
    }
    Ok(())
}
