//! Writing a call as a case file, which `heedful run` replays.

use std::{collections::HashMap, iter, path::PathBuf};

use heedful::{DType, Error, Mask, RangePattern, hal::reserve};
use pyo3::{prelude::*, types::PyDict};
use safetensors::{Dtype, tensor::TensorView};

use crate::{
    array::{Array, HOST, Wanted},
    call::CallRecord,
    error::{Result, require},
    plan::Plan,
    step::{Lengths, StepRecord, key_ranges},
};

struct Entry {
    name: &'static str,
    dtype: Dtype,
    shape: Vec<usize>,
    bytes: Vec<u8>,
}

/// The call must be one on the host that `attend` accepts, with no padding.
#[pyfunction]
pub fn save_case(
    path: PathBuf,
    plan: &Plan,
    qkv: [Bound<'_, PyAny>; 3],
    options: &Bound<'_, PyDict>,
    expected: Option<&Bound<'_, PyAny>>,
) -> Result<()> {
    let step = &plan.0;
    let is_paged = step.block_table.is_some();
    let names = if is_paged { ["q", "k_cache", "v_cache"] } else { ["q", "k", "v"] };
    let call = CallRecord::read(names, qkv.each_ref(), options)?;
    let read = |expected| Array::read("expected_out", expected, Wanted::Float32)?.on(HOST);
    let expected = expected.map(read).transpose()?;

    let mut entries = step_entries(step, call.k.pages(call.heads_first)[1])?;
    for array in call.arrays().chain(&expected) {
        let (dtype, mut bytes) = (file_dtype(array.dtype()?), Vec::new());
        reserve(
            &mut bytes,
            array.shape.iter().fold(array.element.size(), |n, &len| len.saturating_mul(n)),
        )?;
        array.rows().for_each(|row| bytes.extend_from_slice(row));
        entries.push(Entry { name: array.name, dtype, shape: array.shape.to_vec(), bytes });
    }
    let views = entries.iter().map(|Entry { name, dtype, shape, bytes }| {
        TensorView::new(*dtype, shape.clone(), bytes).map(|view| (*name, view))
    });
    let bytes = views
        .collect::<std::result::Result<Vec<_>, _>>()
        .and_then(|views| safetensors::serialize(views, Some(metadata(step, &call))))
        .map_err(|error| Error::Invalid(error.to_string()))?;
    Ok(heedful::write_atomically(&path, &bytes)?)
}

fn step_entries(step: &StepRecord, page_size: usize) -> Result<Vec<Entry>> {
    let (all, seqs) = (|| step.sequences.iter(), step.sequences.len());
    let ends = all().scan(0, |end, sequence| {
        *end += sequence.query_len as i64;
        Some(*end)
    });
    let mut entries = vec![
        indices("query_start_loc", &[seqs + 1], iter::once(0).chain(ends)),
        indices("seq_lens", &[seqs], all().map(|sequence| sequence.seq_len as i64)),
    ];
    if all().any(|sequence| sequence.q_offset.is_some()) {
        entries.push(indices("q_offsets", &[seqs], all().filter_map(|sequence| sequence.q_offset)));
    }
    if all().any(|sequence| sequence.k_offset != 0) {
        entries.push(indices("k_offsets", &[seqs], all().map(|sequence| sequence.k_offset)));
    }
    if let Some(table) = &step.block_table {
        let pages = |sequence: &Lengths| sequence.seq_len.div_ceil(page_size);
        let width = all().map(pages).max().unwrap_or(0);
        let rows: Vec<_> = (0..seqs).map(|seq| table.row(seq, width)).collect::<Result<_>>()?;
        let padded = |row: Vec<i64>| row.into_iter().chain(iter::repeat(-1)).take(width);
        entries.push(indices("block_table", &[seqs, width], rows.into_iter().flat_map(padded)));
    }
    if let Some(ranges) = &step.key_ranges {
        require!(
            ranges.0.pattern() == RangePattern::Plain || step.mask() == Mask::full(),
            "a case file cannot hold spans or a tree together with causal, a window or a chunk"
        );
        let (shape, bounds) = key_ranges::bounds(&ranges.0);
        entries.push(indices("key_ranges", &shape, bounds.map(i64::from)));
    }
    Ok(entries)
}

fn indices(name: &'static str, shape: &[usize], values: impl Iterator<Item = i64>) -> Entry {
    let bytes = values.flat_map(i64::to_le_bytes).collect();
    Entry { name, dtype: Dtype::I64, shape: shape.to_vec(), bytes }
}

fn metadata(step: &StepRecord, call: &CallRecord) -> HashMap<String, String> {
    // Each field is named, so that a new one cannot be left out of the file in silence.
    let CallRecord {
        heads_first,
        index_block,
        formats,
        numbers,
        // These are tensors of the file.
        q: _,
        k: _,
        v: _,
        arrays: _,
        // These are never set in a call that is saved.
        rows: _,
        enable_gqa: _,
        may_decline: _,
        token_major: _,
        with_lse: _,
        only_check: _,
    } = call;
    let [k_format, v_format] = formats.map(|format| format.map(|format| format.to_string()));
    let others = [
        ("format_version", Some("1".into())),
        ("kv_layout", heads_first.then(|| "HND".into())),
        ("index_block", (*index_block > 1).then(|| index_block.to_string())),
        ("k_format", k_format),
        ("v_format", v_format),
    ];
    let others = others.into_iter().filter_map(|(name, text)| Some((name, text?)));
    let numbers = numbers.iter().map(|&(name, number, _)| (name, number.to_string()));
    let all = step.rules.metadata().chain(numbers).chain(others);
    all.map(|(name, text)| (name.to_owned(), text)).collect()
}

fn file_dtype(dtype: DType) -> Dtype {
    match dtype {
        DType::F32 => Dtype::F32,
        DType::F16 => Dtype::F16,
        DType::BF16 => Dtype::BF16,
        DType::F8E4M3 => Dtype::F8_E4M3,
        DType::F8E5M2 => Dtype::F8_E5M2,
        DType::Bool => Dtype::BOOL,
        DType::I8 => Dtype::I8,
        DType::U8 => Dtype::U8,
        DType::I32 => Dtype::I32,
    }
}
