//! Random tensors that are made at the speed of a copy.
//!
//! A tensor repeats one random cycle, from a phase of its own. The cycle's length is prime, so a
//! row comes again only after that many rows, and any element is known without a download.

use heedful::{DType, Device, DeviceTensor, Result};
use heedful_conformance::HostTensor;

const CYCLE: usize = 65_521;

/// One cycle of random elements.
pub(super) struct Noise {
    dtype: DType,
    encoded: Vec<u8>,
}

impl Noise {
    /// Values that are close to standard normal.
    pub fn normal(dtype: DType, seed: u64) -> Self {
        Self::new(dtype, seed, |rng| (rng.f32() + rng.f32() + rng.f32() - 1.5) * 2.0)
    }

    /// A mask that shows seven keys in eight.
    pub fn mostly_true(seed: u64) -> Self {
        Self::new(DType::Bool, seed, |rng| f32::from(rng.u8(..8) > 0))
    }

    fn new(dtype: DType, seed: u64, draw: fn(&mut fastrand::Rng) -> f32) -> Self {
        let mut rng = fastrand::Rng::with_seed(seed);
        let encoded = dtype.encode_all(&(0..CYCLE).map(|_| draw(&mut rng)).collect::<Vec<_>>());
        Self { dtype, encoded }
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
        cycle.rotate_left(phase(layer) * self.dtype.size());
        let bytes = tensor.bytes_mut().byte_len();
        // A GPU takes a few large, word-aligned writes much faster than many small ones.
        let block = cycle.repeat(bytes.div_ceil(cycle.len()).clamp(1, 16));
        for start in (0..bytes).step_by(block.len()) {
            let end = bytes.min(start + block.len());
            device.write(tensor.bytes_mut().slice(start..end)?, &block[..end - start])?;
        }
        Ok(tensor)
    }

    /// Some runs of `len` elements of that layer's tensor, as a tensor of shape `[runs, 1, len]`.
    pub fn gather(
        &self,
        layer: usize,
        starts: impl ExactSizeIterator<Item = usize>,
        len: usize,
    ) -> Result<HostTensor> {
        let (shape, size) = ([starts.len(), 1, len], self.dtype.size());
        let mut bytes = Vec::with_capacity(starts.len() * len * size);
        for start in starts {
            let (mut from, mut left) = ((phase(layer) + start) % CYCLE * size, len * size);
            while left > 0 {
                let piece = left.min(self.encoded.len() - from);
                bytes.extend_from_slice(&self.encoded[from..from + piece]);
                (from, left) = (0, left - piece);
            }
        }
        HostTensor::from_bytes(self.dtype, &shape, bytes)
    }
}

fn phase(layer: usize) -> usize {
    layer * 7919 % CYCLE
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn elements_are_known_without_a_download() {
        let (cpu, noise) = (heedful::Cpu::new().unwrap(), Noise::normal(DType::F8E4M3, 1));
        let len = 17 * CYCLE + 5;
        let downloaded = noise.tensor(&cpu, 3, &[len]).unwrap().to_bytes(&cpu).unwrap();
        assert!(&downloaded[9..] == noise.gather(3, 9..10, len - 9).unwrap().bytes());
    }
}
