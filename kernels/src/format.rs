//! How K and V are stored.

use std::fmt;

use crate::{
    DType,
    blocks::{self, Coding},
};

/// How the stored elements of K or of V give its values.
///
/// ```
/// # use heedful_kernels::KvFormat;
/// let values: Vec<f32> = (0..32).map(|i| i as f32 * 8.0 - 127.0).collect();
/// let block = KvFormat::Q8_0.encode_blocks(&values).unwrap();
/// assert_eq!(block.len(), 34);
/// assert_eq!(KvFormat::Q8_0.decode_blocks(&block).unwrap(), values);
/// ```
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum KvFormat {
    /// Each element is its own value.
    #[default]
    Elements,
    /// Each 8-bit element is multiplied by its group's entry in a tensor of scales.
    Scaled {
        /// How many equal groups a head is cut into.
        groups: usize,
    },
    /// ggml's blocks of 32 values in 34 bytes: an f16 `d`, then an i8 `q` for each `d * q`.
    Q8_0,
    /// ggml's blocks of 32 values in 18 bytes: an f16 `d`, then four bits `q` for each
    /// `d * (q - 8)`. Byte `j` holds value `j` in its low half and value `j + 16` in its high half.
    Q4_0,
    /// ggml's blocks of 20 bytes: `d` and `m`, then four bits for each `d * q + m`. CPU only.
    Q4_1,
    /// ggml's blocks of 22 bytes: `d`, then five bits for each `d * (q - 16)`. CPU only.
    Q5_0,
    /// ggml's blocks of 24 bytes: `d` and `m`, then five bits for each `d * q + m`. CPU only.
    Q5_1,
    /// ggml's blocks of 18 bytes: `d`, then four bits that choose one of 16 uneven levels. CPU only.
    Iq4Nl,
}

impl KvFormat {
    /// The values in a block, of which a head must have a whole number.
    pub const BLOCK_LEN: usize = blocks::LEN;

    /// The block formats.
    pub const BLOCKS: &[Self] =
        &[Self::Q8_0, Self::Q4_0, Self::Q4_1, Self::Q5_0, Self::Q5_1, Self::Iq4Nl];

    pub(crate) const fn coding(self) -> Option<Coding> {
        Some(match self {
            Self::Elements | Self::Scaled { .. } => return None,
            Self::Q8_0 => Coding::Bytes,
            Self::Q4_0 => Coding::Centred { bits: 4 },
            Self::Q4_1 => Coding::FromLeast { bits: 4 },
            Self::Q5_0 => Coding::Centred { bits: 5 },
            Self::Q5_1 => Coding::FromLeast { bits: 5 },
            Self::Iq4Nl => Coding::Table,
        })
    }

    /// The size of a block, if this is a block format.
    pub const fn block_bytes(self) -> Option<usize> {
        match self.coding() {
            Some(coding) => Some(coding.bytes()),
            None => None,
        }
    }

    /// The length of the stored tensor's last axis, for heads of `head_dim` values.
    pub const fn stored_len(self, head_dim: usize) -> usize {
        match self.block_bytes() {
            Some(bytes) => head_dim / Self::BLOCK_LEN * bytes,
            None => head_dim,
        }
    }

    /// The type of the stored tensor, if the format fixes it.
    pub(crate) fn dtype(self) -> Option<DType> {
        self.block_bytes().map(|_| DType::U8)
    }

    /// The blocks that ggml would make of `values`, or `None` unless this is a block format and
    /// they fill whole blocks.
    pub fn encode_blocks(self, values: &[f32]) -> Option<Vec<u8>> {
        let (coding, (blocks, [])) = (self.coding()?, values.as_chunks()) else { return None };
        let mut bytes = vec![0; blocks.len() * coding.bytes()];
        bytes.chunks_exact_mut(coding.bytes()).zip(blocks).for_each(|(to, x)| coding.encode(x, to));
        Some(bytes)
    }

    /// The exact values of the blocks in `bytes`, or `None` unless this is a block format and they
    /// are whole.
    pub fn decode_blocks(self, bytes: &[u8]) -> Option<Vec<f32>> {
        let coding = self.coding()?;
        let blocks = bytes.chunks_exact(coding.bytes());
        blocks.remainder().is_empty().then(|| blocks.flat_map(|x| coding.decode(x)).collect())
    }
}

impl fmt::Display for KvFormat {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Elements => f.pad("elements"),
            Self::Scaled { groups } => f.pad(&format!("scaled in {groups} groups")),
            Self::Q8_0 => f.pad("q8_0"),
            Self::Q4_0 => f.pad("q4_0"),
            Self::Q4_1 => f.pad("q4_1"),
            Self::Q5_0 => f.pad("q5_0"),
            Self::Q5_1 => f.pad("q5_1"),
            Self::Iq4Nl => f.pad("iq4_nl"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::KvFormat::{self, *};

    fn block_of(start: &[f32]) -> Vec<f32> {
        start.iter().copied().chain([0.0; 32]).take(32).collect()
    }

    #[test]
    fn q8_0_rounds_halves_away_from_zero() {
        let block = Q8_0.encode_blocks(&block_of(&[127.0, 2.5, -2.5, 0.49])).unwrap();
        assert_eq!(block[..6], [0x00, 0x3c, 127, 3, 253, 0]);
    }

    #[test]
    fn q4_0_takes_its_sign_from_the_first_extreme_and_clips_the_other_side() {
        let block = Q4_0.encode_blocks(&block_of(&[-8.0, 8.0, 0.5])).unwrap();
        assert_eq!(block[..6], [0x00, 0x3c, 0x80, 0x8f, 0x89, 0x88]);
        assert_eq!(Q4_0.decode_blocks(&block).unwrap(), block_of(&[-8.0, 7.0, 1.0]));
    }

    /// The bytes, and the sum of each value times its place, are those of llama.cpp b9222.
    #[test]
    fn blocks_are_ggmls() {
        let values = Vec::from_iter((0..32).map(|i| (i * i % 37 - 15) as f32 * 0.3125));
        let recorded = [
            (
                Q8_0,
                "9d2aa5abbddc063c7fee49d043e26d24e8b7735b4f4f5b73b7e8246de243d049ee7f",
                1004.39208984375,
            ),
            (Q4_0, "90ba1e2d3c3a2814d0a9631ba44ab1369a0d", 981.9140625),
            (Q4_1, "003ab0c4e0d0c2c4d7ea1f559be34bb43eb955f1", 1035.0),
            (Q5_0, "90b68fcac0542b5b68655f289032b7264884627b2309", 997.91015625),
            (Q5_1, "ce35b0c460353fabd0a18388aed63f9a27c696696c72a9f3", 981.32861328125),
            (Iq4Nl, "d6aa1e2e2d2b2713d0a9531ca33ac1359a0d", 991.9052124023438),
        ];
        for (format, bytes, sum) in recorded {
            let block = format.encode_blocks(&values).unwrap();
            assert_eq!(String::from_iter(block.iter().map(|byte| format!("{byte:02x}"))), bytes);
            let decoded = (1..).zip(format.decode_blocks(&block).unwrap());
            assert_eq!(
                decoded.map(|(i, x)| f64::from(i) * f64::from(x)).sum::<f64>(),
                sum,
                "{format}"
            );
        }
    }

    #[test]
    fn nan_reads_back_as_nan_and_what_is_too_large_saturates() {
        for format in KvFormat::BLOCKS {
            let again = |x| {
                format.decode_blocks(&format.encode_blocks(&block_of(&[1.0, x])).unwrap()).unwrap()
            };
            assert!(again(f32::NAN)[1].is_nan(), "{format}");
            for large in [6e5, -6e5, 1e9, -1e30, f32::INFINITY, f32::NEG_INFINITY] {
                let values = again(large);
                assert!(values.iter().all(|x| x.is_finite()), "{format}, {large}");
                assert!(values[1] * large.signum() >= 65_504.0, "{format}, {large}");
            }
        }
    }

    #[test]
    fn zeros_survive_and_part_of_a_block_is_refused() {
        for format in KvFormat::BLOCKS {
            let block = format.encode_blocks(&[0.0; 32]).unwrap();
            assert_eq!(format.decode_blocks(&block).unwrap(), [0.0; 32]);
            assert_eq!(format.decode_blocks(&block[1..]), None);
            assert_eq!(format.encode_blocks(&[0.0; 33]), None);
        }
    }
}
