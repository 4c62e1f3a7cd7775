//! What an append must store for one head of one token.

use heedful::{DType, KvFormat, f16};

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
        let values = Vec::from_iter(values.iter().map(|x| x / scale));
        let mut blocks = values.chunks(KvFormat::BLOCK_LEN).zip(stored.chunks(bytes)).enumerate();
        return blocks.try_for_each(|(index, (values, stored))| {
            check_block(format, values, stored)
                .map_err(|why| format!("{format} block {index} is stored in {name}_cache {why}"))
        });
    }
    let (dtype, scales) = (side.elements.dtype(), scales.unwrap_or(&[1.0]));
    for (index, (&value, stored)) in values.iter().zip(dtype.decode_all(stored)).enumerate() {
        let scale = scale * scales[index * scales.len() / values.len()];
        if scale.is_nan() {
            continue;
        }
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

fn check_block(format: KvFormat, values: &[f32], stored: &[u8]) -> Result<(), String> {
    if values.iter().any(|x| x.is_nan()) {
        let d = f16::from_le_bytes([stored[0], stored[1]]);
        return d.is_nan().then_some(()).ok_or(format!("with a scale of {d}, but holds a NaN"));
    }
    let wanted = blocks::encode(format, values);
    // ggml does not saturate, so there only the values are promised, to within one step of `d`.
    let saturates = f16::from_le_bytes([wanted[0], wanted[1]]).to_f32().abs() == f16::MAX.to_f32();
    let mut pairs = blocks::decode(format, stored).zip(blocks::decode(format, &wanted));
    if saturates && pairs.all(|(stored, wanted)| (stored - wanted).abs() <= f16::MAX.to_f64()) {
        return Ok(());
    }
    stored.iter().zip(&wanted).position(|(a, b)| a != b).map_or(Ok(()), |at| {
        Err(format!("with {:#04x} in byte {at}, but should have {:#04x}", stored[at], wanted[at]))
    })
}

/// Says what is wrong with the `scales` that were computed for the `heads` which share them.
pub(super) fn check_scales(
    side: Side<'_>,
    heads: &[Vec<f32>],
    scales: &[f32],
) -> Result<(), String> {
    for (group, &scale) in scales.iter().enumerate() {
        let len = heads[0].len() / scales.len();
        let has_nan = heads.iter().flat_map(|head| &head[group * len..][..len]).any(|x| x.is_nan());
        // An 8-bit float may keep its NaN in the element instead.
        if has_nan && scale.is_nan() {
            continue;
        }
        let peaks = heads.iter().map(|head| blocks::largest_magnitude(&head[group * len..][..len]));
        let wanted = peaks.fold(0.0, f32::max) / side.scale / side.elements.dtype().largest();
        let wanted = if has_nan && side.elements.dtype() == DType::I8 { f32::NAN } else { wanted };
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
