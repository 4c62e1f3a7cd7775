//! Each level's operations across lanes, against scalar code.

use super::*;

fn vector<S: Simd>(lane: impl Fn(usize) -> f32) -> S::Vector {
    bytemuck::pod_read_unaligned(bytemuck::cast_slice(&Vec::from_iter((0..S::LANES).map(lane))))
}

fn add_as_tree(terms: &[f32]) -> f32 {
    match terms.split_at(terms.len() / 2) {
        ([], only) => only[0],
        (left, right) => add_as_tree(left) + add_as_tree(right),
    }
}

#[test]
fn lanes_are_summed_in_the_stated_order() {
    for level in SimdLevel::available() {
        with_simd!(level, S => for seed in 0..100 {
            let term = |row: usize, lane: usize| ((seed * 64 + row * 16 + lane) as f32).tan();
            let sums = S::token().sum4(std::array::from_fn(|row| vector::<S>(|i| term(row, i))));
            for (row, sum) in sums.into_iter().enumerate() {
                let terms = (0..S::LANES).map(|leaf| term(row, summed_lane::<S>(leaf)));
                assert_eq!(sum, add_as_tree(&Vec::from_iter(terms)), "{level}");
            }
        });
    }
}

#[test]
fn each_bit_stands_for_its_own_lane_or_byte() {
    for level in SimdLevel::available() {
        with_simd!(level, S => {
            let simd = S::token();
            for lane in 0..S::LANES {
                let one_hot = simd.select_lanes(1 << lane, simd.splat(7.0), simd.zero());
                assert_eq!(lanes(&[one_hot])[lane], 7.0, "{level}");
                assert_eq!(simd.differing_lanes(one_hot, simd.zero()), 1 << lane, "{level}");
                let maxima = simd.max4([simd.zero(), one_hot, simd.zero(), one_hot]);
                assert_eq!(maxima, [0.0, 7.0, 0.0, 7.0], "{level}");
            }
            for (place, value) in (0..64).flat_map(|place| [1, 0x80, 0xff].map(|x| (place, x))) {
                let bytes = std::array::from_fn(|i| if i == place { value } else { 0 });
                assert_eq!(simd.nonzero_bytes(&bytes), 1 << place, "{level}");
            }
        });
    }
}

#[test]
fn bytes_of_every_length_are_padded_with_zeros() {
    let bytes: VectorBytes = std::array::from_fn(|i| i as u8 + 1);
    for (level, len) in SimdLevel::available().flat_map(|x| (0..=bytes.len()).map(move |n| (x, n)))
    {
        let padded = with_simd!(level, S => S::token().pad_with_zeros(&bytes[..len]));
        let expected = std::array::from_fn(|i| if i < len { bytes[i] } else { 0 });
        assert_eq!(padded, Some(expected), "{level}, {len} bytes");
    }
}
