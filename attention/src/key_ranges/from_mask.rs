//! Ranges from a dense mask on the host, for callers who have nothing else.

use std::ops::Range;

use half::{bf16, f16};

use super::KeyRanges;
use crate::{
    DType, Result, Tensor,
    error::{bail, ensure},
    limits::{MAX_KEYS, MAX_TOKENS, check_range},
};

/// Elements that are tested together with no branch, which the compiler turns into vector code.
const STRIDE: usize = 64;

impl KeyRanges {
    /// The ranges that say the same as a dense mask, or `None` if there are none.
    ///
    /// `mask` is `[tokens, keys]`, or `[rows, tokens, keys]` for row after row of tokens. In bool,
    /// true shows a key. In f32, f16 or bf16, as ggml has it, 0 shows a key and `-inf` hides it.
    /// The result is `None` if it holds any other number, or if a query would need more than
    /// `most_per_query` ranges: give such a mask to [`Inputs::mask`](crate::Inputs::mask) or
    /// [`Inputs::bias`](crate::Inputs::bias).
    ///
    /// This reads the mask once, so that no layer has to.
    ///
    /// ```
    /// use heedful::{KeyRanges, Tensor};
    ///
    /// let hidden = f32::NEG_INFINITY;
    /// let mask = [0.0, 0.0, hidden, 0.0];
    /// let mask = Tensor::from_slice(&mask, &[1, 4])?;
    /// let ranges = KeyRanges::from_mask(mask, 2)?.unwrap();
    /// assert_eq!(ranges.iter().next().unwrap(), [0..2, 3..4]);
    /// assert_eq!(KeyRanges::from_mask(mask, 1)?, None);
    /// # Ok::<(), heedful::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// If the mask has another type or shape, or its last axis is not contiguous.
    pub fn from_mask(mask: Tensor<'_>, most_per_query: usize) -> Result<Option<Self>> {
        let dtype = mask.dtype();
        let find_runs: FindRuns = match dtype {
            DType::Bool => |row, most, runs| find_runs(row, most, runs, |[x]| x != 0, |[x]| x == 0),
            DType::F16 => |row, most, runs| find_in_halves(row, most, runs, F16_HIDDEN),
            DType::BF16 => |row, most, runs| find_in_halves(row, most, runs, BF16_HIDDEN),
            DType::F32 => |row, most, runs| {
                let shows = |x| f32::from_le_bytes(x) == 0.0;
                find_runs(row, most, runs, shows, |x| f32::from_le_bytes(x) == f32::NEG_INFINITY)
            },
            other => bail!("mask is {other}, but must be bool, f32, f16 or bf16"),
        };
        let (shape, strides) = (mask.shape(), mask.strides());
        let ([rows, tokens, keys], [row_stride, token_stride, key_stride]) = match *shape {
            [tokens, keys] => ([1, tokens, keys], [0, strides[0], strides[1]]),
            [rows, tokens, keys] => ([rows, tokens, keys], [strides[0], strides[1], strides[2]]),
            _ => bail!(
                "mask has shape {shape:?}, but must be [tokens, keys] or [rows, tokens, keys]"
            ),
        };
        ensure!(
            key_stride == 1 || keys <= 1,
            "mask's last axis has stride {key_stride}, but must have stride 1"
        );
        let queries = rows.saturating_mul(tokens);
        check_range("the number of tokens in mask", queries, 0..=MAX_TOKENS)?;
        check_range("the number of keys in mask", keys, 0..=MAX_KEYS)?;

        let (mut ranges, mut runs) = (Self::new(), Vec::new());
        for query in 0..queries {
            if keys > 0 {
                let first = query / tokens * row_stride + query % tokens * token_stride;
                let row = &mask.bytes()[first * dtype.size()..][..keys * dtype.size()];
                if !find_runs(row, most_per_query, &mut runs) {
                    return Ok(None);
                }
            }
            ranges.push(runs.drain(..));
        }
        ranges.checked().map(Some)
    }
}

const F16_HIDDEN: u16 = f16::NEG_INFINITY.to_bits();
const BF16_HIDDEN: u16 = bf16::NEG_INFINITY.to_bits();

type FindRuns = fn(&[u8], usize, &mut Vec<Range<usize>>) -> bool;

fn find_in_halves(row: &[u8], most: usize, runs: &mut Vec<Range<usize>>, hidden: u16) -> bool {
    let is_zero_of_either_sign = |x| u16::from_le_bytes(x) << 1 == 0;
    find_runs(row, most, runs, is_zero_of_either_sign, |x| u16::from_le_bytes(x) == hidden)
}

/// Adds a row's runs of shown keys to `runs`. False if there are more than `most`, or an element
/// neither shows nor hides.
fn find_runs<const BYTES: usize>(
    row: &[u8],
    most: usize,
    runs: &mut Vec<Range<usize>>,
    shows: impl Fn([u8; BYTES]) -> bool,
    hides: impl Fn([u8; BYTES]) -> bool,
) -> bool {
    let (row, _) = row.as_chunks();
    let mut end = 0;
    loop {
        let start = end + run_len(&row[end..], &hides);
        if start == row.len() {
            return true;
        }
        end = start + run_len(&row[start..], &shows);
        if end == start || runs.len() == most {
            return false;
        }
        runs.push(start..end);
    }
}

/// How many elements at the front pass `test`.
fn run_len<T: Copy>(elements: &[T], test: impl Fn(T) -> bool) -> usize {
    let all_pass = |stride: &&[T; STRIDE]| stride.iter().fold(true, |all, &x| all & test(x));
    let whole = elements.as_chunks().0.iter().take_while(all_pass).count() * STRIDE;
    whole + elements[whole..].iter().take_while(|&&x| test(x)).count()
}
