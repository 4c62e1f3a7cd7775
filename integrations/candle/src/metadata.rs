//! Reads FlashAttention's index tensors on the host.

use std::ops::Range;

use candle_core::{DType, Device, Result, Tensor, bail};
use heedful::{KeyRanges, Mask, Sequence};

use crate::op::check_rank;

/// A sequence's part of the cumulative lengths.
pub(crate) struct Placed {
    pub queries: Range<usize>,
    pub keys: Range<usize>,
}

impl Placed {
    pub fn sequence(&self) -> Sequence {
        Sequence::new(self.queries.len(), self.keys.len()).queries_at(0, self.queries.start)
    }
}

pub(crate) fn place(seqlens_q: &Tensor, seqlens_k: &Tensor) -> Result<Vec<Placed>> {
    let (queries, keys) = (ranges("seqlens_q", seqlens_q)?, ranges("seqlens_k", seqlens_k)?);
    if queries.len() != keys.len() {
        bail!("seqlens_k has {} sequences, but seqlens_q has {}", keys.len(), queries.len());
    }
    Ok(queries.into_iter().zip(keys).map(|(queries, keys)| Placed { queries, keys }).collect())
}

fn ranges(name: &str, cumulative: &Tensor) -> Result<Vec<Range<usize>>> {
    let ends = integers(name, cumulative, &["batch + 1"])?;
    let mut least = 0;
    for (index, &end) in ends.iter().enumerate() {
        if end < least {
            bail!(
                "{name}[{index}] is {end}, but lengths are cumulative: it must be at least {least}"
            );
        }
        least = end;
    }
    Ok(ends.windows(2).map(|pair| pair[0] as usize..pair[1] as usize).collect())
}

/// Each sequence's entries in a tensor whose first axis is the batch.
pub(crate) fn per_sequence(
    name: &str,
    tensor: &Tensor,
    axes: &[&str],
    sequences: usize,
) -> Result<Vec<Vec<i64>>> {
    let (values, rows) = (integers(name, tensor, axes)?, tensor.dim(0)?);
    if rows != sequences {
        bail!("{name} has {rows} rows, but seqlens_q has {sequences} sequences");
    }
    let width = values.len() / rows.max(1);
    Ok((0..rows).map(|row| values[row * width..][..width].to_vec()).collect())
}

fn integers(name: &str, tensor: &Tensor, axes: &[&str]) -> Result<Vec<i64>> {
    check_rank(name, tensor, axes)?;
    let flat = tensor.to_device(&Device::Cpu)?.flatten_all()?;
    Ok(match tensor.dtype() {
        DType::U32 => flat.to_vec1::<u32>()?.into_iter().map(i64::from).collect(),
        DType::I32 => flat.to_vec1::<i32>()?.into_iter().map(i64::from).collect(),
        DType::I64 => flat.to_vec1()?,
        other => bail!("{name} is {other:?}, but must be U32, I32 or I64"),
    })
}

/// What `mask` shows, and besides that each prefix range to itself.
///
/// One range is enough for a query, since all those that it sees hold its own position.
pub(crate) fn with_prefix_ranges(
    sequences: &[Placed],
    mask: Mask,
    prefix_ranges: &Tensor,
    tokens: usize,
) -> Result<KeyRanges> {
    const NAME: &str = "mm_prefix_ranges";
    let rows = per_sequence(NAME, prefix_ranges, &["batch", "ranges", "2"], sequences.len())?;
    if prefix_ranges.dim(2)? != 2 {
        bail!("{NAME} has shape {:?}, but must be [batch, ranges, 2]", prefix_ranges.dims());
    }
    // This sizes the ranges, so it cannot wait for planning to check it.
    if let Some(last) = sequences.last().filter(|last| last.queries.end > tokens) {
        bail!("seqlens_q ends at {}, but q has {tokens} tokens", last.queries.end);
    }

    let mut visible = KeyRanges::new();
    for (placed, ranges) in sequences.iter().zip(rows) {
        let seq_len = placed.keys.len() as i64;
        for position in seq_len - placed.queries.len() as i64..seq_len {
            let prefixes = ranges.chunks_exact(2).map(|pair| pair[0]..pair[1]);
            let own = prefixes.filter(|range| range.contains(&position));
            let join = |a: Range<i64>, b: Range<i64>| a.start.min(b.start)..a.end.max(b.end);
            let Range { start, end } = own.fold(mask.visible_positions(position), join);
            let [start, end] = [start, end].map(|key| key.clamp(0, seq_len) as usize);
            visible.push(std::iter::once(start..end));
        }
    }
    Ok(visible)
}
