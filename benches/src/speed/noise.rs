//! Random tensors that are made at the speed of a copy.
//!
//! A tensor repeats one random cycle, from a phase of its own. The cycle's length is prime, so a
//! row comes again only after that many rows, and any element is known without a download.

use heedful::{DType, Device, DeviceTensor, KvFormat, Result};

use crate::kv_types::KvType;

const CYCLE_ELEMENTS: usize = 65_521;
const CYCLE_BLOCKS: usize = 4093;
/// The standard deviation of elements that have scales, which fills the range of an i8.
const SCALED_SPREAD: f32 = 40.0;

/// One cycle of random elements, or of blocks.
pub(super) struct Noise {
    dtype: DType,
    encoded: Vec<u8>,
    /// What `encoded` stands for.
    values: Vec<f32>,
    /// How many elements or blocks there are.
    units: usize,
}

/// K or V, in any of its formats.
pub(super) struct KvNoise {
    stored: KvType,
    dim: usize,
    elements: Noise,
    scales: Option<Noise>,
}

/// K or V on a device.
pub(super) struct KvTensor<D: Device> {
    pub elements: DeviceTensor<D>,
    pub scales: Option<DeviceTensor<D>>,
}

impl KvNoise {
    /// Heads of `dim` values that are close to standard normal.
    pub fn new(stored: KvType, dim: usize, seed: u64) -> Self {
        let spread = stored.scales().map_or(1.0, |_| SCALED_SPREAD);
        let elements = Noise::blocks(stored.format, seed)
            .unwrap_or_else(|| Noise::new(stored.dtype, seed, |rng| spread * normal(rng)));
        let scales = |_| Noise::new(DType::F32, !seed, |rng| (0.5 + rng.f32()) / spread);
        Self { stored, dim, elements, scales: stored.scales().map(scales) }
    }

    /// The tensor of one layer, with these axes before that of a head.
    pub fn tensor<D: Device>(
        &self,
        device: &D,
        layer: usize,
        [a, b, c]: [usize; 3],
    ) -> Result<KvTensor<D>> {
        let tensor = |noise: &Noise, len| noise.tensor(device, layer, &[a, b, c, len]);
        let scales = self.scales.as_ref().zip(self.stored.scales());
        Ok(KvTensor {
            elements: tensor(&self.elements, self.stored.format.stored_len(self.dim))?,
            scales: scales.map(|(noise, groups)| tensor(noise, groups)).transpose()?,
        })
    }

    /// Adds to `values` the first `len` of the `head`th head of that layer's tensor.
    pub fn read_head(&self, layer: usize, head: usize, len: usize, values: &mut Vec<f32>) {
        let start = values.len();
        self.elements.read(layer, head * self.dim, len, values);
        if let Some((scales, groups)) = self.scales.as_ref().zip(self.stored.scales()) {
            for (index, group) in values[start..].chunks_mut(self.dim / groups).enumerate() {
                let scale = scales.value(layer, head * groups + index);
                group.iter_mut().for_each(|value| *value *= scale);
            }
        }
    }
}

impl Noise {
    /// Values that are close to standard normal.
    pub fn normal(dtype: DType, seed: u64) -> Self {
        Self::new(dtype, seed, normal)
    }

    /// A mask that shows seven keys in eight.
    pub fn mostly_true(seed: u64) -> Self {
        Self::new(DType::Bool, seed, |rng| f32::from(rng.u8(..8) > 0))
    }

    fn new(dtype: DType, seed: u64, draw: impl Fn(&mut fastrand::Rng) -> f32) -> Self {
        let encoded = dtype.encode_all(&draws(CYCLE_ELEMENTS, seed, draw));
        Self { dtype, values: dtype.decode_all(&encoded), encoded, units: CYCLE_ELEMENTS }
    }

    /// Blocks of normal values, if `format` has blocks.
    fn blocks(format: KvFormat, seed: u64) -> Option<Self> {
        format.block_bytes()?;
        let encoded =
            format.encode_blocks(&draws(CYCLE_BLOCKS * KvFormat::BLOCK_LEN, seed, normal))?;
        let values = format.decode_blocks(&encoded)?;
        Some(Self { dtype: DType::U8, encoded, values, units: CYCLE_BLOCKS })
    }

    /// The tensor of one layer.
    pub fn tensor<D: Device>(
        &self,
        device: &D,
        layer: usize,
        shape: &[usize],
    ) -> Result<DeviceTensor<D>> {
        let mut tensor = DeviceTensor::zeros(device, self.dtype, shape)?;
        let mut cycle = self.encoded.clone();
        cycle.rotate_left(self.phase(layer, self.encoded.len()));
        let bytes = tensor.bytes_mut().byte_len();
        // A GPU takes a few large, word-aligned writes much faster than many small ones.
        let block = cycle.repeat(bytes.div_ceil(cycle.len()).clamp(1, 16));
        for start in (0..bytes).step_by(block.len()) {
            let end = bytes.min(start + block.len());
            device.write(tensor.bytes_mut().slice(start..end)?, &block[..end - start])?;
        }
        Ok(tensor)
    }

    /// The value at a flat index of that layer's tensor.
    pub fn value(&self, layer: usize, index: usize) -> f32 {
        self.values[(self.phase(layer, self.values.len()) + index) % self.values.len()]
    }

    /// Adds to `values` the `len` from index `start` of that layer's tensor.
    pub fn read(&self, layer: usize, start: usize, mut len: usize, values: &mut Vec<f32>) {
        let mut from = (self.phase(layer, self.values.len()) + start) % self.values.len();
        while len > 0 {
            let piece = len.min(self.values.len() - from);
            values.extend_from_slice(&self.values[from..from + piece]);
            (from, len) = (0, len - piece);
        }
    }

    /// Where a layer's tensor starts, in a cycle that is `len` bytes or values long.
    fn phase(&self, layer: usize, len: usize) -> usize {
        layer * 7919 % self.units * (len / self.units)
    }
}

fn normal(rng: &mut fastrand::Rng) -> f32 {
    (rng.f32() + rng.f32() + rng.f32() - 1.5) * 2.0
}

fn draws(count: usize, seed: u64, draw: impl Fn(&mut fastrand::Rng) -> f32) -> Vec<f32> {
    let mut rng = fastrand::Rng::with_seed(seed);
    (0..count).map(|_| draw(&mut rng)).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn values_are_known_without_a_download() {
        let (cpu, noise) =
            (heedful::Cpu::new().unwrap(), Noise::blocks(KvFormat::Q4_0, 1).unwrap());
        let blocks = 17 * CYCLE_BLOCKS + 5;
        let bytes = noise.tensor(&cpu, 3, &[blocks * 18]).unwrap().to_bytes(&cpu).unwrap();
        let mut known = Vec::new();
        noise.read(3, 9, blocks * 32 - 9, &mut known);
        assert!(KvFormat::Q4_0.decode_blocks(&bytes).unwrap()[9..] == known);
    }
}
