//! The case files of linear attention.

use std::path::Path;

use heedful::{
    DType, Result,
    backend::Operator,
    bail,
    hal::by_name,
    linear::{ConvSpec, DeltaSpec, HeadMap},
    write_atomically,
};

use super::{container::Metadata, options, read, write};
use crate::{
    ensure,
    linear::{ConvTensors, DeltaTensors, LinearCase, LinearTensors},
};

const FLOATS: &[DType] = &[DType::F32, DType::F16, DType::BF16];

/// The tensors that both operators have.
const SHARED: [&str; 4] = ["query_start_loc", "state", "expected_out", "expected_state"];

pub(super) fn delta_rule(mut tensors: read::Tensors, metadata: &Metadata) -> Result<LinearCase> {
    tensors.check_known(&[&["q", "k", "v", "g", "beta"][..], &SHARED].concat())?;
    let layer = LinearTensors::Delta(DeltaTensors {
        q: tensors.required("q", FLOATS)?,
        k: tensors.required("k", FLOATS)?,
        v: tensors.required("v", FLOATS)?,
        g: tensors.optional("g", &[DType::F32])?,
        beta: tensors.optional("beta", &[DType::F32])?,
        scale: None,
        normalize_qk: false,
        head_map: HeadMap::Grouped,
    });
    case(layer, tensors, metadata)
}

pub(super) fn causal_conv(mut tensors: read::Tensors, metadata: &Metadata) -> Result<LinearCase> {
    tensors.check_known(&[&["x", "weight", "bias"][..], &SHARED].concat())?;
    let layer = LinearTensors::Conv(ConvTensors {
        x: tensors.required("x", FLOATS)?,
        weight: tensors.required("weight", FLOATS)?,
        bias: tensors.optional("bias", FLOATS)?,
        silu: true,
    });
    case(layer, tensors, metadata)
}

/// The case of `layer`, from what else its file holds.
fn case(
    layer: LinearTensors,
    mut tensors: read::Tensors,
    metadata: &Metadata,
) -> Result<LinearCase> {
    let mut case = LinearCase::new(layer, lengths(&mut tensors)?);
    case.state = tensors.optional("state", FLOATS)?;
    metadata.iter().try_for_each(|(key, text)| apply(&mut case, key, text))?;
    let (_, states) = case.spec()?.states(case.lengths.len());
    case.expected_out = tensors.expected("expected_out", case.like_out().shape())?;
    case.expected_state = tensors.expected("expected_state", &states)?;
    Ok(case)
}

fn lengths(tensors: &mut read::Tensors) -> Result<Vec<usize>> {
    let name = "query_start_loc";
    let (shape, starts) = tensors.indices(name)?.ok_or_else(|| read::missing(name))?;
    ensure!(shape.len() == 1 && shape[0] > 0, "{name} has shape {shape:?}, but must be [seqs + 1]");
    read::lengths(&starts)
}

fn apply(case: &mut LinearCase, key: &str, text: &str) -> Result<()> {
    match (key, &mut case.layer) {
        ("scale", LinearTensors::Delta(it)) => it.scale = Some(options::number(key, text)?),
        ("normalize_qk", LinearTensors::Delta(it)) => it.normalize_qk = options::switch(key, text)?,
        ("head_map", LinearTensors::Delta(it)) => it.head_map = by_name(key, text.trim())?,
        ("silu", LinearTensors::Conv(it)) => it.silu = options::switch(key, text)?,
        ("staging", _) => case.staging = options::names(key, text)?,
        ("check", _) => case.check = Some(by_name(key, text.trim())?),
        ("format" | options::VERSION_KEY, _) => {}
        (_, layer) => {
            let own = match layer {
                LinearTensors::Delta(_) => "scale, normalize_qk, head_map",
                LinearTensors::Conv(_) => "silu",
            };
            bail!(
                "the metadata key {key:?} is unknown: the keys are operation, {own}, staging, \
                 check, format and format_version"
            );
        }
    }
    Ok(())
}

impl LinearCase {
    /// Checks the case, and gives the bytes of its file. [`AnyCase`](crate::AnyCase) reads it.
    pub fn to_bytes(&self) -> Result<Vec<u8>> {
        let (_, states) = self.spec()?.states(self.lengths.len());
        let (operation, own_options) = match &self.layer {
            LinearTensors::Delta(DeltaTensors { scale, normalize_qk, head_map, .. }) => (
                DeltaSpec::NAME,
                vec![
                    ("scale", scale.map(options::spelling)),
                    ("normalize_qk", normalize_qk.then(|| "true".into())),
                    ("head_map", (*head_map != HeadMap::Grouped).then(|| head_map.to_string())),
                ],
            ),
            LinearTensors::Conv(it) => (ConvSpec::NAME, vec![("silu", Some(it.silu.to_string()))]),
        };
        let mut tensors = write::Tensors::default();
        for (name, tensor) in self.layer.named().into_iter().chain([("state", self.state.as_ref())])
        {
            tensor.map_or(Ok(()), |tensor| tensors.add(name, tensor))?;
        }
        let mut start = 0;
        let starts = [0].iter().chain(&self.lengths).map(|&length| {
            start += length as i64;
            start
        });
        tensors.add_indices("query_start_loc", &[self.lengths.len() + 1], starts);
        tensors.add_expected("expected_out", self.like_out().shape(), self.expected_out.as_deref());
        tensors.add_expected("expected_state", &states, self.expected_state.as_deref());

        let shared = [
            (options::OPERATION, Some(operation.into())),
            ("staging", options::list(&self.staging)),
            ("check", self.check.map(|check| check.to_string())),
        ];
        tensors.serialize(options::metadata(shared.into_iter().chain(own_options)))
    }

    /// Replaces the file at `path` with the case, or leaves it as it was.
    pub fn write(&self, path: impl AsRef<Path>) -> Result<()> {
        write_atomically(path.as_ref(), &self.to_bytes()?)
    }
}
