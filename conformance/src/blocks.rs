//! ggml's block formats, as their definitions are written. This shares no code with the kernels.

use heedful::{KvFormat, f16};

const LEN: usize = KvFormat::BLOCK_LEN;

/// The exact values of whole blocks of `format`, which is `Q8_0` or `Q4_0`.
pub(crate) fn decode(format: KvFormat, bytes: &[u8]) -> impl Iterator<Item = f64> {
    bytes.chunks_exact(format.stored_len(LEN)).flat_map(move |block| {
        let (d, quants) = (f16::from_le_bytes([block[0], block[1]]).to_f64(), &block[2..]);
        (0..LEN).map(move |j| match format {
            KvFormat::Q8_0 => d * f64::from(quants[j].cast_signed()),
            _ if j < 16 => d * (f64::from(quants[j] % 16) - 8.0),
            _ => d * (f64::from(quants[j - 16] / 16) - 8.0),
        })
    })
}

/// The blocks that ggml makes of `values`, which fill whole blocks.
pub(crate) fn encode(format: KvFormat, values: &[f32]) -> Vec<u8> {
    let mut bytes = Vec::new();
    for block in values.chunks_exact(LEN) {
        let largest = largest_magnitude(block);
        let extreme = block.iter().copied().find(|x| x.abs() == largest && largest > 0.0);
        let d = match format {
            KvFormat::Q8_0 => largest / 127.0,
            _ => extreme.unwrap_or(0.0) / -8.0,
        };
        let inverse = if d == 0.0 { 0.0 } else { 1.0 / d };
        bytes.extend(f16::from_f32(d).to_le_bytes());
        if format == KvFormat::Q8_0 {
            bytes.extend(block.iter().map(|x| ((x * inverse).round() as i8).cast_unsigned()));
        } else {
            let quant = |j: usize| (block[j] * inverse + 8.5).floor().min(15.0) as u8;
            bytes.extend((0..16).map(|j| quant(j) + 16 * quant(j + 16)));
        }
    }
    bytes
}

pub(crate) fn largest_magnitude(values: &[f32]) -> f32 {
    values.iter().map(|x| x.abs()).fold(0.0, f32::max)
}
