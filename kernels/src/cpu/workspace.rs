//! Dividing a block's workspace into its buffers.

use super::simd::Simd;

/// The bytes that buffers of these lengths, in vectors, take.
pub fn bytes<S: Simd>(lengths: &[usize]) -> usize {
    lengths.iter().sum::<usize>() * size_of::<S::Vector>()
}

/// Buffers of these lengths, in vectors. They hold whatever the last block left.
pub fn carve<S: Simd, const N: usize>(
    workspace: &mut [u8],
    lengths: [usize; N],
) -> [&mut [S::Vector]; N] {
    let mut rest = bytemuck::cast_slice_mut(workspace);
    lengths.map(|length| rest.split_off_mut(..length).expect("the program sized its workspace"))
}

/// A row length of at least `vectors` that is an odd number of cache lines, so that a column of
/// rows spreads over all the sets of L1.
pub fn padded<S: Simd>(vectors: usize) -> usize {
    let per_line = 64 / size_of::<S::Vector>();
    (vectors.div_ceil(per_line) | 1) * per_line
}
