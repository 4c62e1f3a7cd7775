//! Case files, as `heedful run` reads them.

use std::{collections::HashMap, fs::File, path::PathBuf};

use heedful::{KvLayout, Mask, RangePattern, hal::reserve};
use heedful_conformance::{Case, CaseSequence, HostTensor};
use pyo3::{prelude::*, types::PyDict};

use crate::{
    array::{Array, HOST, Wanted},
    call::CallRecord,
    error::{Result, require},
    plan::Plan,
    step::{Lengths, key_ranges},
};

/// Checks a case file, and gives the options that it sets.
#[pyfunction]
pub fn case_options(path: PathBuf) -> Result<HashMap<String, String>> {
    Ok(Case::from_reader(File::open(path).map_err(PyErr::from)?)?.options())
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
    let (step, call) = (&plan.0, CallRecord::read(["q", "k", "v"], qkv.each_ref(), options)?);
    let mut case = case_of(&call)?;
    (case.mask, case.invariant) = (step.mask(), step.rules.invariant);
    let layout = if call.heads_first { KvLayout::HeadMajor } else { KvLayout::TokenMajor };
    case.paged = step.block_table.as_ref().map(|_| layout);
    for (seq, &Lengths { query_len, seq_len, q_offset, k_offset }) in
        step.sequences.iter().enumerate()
    {
        let mut pages = Vec::new();
        if let Some(table) = &step.block_table {
            let count = seq_len.div_ceil(call.k.pages(call.heads_first)[1]);
            pages = table.row(seq, count)?;
            // A plan's row may end at the last page that is seen, but a file's may not.
            pages.resize(count, -1);
        }
        case.sequences.push(CaseSequence { query_len, seq_len, q_offset, k_offset, pages });
    }
    if let Some(ranges) = &step.key_ranges {
        require!(
            ranges.0.pattern() == RangePattern::Plain || case.mask == Mask::full(),
            "a case file cannot hold spans or a tree together with causal, a window or a chunk"
        );
        let (shape, bounds) = key_ranges::bounds(&ranges.0);
        let bounds = Vec::from_iter(bounds.map(|bound| bound.try_into().unwrap_or(i32::MAX)));
        case.key_ranges = Some(HostTensor::from_i32(&shape, &bounds)?);
    }
    if let Some(expected) = expected {
        let values = copied(&Array::read("expected", expected, Wanted::Float32)?.on(HOST)?)?;
        case.expected_out = Some(values.to_f32().into_iter().map(f64::from).collect());
    }
    Ok(case.write(path)?)
}

/// A layer's inputs, with no sequences yet. An option that a case has no place for is refused.
fn case_of(call: &CallRecord) -> Result<Case> {
    let mut case = Case::new([copied(&call.q)?, copied(&call.k)?, copied(&call.v)?], Vec::new());
    [case.k_format, case.v_format] = call.formats.map(Option::unwrap_or_default);
    case.index_block = call.index_block as usize;
    let no_place = |name| heedful::Error::Unsupported(format!("a case file cannot hold {name}"));
    for (array, ..) in &call.arrays {
        let place = match array.name {
            "sinks" => &mut case.sinks,
            "alibi_slopes" => &mut case.alibi_slopes,
            "mask" => &mut case.mask_tensor,
            "bias" => &mut case.bias,
            "key_indices" => &mut case.key_indices,
            "k_scales" => &mut case.k_scales,
            "v_scales" => &mut case.v_scales,
            name => return Err(no_place(name).into()),
        };
        *place = Some(copied(array)?);
    }
    for &(name, number, _) in &call.numbers {
        match name {
            "scale" => case.scale = Some(number),
            "softcap" => case.softcap = Some(number),
            "k_scale" => case.k_scale = number,
            "v_scale" => case.v_scale = number,
            _ => return Err(no_place(name).into()),
        }
    }
    Ok(case)
}

fn copied(array: &Array) -> Result<HostTensor> {
    let len = array.shape.iter().fold(array.element.size(), |len, &axis| axis.saturating_mul(len));
    let mut bytes = Vec::new();
    reserve(&mut bytes, len)?;
    array.rows().for_each(|row| bytes.extend_from_slice(row));
    Ok(HostTensor::from_bytes(array.dtype()?, &array.shape, bytes)?)
}
