//! Copying whole pages within a cache, on its device.

use std::collections::HashSet;

use heedful_hal::Device;

use crate::{Result, TensorMut, error::ensure};

/// Copies page `from` to page `to` for each `(from, to)`, in order, without leaving the device.
///
/// `cache` is any tensor whose first axis is its pages: K, V, or scales, in any type and layout.
/// Nothing outside the target pages is written, so K may be a view of half of a fused tensor.
/// [`PageAllocator::take_copies`](crate::PageAllocator::take_copies) says which pages to copy.
///
/// ```
/// use heedful::{Cpu, TensorMut, copy_pages};
///
/// let mut cache = [1.0, 2.0, 0.0, 0.0, 0.0, 0.0];
/// copy_pages(&Cpu::new()?, TensorMut::from_slice(&mut cache, &[3, 2])?, &[(0, 2)])?;
/// assert_eq!(cache, [1.0, 2.0, 0.0, 0.0, 1.0, 2.0]);
/// # Ok::<(), heedful::Error>(())
/// ```
///
/// # Errors
///
/// If the cache lacks a page, or its elements overlap. Nothing has then been written.
pub fn copy_pages<D: Device>(
    device: &D,
    cache: TensorMut<'_, D::Memory>,
    copies: &[(usize, usize)],
) -> Result<()> {
    let mut pages = cache.into_pages()?;
    for (index, &(from, to)) in copies.iter().enumerate() {
        ensure!(
            from.max(to) < pages.count,
            "copies[{index}] is from page {from} to page {to}, but the cache has {} pages",
            pages.count
        );
    }
    let mut copies = copies;
    while !copies.is_empty() {
        let independent;
        (independent, copies) = copies.split_at(count_independent(copies));
        let runs = |&(from, to): &(usize, usize)| {
            let (from, to) = (from * pages.stride, to * pages.stride);
            pages.runs.iter().map(move |run| (from + run, to + run))
        };
        let runs =
            Vec::from_iter(independent.iter().filter(|(from, to)| from != to).flat_map(runs));
        device.copy_within(pages.view.reborrow(), pages.run_bytes, &runs)?;
    }
    Ok(())
}

/// How many copies at the front can be made in any order: at least one.
fn count_independent(copies: &[(usize, usize)]) -> usize {
    let (mut read, mut written) = (HashSet::new(), HashSet::new());
    let is_independent = |&&(from, to): &&(usize, usize)| {
        let is_independent = !written.contains(&from) && !read.contains(&to) && written.insert(to);
        read.insert(from);
        is_independent
    };
    copies.iter().take_while(is_independent).count()
}
