//! Copying a strided array to row-major order.

use std::cmp::Reverse;

use heedful::hal::cpu::HostBuffer;

use crate::error::Result;

/// One axis of a copy, with steps in bytes.
#[derive(Clone, Copy)]
struct Axis {
    len: usize,
    source_step: isize,
    target_step: usize,
}

/// Copies elements of `size` bytes, of which the first is at `origin`. `strides` are in elements.
pub fn gather(
    source: &[u8],
    origin: isize,
    size: usize,
    shape: &[usize],
    strides: &[isize],
) -> Result<HostBuffer> {
    let (mut axes, mut bytes) = (Vec::with_capacity(shape.len()), size);
    for (&len, &stride) in shape.iter().zip(strides).rev() {
        let source_step = stride.wrapping_mul(size as isize);
        axes.push(Axis { len, source_step, target_step: bytes });
        bytes = bytes.saturating_mul(len);
    }
    let mut target = HostBuffer::zeroed(bytes)?;
    if bytes > 0 {
        let scalar = Axis { len: 1, source_step: size as isize, target_step: size };
        let row = if axes.is_empty() { scalar } else { axes.remove(0) };
        // Following the source's order, a permuted array is read from memory
        // once, and not once for each head.
        axes.sort_by_key(|axis| Reverse(axis.source_step.unsigned_abs()));
        copy_rows(source, origin, &axes, row, &mut target);
    }
    Ok(target)
}

fn copy_rows(source: &[u8], start: isize, outer: &[Axis], row: Axis, target: &mut [u8]) {
    let Some((axis, inner)) = outer.split_first() else {
        return copy_row(source, start, row, &mut target[..row.len * row.target_step]);
    };
    for index in 0..axis.len {
        let start = start + index as isize * axis.source_step;
        copy_rows(source, start, inner, row, &mut target[index * axis.target_step..]);
    }
}

fn copy_row(source: &[u8], start: isize, row: Axis, target: &mut [u8]) {
    #[inline(always)]
    fn copy_each(source: &[u8], start: isize, step: isize, size: usize, target: &mut [u8]) {
        for (index, element) in (0..).zip(target.chunks_exact_mut(size)) {
            element.copy_from_slice(&source[(start + index * step) as usize..][..size]);
        }
    }
    let Axis { source_step: step, target_step: size, .. } = row;
    // A constant size makes each element's copy one move.
    match size {
        _ if step == size as isize => copy_each(source, start, 0, target.len(), target),
        2 => copy_each(source, start, step, 2, target),
        4 => copy_each(source, start, step, 4, target),
        _ => copy_each(source, start, step, size, target),
    }
}
