//! Writing a call as a case file, which `heedful run` replays.

use std::{collections::HashMap, iter, path::Path};

use heedful::{DType, Error};
use safetensors::{Dtype, tensor::TensorView};

use crate::{
    array::{Input, last_axes},
    call::Call,
    error::Result,
    step::{Lengths, Step},
};

struct Entry {
    name: &'static str,
    dtype: Dtype,
    shape: Vec<usize>,
    bytes: Vec<u8>,
}

pub fn write(path: &Path, step: &Step, call: &Call, expected_out: Option<&Input>) -> Result<()> {
    let mut entries =
        step_entries(step, last_axes("k", call.tensor::<[u8]>(&call.k)?.shape())?[0])?;
    for input in call.arrays().chain(expected_out) {
        let (array, dtype) = (input.foreign(), file_dtype(input.dtype())?);
        let name = match array.name {
            "k" if step.block_table.is_some() => "k_cache",
            "v" if step.block_table.is_some() => "v_cache",
            name => name,
        };
        let bytes = array.gather(&array.shape)?.to_vec();
        entries.push(Entry { name, dtype, shape: array.shape.clone(), bytes });
    }
    let views = entries.iter().map(|Entry { name, dtype, shape, bytes }| {
        TensorView::new(*dtype, shape.clone(), bytes).map(|view| (*name, view))
    });
    let bytes = views
        .collect::<std::result::Result<Vec<_>, _>>()
        .and_then(|views| safetensors::serialize(views, Some(metadata(step, call))))
        .map_err(|error| Error::Invalid(error.to_string()))?;
    Ok(heedful::write_atomically(path, &bytes)?)
}

fn step_entries(step: &Step, page_size: usize) -> Result<Vec<Entry>> {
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
        let bounds = ranges.bounds();
        let shape = [bounds.len(), bounds.first().map_or(1, Vec::len), 2];
        let bounds = bounds.into_iter().flatten().flatten().map(i64::from);
        entries.push(indices("key_ranges", &shape, bounds));
    }
    Ok(entries)
}

fn indices(name: &'static str, shape: &[usize], values: impl Iterator<Item = i64>) -> Entry {
    let bytes = values.flat_map(i64::to_le_bytes).collect();
    Entry { name, dtype: Dtype::I64, shape: shape.to_vec(), bytes }
}

fn metadata(step: &Step, call: &Call) -> HashMap<String, String> {
    fn text(value: Option<impl ToString>) -> Option<String> {
        value.map(|value| value.to_string())
    }
    let (rules, unless_one) = (&step.rules, |scale: f32| (scale != 1.0).then_some(scale));
    let fields = [
        ("format_version", text(Some(1))),
        ("causal", text(rules.causal.then_some(true))),
        ("window_left", text(rules.window_left)),
        ("window_right", text(rules.window_right)),
        ("chunk", text(rules.chunk)),
        ("invariant", text(rules.invariant.then_some(true))),
        ("kv_layout", text(call.heads_first.then_some("HND"))),
        ("scale", text(call.scale)),
        ("softcap", text(call.softcap)),
        ("index_block", text(call.index_block)),
        ("k_scale", text(unless_one(call.k_scale))),
        ("v_scale", text(unless_one(call.v_scale))),
        ("k_format", text(call.k_format.blocks())),
        ("v_format", text(call.v_format.blocks())),
    ];
    fields.into_iter().filter_map(|(key, value)| Some((key.to_owned(), value?))).collect()
}

fn file_dtype(dtype: DType) -> Result<Dtype> {
    Ok(match dtype {
        DType::F32 => Dtype::F32,
        DType::F16 => Dtype::F16,
        DType::BF16 => Dtype::BF16,
        DType::F8E4M3 => Dtype::F8_E4M3,
        DType::F8E5M2 => Dtype::F8_E5M2,
        DType::Bool => Dtype::BOOL,
        DType::I8 => Dtype::I8,
        DType::U8 => Dtype::U8,
        DType::I32 => Dtype::I32,
        other => return Err(Error::Invalid(format!("a case file cannot hold {other}")).into()),
    })
}
