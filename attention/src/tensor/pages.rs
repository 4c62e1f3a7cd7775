//! A tensor as pages, each of which is some equal runs of contiguous bytes.

use heedful_hal::{Memory, ViewMut};

use super::TensorMut;
use crate::{Result, error::ensure};

/// Everything but `count` is in bytes.
pub(crate) struct Pages<'a, M: Memory + ?Sized> {
    /// From the first element to the last.
    pub view: ViewMut<'a, M>,
    pub count: usize,
    pub stride: usize,
    /// Where a page's runs start, counted from the page.
    pub runs: Vec<usize>,
    pub run_bytes: usize,
}

impl<'a, M: Memory + ?Sized> TensorMut<'a, M> {
    /// Takes the first axis for pages.
    pub(crate) fn into_pages(self) -> Result<Pages<'a, M>> {
        let (shape, strides, size) = (self.shape(), self.strides(), self.dtype.size());
        ensure!(!shape.is_empty(), "the cache has shape [], but its first axis must be its pages");
        ensure!(
            self.layout.is_disjoint(),
            "the cache has shape {shape:?} and strides {strides:?}, but its elements must not overlap"
        );
        let (count, elements) = (shape[0], self.layout.elements());
        let (mut runs, mut run_len, mut stride) = (Vec::new(), 1, 0);
        if count > 1 && !elements.is_empty() {
            let mut axes =
                Vec::from_iter(strides.iter().copied().zip(shape.iter().copied()).skip(1));
            axes.sort_unstable();
            (runs, stride) = (vec![0], strides[0] * size);
            for (stride, len) in axes.into_iter().filter(|&(_, len)| len > 1) {
                if stride == run_len {
                    run_len *= len;
                } else {
                    let shifted = |i| runs.iter().map(move |run| run + i * stride * size);
                    runs = (0..len).flat_map(shifted).collect();
                }
            }
        }
        let view = self.view.slice(elements.start * size..elements.end * size)?;
        Ok(Pages { view, count, stride, runs, run_bytes: run_len * size })
    }
}
