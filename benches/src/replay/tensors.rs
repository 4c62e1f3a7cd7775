//! Generated Q, K and V. A token's values follow from its layer, request and position alone, so a
//! sequence can be made again for the reference without keeping a copy of the cache.

use std::hash::{DefaultHasher, Hash, Hasher};

use heedful::{
    Backend, DType, Result, Tensor, TensorMut,
    hal::{View, ViewMut},
};
use heedful_conformance::HostTensor;

use super::pass::Pass;

/// How many different rows a [`Noise`] has.
const ROWS: usize = 1 << 16;

/// A token's heads: a slice of one random strip, from an offset that the token hashes to.
pub struct Noise {
    strip: HostTensor,
    row: Row,
}

/// What one token has in a tensor.
#[derive(Debug, Clone, Copy)]
pub struct Row {
    pub dtype: DType,
    pub heads: usize,
    pub dim: usize,
}

impl Row {
    pub fn bytes(&self) -> usize {
        self.heads * self.dim * self.dtype.size()
    }
}

impl Noise {
    pub fn new(row: Row, seed: u64) -> Result<Self> {
        Ok(Self { strip: HostTensor::random(row.dtype, &[ROWS + row.heads * row.dim], seed)?, row })
    }

    pub fn token(&self, layer: usize, request: usize, position: usize) -> &[u8] {
        let mut hasher = DefaultHasher::new();
        (layer, request, position).hash(&mut hasher);
        let start = hasher.finish() as usize % ROWS * self.row.dtype.size();
        &self.strip.bytes()[start..][..self.row.bytes()]
    }

    /// `[positions, heads, dim]` for some of a request's tokens and heads, rounded to `dtype`.
    pub fn gather(
        &self,
        layer: usize,
        request: usize,
        positions: std::ops::Range<usize>,
        heads: std::ops::Range<usize>,
        dtype: DType,
    ) -> Result<HostTensor> {
        let head_bytes = self.row.dim * self.row.dtype.size();
        let (shape, mut bytes) = ([positions.len(), heads.len(), self.row.dim], Vec::new());
        for token in positions.map(|position| self.token(layer, request, position)) {
            bytes.extend_from_slice(&token[heads.start * head_bytes..heads.end * head_bytes]);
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

    /// Writes `token(request, position)` for each of the pass's real tokens.
    ///
    /// Padding keeps whatever an earlier pass left there.
    pub fn fill<'n>(
        &mut self,
        device: &D,
        pass: &Pass<'_>,
        token: impl Fn(usize, usize) -> &'n [u8],
    ) -> Result<()> {
        let chunks: Vec<_> = pass.chunks().collect();
        for run in chunks.chunk_by(|(chunk, first), (_, next)| first + chunk.tokens == *next) {
            let mut bytes = Vec::new();
            for (chunk, _) in run {
                for position in chunk.context..chunk.context + chunk.tokens {
                    bytes.extend_from_slice(token(chunk.request, position));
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
