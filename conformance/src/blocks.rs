//! ggml's block formats, as their definitions are written. This shares no code with the kernels.

use heedful::{KvFormat, f16};

const LEN: usize = KvFormat::BLOCK_LEN;
const LEVELS: [i8; 16] = [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113];

/// The bits of a code, and whether the block has a least value `m` after its scale `d`.
fn layout(format: KvFormat) -> (usize, bool) {
    match format {
        KvFormat::Q8_0 => (8, false),
        KvFormat::Q4_1 => (4, true),
        KvFormat::Q5_0 => (5, false),
        KvFormat::Q5_1 => (5, true),
        KvFormat::Q4_0 | KvFormat::Iq4Nl => (4, false),
        KvFormat::Elements | KvFormat::Scaled { .. } => unreachable!("{format} has no blocks"),
    }
}

/// The exact values of whole blocks of `format`.
pub(crate) fn decode(format: KvFormat, bytes: &[u8]) -> impl Iterator<Item = f64> {
    let (bits, has_least) = layout(format);
    bytes.chunks_exact(format.stored_len(LEN)).flat_map(move |block| {
        let half = |at: usize| f16::from_le_bytes([block[at], block[at + 1]]).to_f64();
        let (d, m) = (half(0), if has_least { half(2) } else { 0.0 });
        let codes = &block[block.len() - 4 * bits..];
        (0..LEN).map(move |j| {
            let low = codes[codes.len() - 16 + j % 16] >> (j / 16 * 4) & 15;
            let q = if bits == 5 { low + 16 * (codes[j / 8] >> (j % 8) & 1) } else { low };
            match format {
                KvFormat::Q8_0 => d * f64::from(codes[j].cast_signed()),
                KvFormat::Iq4Nl => d * f64::from(LEVELS[usize::from(q)]),
                _ if has_least => d * f64::from(q) + m,
                _ => d * (f64::from(q) - f64::from(1 << (bits - 1))),
            }
        })
    })
}

/// The blocks that ggml makes of `values`, which fill whole blocks. But a block with a NaN is one
/// of zeros with a scale of NaN, and one that f16 cannot scale saturates.
pub(crate) fn encode(format: KvFormat, values: &[f32]) -> Vec<u8> {
    let ((bits, has_least), mut bytes) = (layout(format), Vec::new());
    for block in values.chunks_exact(LEN) {
        let has_nan = block.iter().any(|x| x.is_nan());
        let (d, m, codes) = quantize(format, if has_nan { &[0.0; LEN] } else { block });
        bytes.extend(if has_nan { f16::NAN } else { f16::from_f32(d) }.to_le_bytes());
        if has_least {
            bytes.extend(f16::from_f32(m).to_le_bytes());
        }
        if bits == 5 {
            bytes
                .extend((0..LEN).map(|j| u32::from(codes[j] / 16) << j).sum::<u32>().to_le_bytes());
        }
        match bits {
            8 => bytes.extend(codes),
            _ => bytes.extend((0..16).map(|j| codes[j] % 16 + 16 * (codes[j + 16] % 16))),
        }
    }
    bytes
}

/// `d`, `m` and the codes.
fn quantize(format: KvFormat, block: &[f32]) -> (f32, f32, Vec<u8>) {
    let (bits, has_least) = layout(format);
    let (largest, limit, levels) =
        (largest_magnitude(block), f16::MAX.to_f32(), (1 << bits) as f32);
    let extreme =
        block.iter().copied().find(|x| x.abs() == largest && largest > 0.0).unwrap_or(0.0);
    let least = block.iter().copied().fold(f32::INFINITY, f32::min).clamp(-limit, limit);
    let d = match format {
        KvFormat::Q8_0 => largest / 127.0,
        KvFormat::Iq4Nl => extreme / -127.0,
        _ if has_least => (block.iter().copied().fold(least, f32::max) - least) / (levels - 1.0),
        _ => extreme / (-levels / 2.0),
    };
    let d = d.clamp(-limit, limit);
    let inverse = if d == 0.0 { 0.0 } else { 1.0 / d };
    let code = |&x: &f32| match format {
        KvFormat::Q8_0 => ((x * inverse).round() as i8).cast_unsigned(),
        KvFormat::Iq4Nl => {
            let middle = |q: usize| (f32::from(LEVELS[q - 1]) + f32::from(LEVELS[q])) / 2.0;
            (1..16).rfind(|&q| x * inverse >= middle(q)).unwrap_or(0) as u8
        }
        _ if has_least => ((x - least) * inverse + 0.5).floor().clamp(0.0, levels - 1.0) as u8,
        _ => (x * inverse + (levels / 2.0 + 0.5)).floor().clamp(0.0, levels - 1.0) as u8,
    };
    let codes = Vec::from_iter(block.iter().map(code));
    if format != KvFormat::Iq4Nl {
        return (d, least, codes);
    }
    // The scale is fitted to the codes, by least squares with each value weighed by its square.
    let pairs = block
        .iter()
        .zip(&codes)
        .map(|(x, &q)| (x.clamp(-127.0 * limit, 127.0 * limit), f32::from(LEVELS[usize::from(q)])));
    let products = pairs.clone().fold(0.0, |sum, (x, q)| sum + x * x * q * x);
    let squares = pairs.fold(0.0, |sum, (x, q)| sum + x * x * q * q);
    (if squares > 0.0 { (products / squares).clamp(-limit, limit) } else { 0.0 }, 0.0, codes)
}

pub(crate) fn largest_magnitude(values: &[f32]) -> f32 {
    values.iter().map(|x| x.abs()).fold(0.0, f32::max)
}
