//! ggml's blocks of 32 values, converted one at a time. Every device must agree with this.
//!
//! A block is an f16 `d`, perhaps an f16 `m`, and a code for each value. Byte `j` of the last 16
//! has four bits of code `j` in its low half and of code `j + 16` in its high half. Any fifth bits
//! come before those bytes, lowest first.

use std::array::from_fn;

use half::f16;

pub const LEN: usize = 32;

/// What the codes of `iq4_nl` stand for.
const LEVELS: [i8; 16] = [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113];

/// A one in each byte.
const ONES: u64 = u64::MAX / 255;

/// The largest f16. A block that would need more saturates, where ggml's would be infinite.
const LARGEST: f32 = 65_504.0;

/// How a block's codes give its values.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Coding {
    /// `d * q`, where `q` is an i8.
    Bytes,
    /// `d * (q - 2^(bits - 1))`.
    Centred { bits: u32 },
    /// `d * q + m`.
    FromLeast { bits: u32 },
    /// `d * LEVELS[q]`.
    Table,
}

/// A block whose values are `d * integer + m`, with `d` and `m` in f16.
pub struct Unpacked {
    pub d: u16,
    pub m: u16,
    pub integers: [i8; LEN],
}

impl Coding {
    pub const fn bytes(self) -> usize {
        match self {
            Self::Bytes => 2 + LEN,
            Self::Centred { bits } => 2 + 4 * bits as usize,
            Self::FromLeast { bits } => 4 + 4 * bits as usize,
            Self::Table => 2 + LEN / 2,
        }
    }

    #[inline(always)]
    pub fn unpack(self, block: &[u8]) -> Unpacked {
        let half = |at: usize| u16::from_le_bytes([block[at], block[at + 1]]);
        let (head, low) = block.split_last_chunk::<{ LEN / 2 }>().expect("the block is whole");
        if self == Self::Bytes {
            let integers = *block.last_chunk::<LEN>().expect("the block is whole");
            return Unpacked { d: half(0), m: 0, integers: bytemuck::cast(integers) };
        }
        // Eight codes at a time, each in a byte of a word.
        let [first, second]: [u64; 2] = bytemuck::cast(*low);
        let mut words = [first, second, first >> 4, second >> 4];
        for (index, word) in words.iter_mut().enumerate() {
            *word &= 15 * ONES;
            if let Self::Centred { bits: 5 } | Self::FromLeast { bits: 5 } = self {
                // The product copies a byte eight times, the mask leaves each copy its own bit,
                // and the sum carries that bit to the top.
                let own = (u64::from(head[head.len() - 4 + index]) * ONES) & 0x8040_2010_0804_0201;
                *word |= ((own + 127 * ONES) >> 3) & (16 * ONES);
            }
            match self {
                // With each byte's top bit set, none borrows from the next.
                Self::Centred { bits } => {
                    *word = ((*word | (128 * ONES)) - (ONES << (bits - 1))) ^ (128 * ONES);
                }
                Self::Table => {
                    let codes = std::mem::take(word);
                    for shift in (0..64).step_by(8) {
                        let level = LEVELS[(codes >> shift) as usize % 16];
                        *word |= u64::from(level.cast_unsigned()) << shift;
                    }
                }
                _ => {}
            }
        }
        let m = if let Self::FromLeast { .. } = self { half(2) } else { 0 };
        Unpacked { d: half(0), m, integers: bytemuck::cast(words) }
    }

    pub fn decode(self, block: &[u8]) -> [f32; LEN] {
        let Unpacked { d, m, integers } = self.unpack(block);
        integers.map(|q| f16::from_bits(d).to_f32() * f32::from(q) + f16::from_bits(m).to_f32())
    }

    /// Fills `block`. One that has a NaN gets a `d` of NaN, and the codes of zeros.
    #[inline(always)]
    pub fn encode(self, values: &[f32; LEN], block: &mut [u8]) {
        let has_nan = values.iter().fold(false, |any, x| any | x.is_nan());
        let values = if has_nan { &[0.0; LEN] } else { values };
        let (d, m, codes) = self.quantize(values);
        block[..2]
            .copy_from_slice(&if has_nan { f16::NAN } else { f16::from_f32(d) }.to_le_bytes());
        if self == Self::Bytes {
            return block[2..].copy_from_slice(&codes);
        }
        let (head, low) = block.split_last_chunk_mut::<{ LEN / 2 }>().expect("the block is whole");
        *low = from_fn(|j| codes[j] & 15 | codes[j + 16] << 4);
        if let Self::FromLeast { .. } = self {
            head[2..4].copy_from_slice(&f16::from_f32(m).to_le_bytes());
        }
        if let Self::Centred { bits: 5 } | Self::FromLeast { bits: 5 } = self {
            let fifths = codes.iter().rfold(0, |bits, &q| bits << 1 | u32::from(q >> 4));
            *head.last_chunk_mut().expect("the block is whole") = fifths.to_le_bytes();
        }
    }

    /// `d`, `m` and the codes, which are made before `d` and `m` are rounded.
    #[inline(always)]
    fn quantize(self, values: &[f32; LEN]) -> (f32, f32, [u8; LEN]) {
        let saturated = |x: f32| x.clamp(-LARGEST, LARGEST);
        let inverse = |d: f32| if d == 0.0 { 0.0 } else { d.recip() };
        let extreme =
            || values.iter().fold(0f32, |best, &x| if x.abs() > best.abs() { x } else { best });
        match self {
            Self::Bytes => {
                let d = saturated(values.iter().fold(0f32, |peak, x| peak.max(x.abs())) / 127.0);
                let code = |x: f32| (x * inverse(d)).round() as i8;
                (d, 0.0, values.map(|x| code(x).cast_unsigned()))
            }
            Self::Centred { bits } => {
                let (zero, most) = (f32::from(1u8 << (bits - 1)), (1 << bits) - 1);
                let d = saturated(extreme() / -zero);
                (d, 0.0, values.map(|x| ((x * inverse(d) + (zero + 0.5)) as u8).min(most)))
            }
            Self::FromLeast { bits } => {
                let m = saturated(values.iter().fold(f32::INFINITY, |least, &x| least.min(x)));
                let (top, most) = (values.iter().fold(m, |top, &x| top.max(x)), (1 << bits) - 1);
                let d = saturated((top - m) / f32::from(most));
                (d, m, values.map(|x| (((x - m) * inverse(d) + 0.5) as u8).min(most)))
            }
            Self::Table => {
                let values = values.map(|x| x.clamp(-127.0 * LARGEST, 127.0 * LARGEST));
                let factor = inverse(saturated(extreme() / -127.0));
                let codes = values.map(|x| nearest_level(x * factor));
                // `d` is then fitted by least squares, with each value weighed by its square.
                let (mut products, mut squares) = (0.0, 0.0);
                for (x, q) in values.into_iter().zip(codes) {
                    let level = f32::from(LEVELS[usize::from(q)]);
                    (products, squares) =
                        (products + x * x * level * x, squares + x * x * level * level);
                }
                (if squares > 0.0 { saturated(products / squares) } else { 0.0 }, 0.0, codes)
            }
        }
    }
}

#[inline(always)]
fn nearest_level(x: f32) -> u8 {
    let middles = LEVELS.windows(2).map(|pair| f32::from(pair[0]).midpoint(pair[1].into()));
    middles.filter(|&middle| x >= middle).count() as u8
}
