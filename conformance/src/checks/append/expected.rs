//! What an append must store for one head of one token.

use heedful::DType;

use crate::{blocks, case::Side};

/// What a division may be off by, if a kernel multiplies by the reciprocal instead.
const SLACK: f32 = 4.0 * f32::EPSILON;

/// Says what is wrong with the `stored` bytes of `values`, whose groups have these `scales`.
pub(super) fn check_row(
    side: Side<'_>,
    values: &[f32],
    scales: Option<&[f32]>,
    stored: &[u8],
) -> Result<(), String> {
    let Side { name, format, scale, .. } = side;
    if let Some(bytes) = format.block_bytes() {
        let wanted = blocks::encode(format, &values.iter().map(|x| x / scale).collect::<Vec<_>>());
        return match stored.iter().zip(&wanted).position(|(a, b)| a != b) {
            None => Ok(()),
            Some(at) => Err(format!(
                "byte {} of {format} block {} is stored in {name}_cache as {:#04x}, but should be \
                 {:#04x}",
                at % bytes,
                at / bytes,
                stored[at],
                wanted[at]
            )),
        };
    }
    let (dtype, scales) = (side.elements.dtype(), scales.unwrap_or(&[1.0]));
    for (index, (&value, stored)) in values.iter().zip(dtype.decode_all(stored)).enumerate() {
        let scale = scale * scales[index * scales.len() / values.len()];
        let exact = if scale == 0.0 { 0.0 } else { value / scale };
        let slack = if is_power_of_two(scale) { 0.0 } else { SLACK };
        let [a, b] = [1.0 - slack, 1.0 + slack].map(|factor| rounded(dtype, exact * factor));
        if !((a.min(b)..=a.max(b)).contains(&stored) || (a.is_nan() && stored.is_nan())) {
            return Err(format!(
                "{value:?} at a scale of {scale:?} is stored in {name}_cache as {stored:?}, but \
                 should be {:?}",
                rounded(dtype, exact)
            ));
        }
    }
    Ok(())
}

/// Says what is wrong with the `scales` that were computed for the `heads` which share them.
pub(super) fn check_scales(
    side: Side<'_>,
    heads: &[Vec<f32>],
    scales: &[f32],
) -> Result<(), String> {
    for (group, &scale) in scales.iter().enumerate() {
        let len = heads[0].len() / scales.len();
        let peaks = heads.iter().map(|head| blocks::largest_magnitude(&head[group * len..][..len]));
        let wanted = peaks.fold(0.0, f32::max) / side.scale / side.elements.dtype().largest();
        if !(wanted * (1.0 - SLACK)..=wanted * (1.0 + SLACK)).contains(&scale) {
            return Err(format!(
                "the scale of group {group} is stored in {}_scales as {scale:?}, but should be \
                 {wanted:?}",
                side.name
            ));
        }
    }
    Ok(())
}

pub(super) fn is_power_of_two(scale: f32) -> bool {
    scale.to_bits().trailing_zeros() >= f32::MANTISSA_DIGITS - 1
}

fn rounded(dtype: DType, value: f32) -> f32 {
    dtype.decode(dtype.encode(value))
}
