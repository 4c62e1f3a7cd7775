//! The random inputs of every benchmark and replay, made at the speed of a copy.
//!
//! A tensor repeats one random cycle, from a phase of its own. The cycle's length is prime, so a
//! row comes again only after that many rows, and any element is known without a download.

use std::ops::Range;

use heedful::{DType, Device, DeviceTensor, KeyLists, KvFormat, KvType, Result, hal::reserve};
use heedful_conformance::HostTensor;

const CYCLE_ELEMENTS: usize = 65_521;
const CYCLE_GROUPS: usize = 2039;
/// The standard deviation of elements that have scales, which fills the range of an i8.
const SCALED_SPREAD: f32 = 40.0;

/// What one token has in a tensor.
#[derive(Debug, Clone, Copy)]
pub struct Row {
    pub dtype: DType,
    pub heads: usize,
    pub dim: usize,
}

impl Row {
    pub fn len(&self) -> usize {
        self.heads * self.dim
    }

    pub fn bytes(&self) -> usize {
        self.len() * self.dtype.size()
    }

    /// The elements of these heads.
    pub fn span(&self, heads: &Range<usize>) -> Range<usize> {
        heads.start * self.dim..heads.end * self.dim
    }
}

/// Some of a tensor's elements, by their flat indices.
pub fn download<D: Device>(
    device: &D,
    tensor: &mut DeviceTensor<D>,
    elements: Range<usize>,
) -> Result<Vec<f32>> {
    let dtype = tensor.view().dtype();
    let (start, mut bytes) =
        (elements.start * dtype.size(), vec![0; elements.len() * dtype.size()]);
    device.read(tensor.bytes_mut().slice(start..start + bytes.len())?.as_view(), &mut bytes)?;
    Ok(dtype.decode_all(&bytes))
}

/// One cycle of random elements, or of groups that share a scale.
pub struct Noise {
    dtype: DType,
    encoded: Vec<u8>,
    /// What attention will take `encoded` for.
    values: Vec<f32>,
    /// How many elements or groups there are.
    units: usize,
}

impl Noise {
    /// Values that are close to standard normal.
    pub fn normal(dtype: DType, seed: u64) -> Self {
        Self::new(dtype, seed, normal)
    }

    pub fn new(dtype: DType, seed: u64, draw: impl Fn(&mut fastrand::Rng) -> f32) -> Self {
        let encoded = dtype.encode_all(&draws(CYCLE_ELEMENTS, seed, draw));
        Self { dtype, values: dtype.decode_all(&encoded), encoded, units: CYCLE_ELEMENTS }
    }

    /// New keys or values in `dtype`, whose values are those that a cache of type `stored` keeps.
    ///
    /// They lie at the middle of that type's steps. Otherwise a device that rounded a tie the other
    /// way would be off by a whole step, and seem wrong.
    pub fn to_append(dtype: DType, stored: KvType, dim: usize, seed: u64) -> Self {
        let (group, units) = match (stored.groups(), stored.format.block_bytes()) {
            (Some(groups), _) => (dim / groups, CYCLE_GROUPS),
            (_, Some(_)) => (KvFormat::BLOCK_LEN, CYCLE_GROUPS),
            _ => (1, CYCLE_ELEMENTS),
        };
        let encoded = dtype.encode_all(&kept(stored, group, &draws(units * group, seed, normal)));
        Self { dtype, values: kept(stored, group, &dtype.decode_all(&encoded)), encoded, units }
    }

    /// The tensor of one layer.
    pub fn tensor<D: Device>(
        &self,
        device: &D,
        layer: usize,
        shape: &[usize],
    ) -> Result<DeviceTensor<D>> {
        let mut tensor = DeviceTensor::zeros(device, self.dtype, shape)?;
        let bytes = tensor.bytes_mut().byte_len();
        // A GPU takes a few large, word-aligned writes much faster than many small ones.
        let mut block = Vec::new();
        self.copy(layer, bytes.clamp(1, 16 * self.encoded.len()), &mut block)?;
        for start in (0..bytes).step_by(block.len()) {
            let end = bytes.min(start + block.len());
            device.write(tensor.bytes_mut().slice(start..end)?, &block[..end - start])?;
        }
        Ok(tensor)
    }

    pub fn host_tensor(&self, layer: usize, shape: &[usize]) -> Result<HostTensor> {
        let mut bytes = Vec::new();
        self.copy(layer, shape.iter().product::<usize>() * self.dtype.size(), &mut bytes)?;
        HostTensor::from_bytes(self.dtype, shape, bytes)
    }

    /// Adds to `bytes` the first `len` of that layer's tensor.
    pub fn copy(&self, layer: usize, len: usize, bytes: &mut Vec<u8>) -> Result<()> {
        self.extend(&self.encoded, layer, 0..len, bytes)
    }

    /// A tensor of the `len` values from each of `starts`, which give a layer and a flat index.
    pub fn gather(
        &self,
        dtype: DType,
        shape: &[usize],
        starts: impl IntoIterator<Item = (usize, usize)>,
        len: usize,
    ) -> Result<HostTensor> {
        let mut values = Vec::new();
        for (layer, start) in starts {
            self.extend(&self.values, layer, start..start + len, &mut values)?;
        }
        HostTensor::from_f32(dtype, shape, &values)
    }

    /// The value at a flat index of that layer's tensor.
    pub fn value(&self, layer: usize, index: usize) -> f32 {
        self.values[(self.phase(layer, self.values.len()) + index) % self.values.len()]
    }

    fn extend<T: Copy>(
        &self,
        cycle: &[T],
        layer: usize,
        part: Range<usize>,
        to: &mut Vec<T>,
    ) -> Result<()> {
        let (mut from, mut len) =
            ((self.phase(layer, cycle.len()) + part.start) % cycle.len(), part.len());
        reserve(to, len)?;
        while len > 0 {
            let piece = len.min(cycle.len() - from);
            to.extend_from_slice(&cycle[from..from + piece]);
            (from, len) = (0, len - piece);
        }
        Ok(())
    }

    /// Where a layer's tensor starts, in a cycle that is `len` bytes or values long.
    fn phase(&self, layer: usize, len: usize) -> usize {
        layer % self.units * 7919 % self.units * (len / self.units)
    }
}

/// K or V as it is stored.
pub struct KvNoise {
    stored: KvType,
    dim: usize,
    elements: Noise,
    scales: Option<Noise>,
}

impl KvNoise {
    /// Heads of `dim` values that are close to standard normal.
    pub fn new(stored: KvType, dim: usize, seed: u64) -> Self {
        let KvType { dtype, format } = stored;
        let spread = stored.groups().map_or(1.0, |_| SCALED_SPREAD);
        let blocks = |_| {
            let encoded =
                format.encode_blocks(&draws(CYCLE_GROUPS * KvFormat::BLOCK_LEN, seed, normal))?;
            Some(Noise {
                dtype,
                values: format.decode_blocks(&encoded)?,
                encoded,
                units: CYCLE_GROUPS,
            })
        };
        let plain = || Noise::new(dtype, seed, |rng| spread * normal(rng));
        let elements = format.block_bytes().and_then(blocks).unwrap_or_else(plain);
        let scales = |_| Noise::new(DType::F32, !seed, |rng| (0.5 + rng.f32()) / spread);
        Self { stored, dim, elements, scales: stored.groups().map(scales) }
    }

    /// The elements and any scales, with the `outer` axes before that of a head.
    pub fn tensors<T>(
        &self,
        outer: &[usize],
        make: impl Fn(&Noise, &[usize]) -> Result<T>,
    ) -> Result<(T, Option<T>)> {
        let tensor = |(noise, len)| make(noise, &[outer, &[len]].concat());
        let scales = self.scales.as_ref().zip(self.stored.groups()).map(tensor).transpose()?;
        Ok((tensor((&self.elements, self.stored.format.stored_len(self.dim)))?, scales))
    }

    /// Adds to `values` the first `len` of the `head`th head of that layer's tensor.
    pub fn read_head(
        &self,
        layer: usize,
        head: usize,
        len: usize,
        values: &mut Vec<f32>,
    ) -> Result<()> {
        let start = values.len();
        let (elements, first) = (&self.elements, head * self.dim);
        elements.extend(&elements.values, layer, first..first + len, values)?;
        if let Some((scales, groups)) = self.scales.as_ref().zip(self.stored.groups()) {
            for (index, group) in values[start..].chunks_mut(self.dim / groups).enumerate() {
                let scale = scales.value(layer, head * groups + index);
                group.iter_mut().for_each(|value| *value *= scale);
            }
        }
        Ok(())
    }
}

/// A list such as an indexer might choose: distinct entries in no order, spread at random over
/// `keys`. There may be too few to fill it.
pub fn key_list(size: KeyLists, keys: Range<usize>, seed: u64) -> Vec<usize> {
    let first = keys.start / size.index_block;
    let offered = keys.end.div_ceil(size.index_block) - first;
    let (count, mut rng) = (size.entries.min(offered), fastrand::Rng::with_seed(seed));
    let bound = |index: usize| first + index * offered / count;
    let mut entries = Vec::from_iter((0..count).map(|i| rng.usize(bound(i)..bound(i + 1))));
    rng.shuffle(&mut entries);
    entries
}

/// Adds a whole list to the bytes of `key_indices`, with -1 after its entries.
pub fn encode_key_list(size: KeyLists, entries: &[usize], bytes: &mut Vec<u8>) -> Result<()> {
    reserve(bytes, size.entries * size_of::<i32>())?;
    let padded = entries.iter().map(|&entry| entry as i32).chain(std::iter::repeat(-1));
    bytes.extend(padded.take(size.entries).flat_map(i32::to_le_bytes));
    Ok(())
}

/// What a cache gives back for `values`, of which each `group` shares any scale.
fn kept(stored: KvType, group: usize, values: &[f32]) -> Vec<f32> {
    let KvType { dtype, format } = stored;
    let rounded = |group: &[f32]| {
        let peak = group.iter().fold(f32::MIN_POSITIVE, |peak, value| value.abs().max(peak));
        let scale = stored.groups().map_or(1.0, |_| peak / dtype.largest());
        Vec::from_iter(group.iter().map(|value| scale * dtype.decode(dtype.encode(value / scale))))
    };
    let blocks = format.encode_blocks(values).and_then(|bytes| format.decode_blocks(&bytes));
    blocks.unwrap_or_else(|| values.chunks(group).flat_map(rounded).collect())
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
        let (cpu, blocks) = (heedful::Cpu::new().unwrap(), 17 * CYCLE_GROUPS + 5);
        let noise = KvNoise::new("q4_0".parse().unwrap(), 32, 1).elements;
        let bytes = noise.tensor(&cpu, 3, &[blocks * 18]).unwrap().to_bytes(&cpu).unwrap();
        let len = blocks * 32 - 9;
        let known = noise.gather(DType::F32, &[len], [(3, 9)], len).unwrap();
        assert!(KvFormat::Q4_0.decode_blocks(&bytes).unwrap()[9..] == known.to_f32());
    }
}
