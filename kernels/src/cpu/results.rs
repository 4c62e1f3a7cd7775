//! Turning a row's softmax state into its output, or into a partial result if keys were split.

use heedful_hal::cpu::Block;

use super::{
    call::{Call, Query},
    element::narrow,
    rows::{RowLayout, RowsMut, f32_at},
    simd::{MAX_LANES, Simd},
};
use crate::{DType, Operand};

/// The scalars of an online softmax. Beside them goes the sum of `exp(score - max) * value`.
#[derive(Debug, Clone, Copy)]
pub struct Softmax {
    /// Never below `f32::MIN`, so that a hidden key's `-inf - max` is not NaN.
    pub max: f32,
    /// The sum of `exp(score - max)`, which is zero just when no key is visible.
    pub sum: f32,
}

/// The bytes of one partial result: the weighted values, then the [`Softmax`] in a line of its own.
pub fn partial_bytes(v_head_dim: usize) -> usize {
    (v_head_dim.next_multiple_of(MAX_LANES) + MAX_LANES) * size_of::<f32>()
}

/// All that one block writes.
pub struct Results<'a> {
    call: &'a Call<'a>,
    out: RowsMut,
    lse: RowsMut,
    partials: RowsMut,
}

impl<'a> Results<'a> {
    /// # Safety
    ///
    /// `call` was unpacked from `block`, whose outputs are `out`, `lse` and the partial results.
    /// The result is given only the queries of `call.work`, which no other block has in this split.
    pub unsafe fn new(block: &Block<'a>, call: &'a Call<'a>) -> Self {
        let floats = partial_bytes(call.params.v_head_dim) / size_of::<f32>();
        let partial = Operand { view: (), shape: [0, 0, 0, floats], strides: [floats, 0, 0] };
        // SAFETY: each query has rows of its own in `out` and `lse`, which only a job with one
        // split or the reduction writes, and a partial result of its own for each split.
        unsafe {
            Self {
                call,
                out: RowsMut::new(&block.outputs[0], call.params.out),
                lse: RowsMut::new(&block.outputs[1], call.params.lse),
                partials: RowsMut::new(&block.outputs[2], RowLayout::of(&partial, DType::F32)),
            }
        }
    }

    /// Where the output starts, for prefetching.
    #[inline(always)]
    pub fn out_address(&self) -> *const u8 {
        self.out.address()
    }

    #[inline(always)]
    fn partial(&mut self, query: &Query, split: usize) -> (&mut [u8], &mut [u8]) {
        // A query's splits are adjacent, so that the reduction reads in order.
        let job = &self.call.work.job;
        let index = job.first_partial + (query.kv_head * job.rows + query.row) * job.splits + split;
        let row = self.partials.row([index, 0, 0]);
        row.split_at_mut(row.len() - MAX_LANES * size_of::<f32>())
    }

    /// What one split left for a query.
    #[inline(always)]
    pub fn read_partial<S: Simd>(
        &mut self,
        query: &Query,
        split: usize,
    ) -> (&[S::Vector], Softmax) {
        let (values, softmax) = self.partial(query, split);
        (bytemuck::cast_slice(values), Softmax { max: f32_at(softmax, 0), sum: f32_at(softmax, 1) })
    }

    /// Stores what this block's split gave for a query. `values` is used up.
    #[inline(always)]
    pub fn write<S: Simd>(
        &mut self,
        simd: S,
        query: &Query,
        values: &mut [S::Vector],
        softmax: Softmax,
    ) {
        if self.call.work.job.splits == 1 {
            return self.finish(simd, query, values, softmax);
        }
        let (to_values, to_softmax) = self.partial(query, self.call.work.split);
        to_values[..size_of_val(values)].copy_from_slice(bytemuck::cast_slice(values));
        to_softmax[..8].copy_from_slice(bytemuck::cast_slice(&[softmax.max, softmax.sum]));
    }

    /// Normalises and stores what all the keys gave for a query. `values` is used up.
    #[inline(always)]
    pub fn finish<S: Simd>(
        &mut self,
        simd: S,
        query: &Query,
        values: &mut [S::Vector],
        softmax: Softmax,
    ) {
        let mut factor = self.call.params.out_scale / softmax.sum;
        if self.call.sinks.is_some() || !self.lse.is_empty() {
            factor *= self.write_lse(query, softmax);
        }
        let row = self.out.row(query.index);
        if softmax.sum == 0.0 {
            return row.fill(0);
        }
        for value in values.iter_mut() {
            *value = simd.mul(*value, simd.splat(factor));
        }
        narrow(simd, values, self.call.params.out.dtype(), row);
    }

    /// Writes `lse` if it is wanted, and gives the share of probability that the sink leaves.
    fn write_lse(&mut self, query: &Query, softmax: Softmax) -> f32 {
        let per_head = |values: &[u8]| f64::from(f32_at(values, query.head));
        let mut of_keys = f64::from(softmax.max) + f64::from(softmax.sum.ln());
        if let Some(slopes) = self.call.alibi_slopes {
            let (_, gap) = self.call.work.sequence.nearest_key(query.token);
            of_keys -= per_head(slopes) * gap as f64;
        }
        let (lse, share) = match self.call.sinks.map(per_head) {
            None | Some(f64::NEG_INFINITY) => (of_keys, 1.0),
            Some(sink) => {
                let lse = of_keys.max(sink) + (-(of_keys - sink).abs()).exp().ln_1p();
                (lse, 1.0 / (1.0 + (sink - of_keys).exp()))
            }
        };
        if !self.lse.is_empty() {
            self.lse.row(query.index).copy_from_slice(&(lse as f32).to_le_bytes());
        }
        share as f32
    }
}
