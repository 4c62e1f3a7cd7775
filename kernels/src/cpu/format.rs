//! The one place where stored keys and values are read.
//!
//! Every format is read in blocks of 32 values, and gives exactly the dequantized values, so no
//! result depends on whether a kernel widened them in registers or through memory. A new format is
//! an implementation of [`Format`] and an arm of [`with_format`].

use std::{marker::PhantomData, mem::MaybeUninit};

use super::{
    element::{Element, I8, widen},
    lookahead::{KEYS_TO_A_STEP, Lookahead},
    rows::{Rows, f32_at},
    simd::{Simd, VectorBytes, lanes_mut},
};
use crate::{
    DType, KvFormat, KvType,
    blocks::{Coding, Unpacked},
};

pub const BLOCK_LEN: usize = KvFormat::BLOCK_LEN;

const Q8_0_BYTES: usize = Coding::Bytes.bytes();
const Q4_0_BYTES: usize = Coding::Centred { bits: 4 }.bytes();

/// The most blocks in a head.
const MAX_BLOCKS: usize = 1024 / BLOCK_LEN;

/// The vectors that hold `dim` values and the zeros that fill their last block.
pub fn padded_vectors<S: Simd>(dim: usize) -> usize {
    dim.next_multiple_of(BLOCK_LEN) / S::LANES
}

/// How many values of a head's last block belong to the block before it.
///
/// Decode reads whole blocks and no byte outside a row. So if a head ends within a block, its last
/// block is its last 32 values, for which a query has zeros where they overlap.
pub fn overlap(dim: usize) -> usize {
    if dim < BLOCK_LEN { 0 } else { dim.next_multiple_of(BLOCK_LEN) - dim }
}

/// Lays a widened key out as decode reads it, by its [`overlap`].
#[inline(always)]
pub fn overlap_key(row: &mut [f32], dim: usize) {
    if let overlap @ 1.. = overlap(dim) {
        row.copy_within(dim - BLOCK_LEN..dim, dim + overlap - BLOCK_LEN);
    }
}

/// Lays a widened query out to meet such a key.
#[inline(always)]
pub fn overlap_query(row: &mut [f32], dim: usize) {
    if let overlap @ 1.. = overlap(dim) {
        overlap_key(row, dim);
        row[dim + overlap - BLOCK_LEN..][..overlap].fill(0.0);
    }
}

/// Undoes [`overlap_key`], for a sum of values.
#[inline(always)]
pub fn remove_overlap(row: &mut [f32], dim: usize) {
    if let overlap @ 1.. = overlap(dim) {
        row.copy_within(dim + overlap - BLOCK_LEN..dim + overlap, dim - BLOCK_LEN);
    }
}

/// A way of storing values, as a parameter of the loops that read it.
pub trait Format {
    const BLOCK_BYTES: usize;
    /// Whether it has a tensor of scales.
    const HAS_SCALES: bool = false;

    /// The factor on the block at `block`, whose entry in a tensor of scales is at `scale`.
    ///
    /// # Safety
    ///
    /// The block is readable, and so is the scale if the format has a tensor of them.
    #[inline(always)]
    unsafe fn scale<S: Simd>(simd: S, _block: *const u8, _scale: *const u8) -> S::Vector {
        simd.zero()
    }

    /// The `pair`th two vectors of a block's values, given its [`scale`](Self::scale).
    ///
    /// # Safety
    ///
    /// The block is readable, and has such a pair.
    unsafe fn pair<S: Simd>(
        simd: S,
        block: *const u8,
        pair: usize,
        scale: S::Vector,
    ) -> [S::Vector; 2];
}

impl<E: Element> Format for E {
    const BLOCK_BYTES: usize = BLOCK_LEN * E::SIZE;

    #[inline(always)]
    unsafe fn pair<S: Simd>(
        simd: S,
        block: *const u8,
        pair: usize,
        _: S::Vector,
    ) -> [S::Vector; 2] {
        // SAFETY: the contract is the caller's.
        unsafe { E::load_pair(simd, block.add(pair * 2 * S::LANES * E::SIZE)) }
    }
}

/// Elements with a tensor of scales, whose groups are whole blocks.
pub struct Scaled<E>(PhantomData<E>);

impl<E: Element> Format for Scaled<E> {
    const BLOCK_BYTES: usize = E::BLOCK_BYTES;
    const HAS_SCALES: bool = true;

    #[inline(always)]
    unsafe fn scale<S: Simd>(simd: S, _: *const u8, scale: *const u8) -> S::Vector {
        // SAFETY: the contract is the caller's.
        simd.splat(unsafe { scale.cast::<f32>().read_unaligned() })
    }

    #[inline(always)]
    unsafe fn pair<S: Simd>(
        simd: S,
        block: *const u8,
        pair: usize,
        scale: S::Vector,
    ) -> [S::Vector; 2] {
        // SAFETY: the contract is the caller's.
        let [a, b] = unsafe { E::pair(simd, block, pair, scale) };
        [simd.mul(a, scale), simd.mul(b, scale)]
    }
}

/// ggml's block of `BYTES`: an f16 scale, then 8 or 4 bits for each value.
pub struct Ggml<const BYTES: usize>;

pub type Q8_0 = Ggml<Q8_0_BYTES>;
pub type Q4_0 = Ggml<Q4_0_BYTES>;

impl<const BYTES: usize> Format for Ggml<BYTES> {
    const BLOCK_BYTES: usize = BYTES;

    #[inline(always)]
    unsafe fn scale<S: Simd>(simd: S, block: *const u8, _: *const u8) -> S::Vector {
        // SAFETY: the contract is the caller's.
        simd.splat_f16(unsafe { block.cast::<u16>().read_unaligned() })
    }

    #[inline(always)]
    unsafe fn pair<S: Simd>(
        simd: S,
        block: *const u8,
        pair: usize,
        scale: S::Vector,
    ) -> [S::Vector; 2] {
        // SAFETY: the contract is the caller's, and the quants follow the scale.
        unsafe {
            match BYTES {
                Q4_0_BYTES => simd.load_q4_pair(block.add(2), pair, scale),
                Q8_0_BYTES => Scaled::<I8>::pair(simd, block.add(2), pair, scale),
                _ => unreachable!("ggml has no such block"),
            }
        }
    }
}

/// `Some($body)`, evaluated with `$F` as the [`Format`] of a [`Stored`] tensor, or `None` if its
/// blocks do not each have one scale, or it is too rare to have loops of its own.
macro_rules! with_format {
    ($stored:expr, $F:ident => $body:expr) => {{
        use $crate::{
            DType, KvFormat,
            cpu::{element::*, format::*},
        };
        with_format!($stored, $F => $body;
            (KvFormat::Elements, DType::F32) => F32,
            (KvFormat::Elements, DType::F16) => F16,
            (KvFormat::Elements, DType::BF16) => BF16,
            (KvFormat::Elements, DType::F8E4M3) => E4M3,
            (KvFormat::Elements, DType::F8E5M2) => E5M2,
            (KvFormat::Scaled { .. }, DType::I8) => Scaled<I8>,
            (KvFormat::Scaled { .. }, DType::F8E4M3) => Scaled<E4M3>,
            (KvFormat::Q8_0, _) => Q8_0,
            (KvFormat::Q4_0, _) => Q4_0
        )
    }};
    ($stored:expr, $F:ident => $body:expr; $($pattern:pat => $format:ty),+) => {
        match ($stored.format, $stored.dtype) {
            _ if !$stored.has_scale_per_block => None,
            $($pattern => {
                type $F = $format;
                Some($body)
            })+
            _ => None,
        }
    };
}
pub(super) use with_format;

/// K or V.
#[derive(Clone, Copy)]
pub struct Stored<'a> {
    pub rows: Rows<'a>,
    /// Empty, with no strides, unless the format has a tensor of scales.
    pub scales: Rows<'a>,
    pub dtype: DType,
    pub format: KvFormat,
    pub dim: usize,
    pub has_scale_per_block: bool,
    /// Where each block's scale is in its row of scales, in bytes.
    pub scale_of_block: [u8; MAX_BLOCKS],
}

/// Where head 0 of one key lies in a [`Stored`] tensor and in its scales, in bytes.
pub type Offsets = [usize; 2];

impl<'a> Stored<'a> {
    pub fn new(
        rows: Rows<'a>,
        scales: Rows<'a>,
        KvType { dtype, format }: KvType,
        dim: usize,
    ) -> Self {
        let group_len = dim / (scales.layout.row_bytes / size_of::<f32>()).max(1);
        let has_scale_per_block = group_len == dim || group_len.is_multiple_of(BLOCK_LEN);
        let mut scale_of_block = [0; MAX_BLOCKS];
        if has_scale_per_block && group_len < dim {
            let groups = scale_of_block.chunks_mut(group_len / BLOCK_LEN);
            groups.zip(0..).for_each(|(blocks, group)| blocks.fill(group * size_of::<f32>() as u8));
        }
        Self { rows, scales, dtype, format, dim, has_scale_per_block, scale_of_block }
    }

    #[inline(always)]
    pub fn offsets(&self, [outer, token]: [usize; 2]) -> Offsets {
        [self.rows.layout.offset([outer, token, 0]), self.scales.layout.offset([outer, token, 0])]
    }

    /// The bytes of one head of a key, and of its scales.
    #[inline(always)]
    pub fn row(&self, offsets: Offsets, head: usize) -> [&'a [u8]; 2] {
        let row = |Rows { bytes, layout }: Rows<'a>, offset: usize| {
            &bytes[offset + layout.offset([0, 0, head])..][..layout.row_bytes]
        };
        [row(self.rows, offsets[0]), row(self.scales, offsets[1])]
    }

    /// As [`widen`](Self::widen), while `ahead` is prefetched.
    #[inline(never)]
    pub fn widen_while<S: Simd>(
        &self,
        simd: S,
        keys: &[Offsets],
        head: usize,
        to: Pairs<'_, S>,
        ahead: &mut Lookahead<'_>,
    ) {
        let mut lookahead = *ahead;
        *ahead = simd.enter(
            #[inline(always)]
            move || {
                self.widen(simd, keys, head, to, || lookahead.step());
                lookahead
            },
        );
    }

    /// Widens one head of `keys` into `to`, two vectors at a time, and fills the last block with
    /// zeros. `between` is called before each [`KEYS_TO_A_STEP`] keys.
    #[inline(always)]
    pub fn widen<S: Simd>(
        &self,
        simd: S,
        keys: &[Offsets],
        head: usize,
        to: Pairs<'_, S>,
        mut between: impl FnMut(),
    ) {
        let Pairs { pairs, key_stride, pair_stride } = to;
        let (per_block, blocks) = (BLOCK_LEN / (2 * S::LANES), self.dim.div_ceil(BLOCK_LEN));
        let last =
            keys.len().saturating_sub(1) * key_stride + (blocks * per_block - 1) * pair_stride;
        assert!(last < pairs.len() && blocks <= MAX_BLOCKS);
        let [data, scales] =
            [self.rows, self.scales].map(|rows| &rows.bytes[rows.layout.offset([0, 0, head])..]);
        let (whole, row_bytes) = (self.dim / BLOCK_LEN, self.rows.layout.row_bytes);
        let mut first = pairs.as_mut_ptr();
        let done = with_format!(self, F => for keys in keys.chunks(KEYS_TO_A_STEP) {
            between();
            for offsets in keys {
                let (row, mut to) = (&data[offsets[0]..][..row_bytes], first);
                let scales = match F::HAS_SCALES {
                    true => &scales[offsets[1]..][..self.scales.layout.row_bytes],
                    false => &[],
                };
                macro_rules! block {
                    ($block:expr, $index:expr) => {
                        // SAFETY: the block is whole, the row has a scale for it if the format
                        // has any, and no pair that is written lies past `last`.
                        unsafe {
                            let scale = self.scale_of_block[$index % MAX_BLOCKS].into();
                            let scale = F::scale(simd, $block, scales.as_ptr().wrapping_add(scale));
                            for pair in 0..per_block {
                                to.add(pair * pair_stride).write(F::pair(simd, $block, pair, scale));
                            }
                        }
                    };
                }
                let (start, tail) = row.split_at(whole * F::BLOCK_BYTES);
                for (index, block) in start.chunks_exact(F::BLOCK_BYTES).enumerate() {
                    block!(block.as_ptr(), index);
                    to = to.wrapping_add(per_block * pair_stride);
                }
                if !tail.is_empty() {
                    let (low, high) = tail.split_at(tail.len().min(size_of::<VectorBytes>()));
                    let padded = [simd.pad_with_zeros(low), simd.pad_with_zeros(high)];
                    block!(padded.as_ptr().cast(), whole);
                }
                first = first.wrapping_add(key_stride);
            }
        });
        if done.is_none() {
            for (key, &offsets) in keys.iter().enumerate() {
                if key % KEYS_TO_A_STEP == 0 {
                    between();
                }
                self.widen_rare(
                    simd,
                    self.row(offsets, head),
                    &mut pairs[key * key_stride..],
                    pair_stride,
                );
            }
        }
    }

    /// Widens one row of a format that has no loops of its own, into every `stride`th of `to`.
    #[inline(never)]
    fn widen_rare<S: Simd>(
        &self,
        simd: S,
        [row, scales]: [&[u8]; 2],
        to: &mut [[S::Vector; 2]],
        stride: usize,
    ) {
        use Coding::{Centred, FromLeast, Table};
        simd.enter(
            #[inline(always)]
            move || {
                if let Some(coding) = self.format.coding() {
                    // A coding that is a constant is unpacked in two thirds of the time.
                    let to = (to, stride);
                    return match coding {
                        FromLeast { bits: 4 } => unpack(simd, FromLeast { bits: 4 }, row, to),
                        FromLeast { bits: 5 } => unpack(simd, FromLeast { bits: 5 }, row, to),
                        Centred { bits: 5 } => unpack(simd, Centred { bits: 5 }, row, to),
                        Table => unpack(simd, Table, row, to),
                        _ => unpack(simd, coding, row, to),
                    };
                }
                // The narrowest level has four lanes.
                let mut room = [MaybeUninit::uninit(); MAX_BLOCKS * BLOCK_LEN / 8];
                let room = &mut room[..padded_vectors::<S>(self.dim) / 2];
                room.fill(MaybeUninit::new([simd.zero(); 2]));
                // SAFETY: every pair has just been written.
                let wide = unsafe { room.assume_init_mut() };
                widen(simd, self.dtype, row, wide.as_flattened_mut());
                if let KvFormat::Scaled { groups } = self.format {
                    let values = &mut lanes_mut(wide.as_flattened_mut())[..self.dim];
                    for (group, values) in values.chunks_exact_mut(self.dim / groups).enumerate() {
                        let scale = f32_at(scales, group);
                        values.iter_mut().for_each(|value| *value *= scale);
                    }
                }
                to.iter_mut().step_by(stride).zip(wide).for_each(|(to, pair)| *to = *pair);
            },
        );
    }
}

/// Widens a row of blocks into every `stride`th of `to`.
#[inline(always)]
fn unpack<S: Simd>(
    simd: S,
    coding: Coding,
    row: &[u8],
    (to, stride): (&mut [[S::Vector; 2]], usize),
) {
    let per_block = BLOCK_LEN / (2 * S::LANES);
    for (index, block) in row.chunks_exact(coding.bytes()).enumerate() {
        let Unpacked { d, m, integers } = coding.unpack(block);
        let (d, m) = (simd.splat_f16(d), simd.splat_f16(m));
        for pair in 0..per_block {
            // SAFETY: a block has this many pairs of integers.
            let [a, b] = unsafe { I8::pair(simd, integers.as_ptr().cast(), pair, d) };
            to[(index * per_block + pair) * stride] =
                [simd.mul_add(a, d, m), simd.mul_add(b, d, m)];
        }
    }
}

/// Where widened keys go: pair `p` of key `k` is at `k * key_stride + p * pair_stride`.
pub struct Pairs<'a, S: Simd> {
    pub pairs: &'a mut [[S::Vector; 2]],
    pub key_stride: usize,
    pub pair_stride: usize,
}

#[cfg(test)]
mod tests {
    use heedful_hal::cpu::SimdLevel;

    use super::*;
    use crate::cpu::{
        rows::RowLayout,
        simd::{lanes, with_simd},
    };

    fn widened(
        level: SimdLevel,
        dtype: DType,
        format: KvFormat,
        [row, scales]: [&[u8]; 2],
        dim: usize,
    ) -> Vec<f32> {
        let [rows, scales] = [row, scales].map(|bytes| Rows {
            bytes,
            layout: RowLayout { row_bytes: bytes.len(), byte_strides: [0; 3] },
        });
        with_simd!(level, S => {
            let mut pairs = vec![[S::token().splat(f32::NAN); 2]; padded_vectors::<S>(dim) / 2];
            let to = Pairs { pairs: &mut pairs, key_stride: 0, pair_stride: 1 };
            Stored::new(rows, scales, KvType { dtype, format }, dim).widen(S::token(), &[[0, 0]], 0, to, || {});
            lanes(pairs.as_flattened()).to_vec()
        })
        .unwrap()
    }

    #[test]
    fn blocks_widen_to_their_exact_values() {
        let values: Vec<f32> = (0..1024).map(|i| (i as f32).tan()).collect();
        for (level, format) in
            SimdLevel::available().flat_map(|l| KvFormat::BLOCKS.iter().map(move |&f| (l, f)))
        {
            let row = format.encode_blocks(&values).unwrap();
            let wide = widened(level, DType::U8, format, [&row, &[]], 1024);
            assert_eq!(Some(wide), format.decode_blocks(&row), "{level} {format}");
        }
    }

    #[test]
    fn each_element_takes_its_own_groups_scale_and_the_padding_is_zero() {
        for level in SimdLevel::available() {
            for (dim, groups) in [(192, 1), (192, 2), (192, 6), (192, 4), (100, 25), (3, 3)] {
                let row: Vec<u8> = (0..dim).map(|i| (i * 37) as u8).collect();
                let scales: Vec<f32> = (0..groups).map(|group| group as f32 + 0.3).collect();
                let bytes = [&row[..], bytemuck::cast_slice(&scales)];
                let wide = widened(level, DType::I8, KvFormat::Scaled { groups }, bytes, dim);
                let exact = (0..dim).map(|i| f32::from(row[i] as i8) * scales[i * groups / dim]);
                assert!(exact.chain([0.0; 32]).zip(wide).all(|(a, b)| a == b), "{level} {dim}");
            }
        }
    }
}
