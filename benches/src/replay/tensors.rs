//! The tensors of a pass. A token's values follow from its layer, origin and position alone, so a
//! sequence can be made again for the reference without keeping a copy of the cache.

use heedful::{
    Backend, Result, Tensor, TensorMut,
    hal::{View, ViewMut},
};

use super::pass::Pass;
use crate::noise::{Noise, Row};

/// How much memory one kind of layer gets.
#[derive(Debug, Clone, Copy)]
pub struct Allotment {
    /// Tokens in the largest pass.
    pub tokens: usize,
    /// Keys in the longest sequence.
    pub seq_len: usize,
    /// Sets of a layer's tensors, each with a cache or a pool of states if the layer has one.
    pub sets: usize,
    /// Pages in each cache, or slots in each pool.
    pub pages: usize,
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
        add: impl Fn(usize, usize, &mut Vec<u8>) -> Result<()>,
    ) -> Result<()> {
        let chunks: Vec<_> = pass.chunks().collect();
        for run in chunks.chunk_by(|(chunk, first), (_, next)| first + chunk.tokens == *next) {
            let mut bytes = Vec::new();
            for (chunk, _) in run {
                for position in chunk.context..chunk.context + chunk.tokens {
                    add(chunk.request, position, &mut bytes)?;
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

    /// Gives each token the row of `noise` that `seed(request, position)` picks.
    pub fn fill_from(
        &mut self,
        device: &D,
        pass: &Pass<'_>,
        noise: &Noise,
        seed: impl Fn(usize, usize) -> usize,
    ) -> Result<()> {
        let len = self.row.bytes();
        self.fill(device, pass, |request, at, bytes| noise.copy(seed(request, at), len, bytes))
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
