//! What a vendor's kernels would do, as plain loops on the host. A real port has none of this.
//!
//! The device charges a launch for its whole shape, so these loops are free to skip the padding.

mod attention;
mod merge;
mod scatter;

pub(crate) use attention::{AttentionParams, Block, Query};
use bytemuck::{Pod, Zeroable, pod_read_unaligned};
use heedful::{
    DType,
    backend::Operand,
    hal::{Launch, View, ViewMut},
};
pub(crate) use merge::MergeParams;
pub(crate) use scatter::ScatterParams;

use crate::graph::{Graph, Operator};

pub(crate) fn run(graph: &Graph, launch: Launch<'_, '_, [u8]>) {
    let Launch { inputs, outputs, params, .. } = launch;
    match graph.operator {
        Operator::FlatAttention(spec) => {
            attention::run(&spec, &pod_read_unaligned(params), inputs, outputs);
        }
        Operator::Scatter { from, to } => {
            scatter::run([from, to], &pod_read_unaligned(params), inputs, &mut outputs[0]);
        }
        Operator::Merge(dtype) => merge::run(dtype, &pod_read_unaligned(params), inputs, outputs),
    }
}

/// Where a tensor's elements lie. Its last axis is contiguous.
#[derive(Debug, Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Layout {
    shape: [usize; 4],
    strides: [usize; 3],
}

impl Layout {
    pub fn of<V>(operand: &Operand<V>) -> Self {
        Self { shape: operand.shape, strides: operand.strides }
    }

    fn offset(&self, index: [usize; 3]) -> usize {
        index.iter().zip(self.strides).map(|(index, stride)| index * stride).sum()
    }

    /// The values along the last axis.
    fn load(&self, view: View<'_>, dtype: DType, index: [usize; 3]) -> impl Iterator<Item = f64> {
        let first = self.offset(index);
        (first..first + self.shape[3]).map(move |element| load(view, dtype, element))
    }

    fn store(
        &self,
        view: &mut ViewMut<'_>,
        dtype: DType,
        index: [usize; 3],
        values: impl IntoIterator<Item = f64>,
    ) {
        let size = dtype.size();
        let elements = view.bytes_mut()[self.offset(index) * size..].chunks_exact_mut(size);
        for (element, value) in elements.zip(values) {
            element.copy_from_slice(&dtype.encode(value as f32).to_le_bytes()[..size]);
        }
    }
}

fn load(view: View<'_>, dtype: DType, element: usize) -> f64 {
    let bytes = &view.bytes()[element * dtype.size()..][..dtype.size()];
    dtype.decode(bytes.iter().rfold(0, |bits, &byte| bits << 8 | u32::from(byte))).into()
}

fn table<T: Pod>(view: View<'_>) -> impl Iterator<Item = T> {
    view.bytes().chunks_exact(size_of::<T>()).map(pod_read_unaligned)
}

/// A softmax-weighted mean of vectors that arrive one at a time.
struct Softmax {
    /// The highest score so far, and the sum of the weights relative to its weight.
    top: f64,
    sum: f64,
    mean: Vec<f64>,
}

impl Softmax {
    fn new(dim: usize) -> Self {
        Self { top: f64::NEG_INFINITY, sum: 0.0, mean: vec![0.0; dim] }
    }

    /// A score of -inf adds nothing, even if its values are NaN.
    fn add(&mut self, score: f64, values: impl IntoIterator<Item = f64>) {
        if score == f64::NEG_INFINITY {
            return;
        }
        let top = self.top.max(score);
        let (old, new) = (self.sum * (self.top - top).exp(), (score - top).exp());
        for (mean, value) in self.mean.iter_mut().zip(values) {
            *mean = (*mean * old + value * new) / (old + new);
        }
        (self.top, self.sum) = (top, old + new);
    }

    /// Writes the mean to the first output, and `lse` to the second if there is one.
    fn store(self, outputs: &mut [ViewMut<'_>], dtype: DType, to: [Layout; 2], index: [usize; 3]) {
        to[0].store(&mut outputs[0], dtype, index, self.mean);
        if let Some(lse) = outputs.get_mut(1) {
            to[1].store(lse, DType::F32, index, [self.top + self.sum.ln()]);
        }
    }
}
