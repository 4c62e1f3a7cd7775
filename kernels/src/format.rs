//! How K and V are stored, and the scalar block conversions that every device must agree with.

use std::fmt;

use half::f16;

use crate::DType;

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
#[non_exhaustive]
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
}

pub(crate) const Q8_0_BYTES: usize = 2 + KvFormat::BLOCK_LEN;
pub(crate) const Q4_0_BYTES: usize = 2 + KvFormat::BLOCK_LEN / 2;

type Block = [f32; KvFormat::BLOCK_LEN];

impl KvFormat {
    /// The values in a block, of which a head must have a whole number.
    pub const BLOCK_LEN: usize = 32;

    /// The size of a block, if this is a block format.
    pub const fn block_bytes(self) -> Option<usize> {
        match self {
            Self::Elements | Self::Scaled { .. } => None,
            Self::Q8_0 => Some(Q8_0_BYTES),
            Self::Q4_0 => Some(Q4_0_BYTES),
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
        let (blocks, []) = values.as_chunks() else { return None };
        match self {
            Self::Elements | Self::Scaled { .. } => None,
            Self::Q8_0 => Some(blocks.iter().flat_map(encode_q8_0).collect()),
            Self::Q4_0 => Some(blocks.iter().flat_map(encode_q4_0).collect()),
        }
    }

    /// The exact values of the blocks in `bytes`, or `None` unless this is a block format and they
    /// are whole.
    pub fn decode_blocks(self, bytes: &[u8]) -> Option<Vec<f32>> {
        let quant: fn(&[u8], usize) -> i8 = match self {
            Self::Elements | Self::Scaled { .. } => return None,
            Self::Q8_0 => |quants, j| quants[j].cast_signed(),
            Self::Q4_0 => |quants, j| (quants[j % 16] >> (j / 16 * 4) & 15).cast_signed() - 8,
        };
        let blocks = bytes.chunks_exact(self.block_bytes()?);
        let decode = |block: &[u8]| -> Block {
            let d = f16::from_le_bytes([block[0], block[1]]).to_f32();
            std::array::from_fn(|j| d * f32::from(quant(&block[2..], j)))
        };
        blocks.remainder().is_empty().then(|| blocks.flat_map(decode).collect())
    }
}

impl fmt::Display for KvFormat {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Elements => f.pad("elements"),
            Self::Scaled { groups } => f.pad(&format!("scaled in {groups} groups")),
            Self::Q8_0 => f.pad("q8_0"),
            Self::Q4_0 => f.pad("q4_0"),
        }
    }
}

/// A block that starts with `d`, and the factor on its values, which is taken before `d` is rounded.
#[inline(always)]
fn start_block<const BYTES: usize>(d: f32) -> ([u8; BYTES], f32) {
    let mut block = [0; BYTES];
    block[..2].copy_from_slice(&f16::from_f32(d).to_le_bytes());
    (block, if d == 0.0 { 0.0 } else { d.recip() })
}

#[inline(always)]
pub(crate) fn encode_q8_0(values: &Block) -> [u8; Q8_0_BYTES] {
    let largest = values.iter().fold(0f32, |largest, x| largest.max(x.abs()));
    let (mut block, factor) = start_block(largest / 127.0);
    for (quant, x) in block[2..].iter_mut().zip(values) {
        *quant = ((x * factor).round() as i8).cast_unsigned();
    }
    block
}

#[inline(always)]
pub(crate) fn encode_q4_0(values: &Block) -> [u8; Q4_0_BYTES] {
    let extreme = values.iter().fold(0f32, |best, &x| if x.abs() > best.abs() { x } else { best });
    let (mut block, factor) = start_block(extreme / -8.0);
    let quant = |j: usize| ((values[j] * factor + 8.5) as u8).min(15);
    for (j, pair) in block[2..].iter_mut().enumerate() {
        *pair = quant(j) | quant(j + 16) << 4;
    }
    block
}

#[cfg(test)]
mod tests {
    use super::KvFormat::{Q4_0, Q8_0};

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

    #[test]
    fn zeros_survive_and_part_of_a_block_is_refused() {
        for format in [Q8_0, Q4_0] {
            let block = format.encode_blocks(&[0.0; 32]).unwrap();
            assert_eq!(format.decode_blocks(&block).unwrap(), [0.0; 32]);
            assert_eq!(format.decode_blocks(&block[1..]), None);
            assert_eq!(format.encode_blocks(&[0.0; 33]), None);
        }
    }
}
