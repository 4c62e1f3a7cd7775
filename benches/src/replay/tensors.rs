//! Generated Q, K and V. A token's values follow from its layer, origin and position alone, so a
//! sequence can be made again for the reference without keeping a copy of the cache.

use std::hash::{DefaultHasher, Hash, Hasher};

use heedful::{
    Backend, DType, KvFormat, Result, Tensor, TensorMut,
    hal::{View, ViewMut},
};
use heedful_conformance::HostTensor;

use super::{pass::Pass, prefixes::Origin};
use crate::kv_types::KvType;

/// How many different rows a [`Noise`] has, and how many if they are made of groups.
const ROWS: usize = 1 << 16;
const GROUPED_ROWS: usize = 1 << 11;

/// A token's heads: a slice of one random strip, from an offset that the token hashes to.
pub struct Noise {
    strip: HostTensor,
    row: Row,
    /// How many offsets there are, and the elements from one to the next.
    offsets: (usize, usize),
}

/// What one token has in a tensor.
#[derive(Debug, Clone, Copy)]
pub struct Row {
    pub dtype: DType,
    pub heads: usize,
    pub dim: usize,
}

/// All that a token's values depend on.
#[derive(Debug, Clone, Copy, Hash)]
pub struct Token {
    pub layer: usize,
    pub origin: Origin,
    pub position: usize,
}

impl Row {
    pub fn bytes(&self) -> usize {
        self.heads * self.dim * self.dtype.size()
    }
}

impl Token {
    pub fn seed(&self) -> u64 {
        let mut hasher = DefaultHasher::new();
        self.hash(&mut hasher);
        hasher.finish()
    }
}

impl Noise {
    pub fn new(row: Row, seed: u64) -> Result<Self> {
        let strip = HostTensor::random(row.dtype, &[ROWS + row.heads * row.dim], seed)?;
        Ok(Self { strip, row, offsets: (ROWS, 1) })
    }

    /// Values for a cache of type `stored`. If that has scales, it holds them exactly: otherwise a
    /// device that rounded a tie the other way would be off by a whole step, and seem wrong.
    pub fn for_cache(row: Row, stored: KvType, seed: u64) -> Result<Self> {
        let (group, steps, peak) = match stored.format {
            KvFormat::Q8_0 => (KvFormat::BLOCK_LEN, DType::I8, 127.0),
            KvFormat::Q4_0 => (KvFormat::BLOCK_LEN, DType::I8, -8.0),
            KvFormat::Scaled { groups } => (row.dim / groups, stored.dtype, stored.dtype.largest()),
            _ => return Self::new(row, seed),
        };
        let (mut rng, mut unit, top) = (fastrand::Rng::with_seed(seed), 0.0, peak.abs());
        // Each group starts with its peak, which makes its scale a power of two.
        let value = |index: usize| {
            if index.is_multiple_of(group) {
                unit = (f32::from(rng.u8(..3)) - top.log2().ceil()).exp2();
                return unit * peak;
            }
            unit * steps.decode(steps.encode((top - 1.0) * (2.0 * rng.f32() - 1.0)))
        };
        let len = GROUPED_ROWS * group + row.heads * row.dim;
        let strip = HostTensor::from_fn(row.dtype, &[len], value)?;
        Ok(Self { strip, row, offsets: (GROUPED_ROWS, group) })
    }

    pub fn row(&self, token: Token) -> &[u8] {
        let (count, step) = self.offsets;
        let start = token.seed() as usize % count * step * self.row.dtype.size();
        &self.strip.bytes()[start..][..self.row.bytes()]
    }

    /// `[tokens, heads, dim]`, with the first `dim` elements of some heads, rounded to `dtype`.
    pub fn gather(
        &self,
        tokens: impl ExactSizeIterator<Item = Token>,
        heads: std::ops::Range<usize>,
        dim: usize,
        dtype: DType,
    ) -> Result<HostTensor> {
        let size = self.row.dtype.size();
        let (shape, mut bytes) = ([tokens.len(), heads.len(), dim], Vec::new());
        for row in tokens.map(|token| self.row(token)) {
            for head in heads.clone() {
                bytes.extend_from_slice(&row[head * self.row.dim * size..][..dim * size]);
            }
        }
        if dtype != self.row.dtype {
            bytes = dtype.encode_all(&self.row.dtype.decode_all(&bytes));
        }
        HostTensor::from_bytes(dtype, &shape, bytes)
    }
}

/// Device memory for one tensor of any pass.
pub struct Activations<D: Backend> {
    buffer: D::Buffer,
    row: Row,
}

impl<D: Backend> Activations<D> {
    pub fn new(device: &D, row: Row, tokens: usize) -> Result<Self> {
        Ok(Self { buffer: device.alloc(tokens * row.bytes())?, row })
    }

    /// Writes the pass's real tokens, whose bytes `add(request, position, bytes)` gives.
    ///
    /// Padding keeps whatever an earlier pass left there.
    pub fn fill(
        &mut self,
        device: &D,
        pass: &Pass<'_>,
        add: impl Fn(usize, usize, &mut Vec<u8>),
    ) -> Result<()> {
        let chunks: Vec<_> = pass.chunks().collect();
        for run in chunks.chunk_by(|(chunk, first), (_, next)| first + chunk.tokens == *next) {
            let mut bytes = Vec::new();
            for (chunk, _) in run {
                for position in chunk.context..chunk.context + chunk.tokens {
                    add(chunk.request, position, &mut bytes);
                }
            }
            let start = run[0].1 * self.row.bytes();
            device.write(
                ViewMut::new(&mut *self.buffer).slice(start..start + bytes.len())?,
                &bytes,
            )?;
        }
        Ok(())
    }

    pub fn read_token(&self, device: &D, token: usize) -> Result<Vec<f32>> {
        let mut bytes = vec![0; self.row.bytes()];
        let start = token * bytes.len();
        device.read(View::new(&*self.buffer).slice(start..start + bytes.len())?, &mut bytes)?;
        Ok(self.row.dtype.decode_all(&bytes))
    }

    pub fn view(&self, [rows, width]: [usize; 2]) -> Result<Tensor<'_, D::Memory>> {
        let Row { dtype, heads, dim } = self.row;
        Tensor::new(View::new(&*self.buffer), dtype, &[rows, width, heads, dim])
    }

    pub fn view_mut(&mut self, [rows, width]: [usize; 2]) -> Result<TensorMut<'_, D::Memory>> {
        let Row { dtype, heads, dim } = self.row;
        TensorMut::new(ViewMut::new(&mut *self.buffer), dtype, &[rows, width, heads, dim])
    }
}
