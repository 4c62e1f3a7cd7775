//! Turning a row's softmax state into its output, or into a partial result if keys were split.

use bytemuck::{Pod, Zeroable};
use heedful_hal::cpu::Block;

use super::{
    call::Call,
    element::narrow_each,
    leaf::LEAF_KEYS,
    query::Query,
    rows::{RowLayout, RowsMut, f32_at},
    simd::{MAX_LANES, Simd},
    tree::State,
};

/// What follows the sums of a partial result, in a cache line of its own.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Footer {
    /// The first leaf of the split, which places it in the tree.
    leaf: usize,
    max: f32,
    padding: [u32; 13],
}

/// The bytes of one partial result: a row of a [`State`]'s sums, and a [`Footer`].
pub fn partial_bytes(v_head_dim: usize) -> usize {
    (MAX_LANES + v_head_dim.next_multiple_of(MAX_LANES)) * size_of::<f32>() + size_of::<Footer>()
}

/// All that one block writes.
pub struct Results<'a> {
    call: &'a Call<'a>,
    out: RowsMut,
    lse: RowsMut,
    partials: RowsMut,
    /// The leaf in which the block's split starts.
    first_leaf: usize,
    /// Whether a row had sound weights, and yet a sum of values that is not finite.
    is_suspect: bool,
}

impl<'a> Results<'a> {
    /// The results of a split that starts at `position`.
    ///
    /// # Safety
    ///
    /// `call` is the parameters of `block`, whose outputs are `out`, `lse` and the partial results.
    /// The result is given only rows that no other block has in the same split.
    pub unsafe fn new(block: &Block<'a>, call: &'a Call<'a>, position: usize) -> Self {
        let row_bytes = partial_bytes(call.spec.v_head_dim);
        let partial = RowLayout { row_bytes, byte_strides: [row_bytes, 0, 0] };
        // SAFETY: each query has rows of its own in `out` and `lse`, which only a sequence with one
        // split or the reduction writes, and a partial result of its own for each split.
        unsafe {
            Self {
                call,
                out: RowsMut::new(&block.outputs[0], call.out),
                lse: RowsMut::new(&block.outputs[1], call.lse),
                partials: RowsMut::new(&block.outputs[2], partial),
                first_leaf: position / LEAF_KEYS,
                is_suspect: false,
            }
        }
    }

    /// Whether a key that a row does not see may have reached it, since this was last asked.
    pub fn take_suspicion(&mut self) -> bool {
        std::mem::take(&mut self.is_suspect)
    }

    /// The address and the length of what a query will write, for prefetching.
    #[inline(always)]
    pub fn destination(&self, query: &Query, kv_head: usize) -> (usize, usize) {
        let (rows, index) = match query.partial(self.call, kv_head) {
            Some(partial) => (&self.partials, [partial, 0, 0]),
            None => (&self.out, query.index(self.call, kv_head)),
        };
        (rows.address(index), rows.layout.row_bytes)
    }

    #[inline(always)]
    fn partial<S: Simd>(&mut self, index: usize) -> (&mut [S::Vector], &mut Footer) {
        let bytes = self.partials.row([index, 0, 0]);
        let (sums, footer) = bytes.split_at_mut(bytes.len() - size_of::<Footer>());
        let vectors = 1 + self.call.spec.v_head_dim.div_ceil(S::LANES);
        (&mut bytemuck::cast_slice_mut(sums)[..vectors], bytemuck::from_bytes_mut(footer))
    }

    /// The first leaf of the split that left a partial result.
    #[inline(always)]
    pub fn leaf_of_partial<S: Simd>(&mut self, index: usize) -> usize {
        self.partial::<S>(index).1.leaf
    }

    /// Copies a partial result to `row` of `state`.
    #[inline(always)]
    pub fn read_partial<S: Simd>(&mut self, index: usize, state: &mut State<'_, S>, row: usize) {
        let (sums, footer) = self.partial::<S>(index);
        state.maxima[row] = footer.max;
        for (vector, &sum) in sums.iter().enumerate() {
            state.sums[state.strides.at(row, vector)] = sum;
        }
    }

    /// Stores what `row` of `state` holds for a query.
    #[inline(always)]
    pub fn write<S: Simd>(
        &mut self,
        simd: S,
        (query, kv_head): (&Query, usize),
        (state, row): (&State<'_, S>, usize),
    ) {
        let (call, max, leaf) = (self.call, state.maxima[row], self.first_leaf);
        let sums = |vector: usize| state.sums[state.strides.at(row, vector)];
        let (sum, mut probe) = (simd.sum4([sums(0); 4])[0], simd.zero());
        if let Some(index) = query.partial(call, kv_head) {
            let (to, footer) = self.partial::<S>(index);
            (footer.leaf, footer.max) = (leaf, max);
            for (vector, to) in to.iter_mut().enumerate() {
                (*to, probe) = (sums(vector), simd.add(probe, sums(vector)));
            }
        } else {
            let (index, mut factor) = (query.index(call, kv_head), call.out_scale / sum);
            if call.sinks.is_some() || !self.lse.is_empty() {
                factor *= self.write_lse(query, index, max, sum);
            }
            let out = self.out.row(index);
            // The sum is zero just when no key is visible.
            if sum == 0.0 {
                return out.fill(0);
            }
            narrow_each(
                simd,
                call.spec.dtype,
                out,
                #[inline(always)]
                |vector| {
                    probe = simd.add(probe, sums(1 + vector));
                    // Adding zero drops the sign of a zero, which hidden keys may have changed.
                    simd.mul_add(sums(1 + vector), simd.splat(factor), simd.zero())
                },
            );
        }
        let is_finite = simd.differing_lanes(simd.mul(probe, simd.zero()), simd.zero()) == 0;
        self.is_suspect |= !is_finite && !sum.is_nan();
    }

    /// Writes `lse` if it is wanted, and gives the share of probability that the sink leaves.
    fn write_lse(&mut self, query: &Query, index: [usize; 3], max: f32, sum: f32) -> f32 {
        let per_head = |values: &[u8]| f64::from(f32_at(values, index[2]));
        let mut of_keys = f64::from(max) + f64::from(sum.ln());
        if let Some(slopes) = self.call.alibi_slopes {
            let (_, gap) = query.nearest_key(self.call);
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
            self.lse.row(index).copy_from_slice(&(lse as f32).to_le_bytes());
        }
        share as f32
    }
}
