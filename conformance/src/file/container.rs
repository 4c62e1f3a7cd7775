//! Splits a safetensors file into tensors and metadata.
//!
//! The `safetensors` crate parses each entry, but its whole-file reader is not used: that needs
//! the file in memory before it can refuse it, and does not say which tensor is at fault.

use std::{collections::BTreeMap, io::Read};

use heedful::{DType, Error, Result, bail};
use safetensors::{Dtype, tensor::TensorInfo};
use serde_json::{Map, Value};

use crate::{ensure, host_tensor::byte_len};

/// The limit that the format itself sets.
const MAX_HEADER_BYTES: u64 = 100_000_000;

/// The types that kernels take, as a file names them.
pub(super) const DTYPES: [(Dtype, DType); 9] = [
    (Dtype::F32, DType::F32),
    (Dtype::F16, DType::F16),
    (Dtype::BF16, DType::BF16),
    (Dtype::F8_E4M3, DType::F8E4M3),
    (Dtype::F8_E5M2, DType::F8E5M2),
    (Dtype::BOOL, DType::Bool),
    (Dtype::I8, DType::I8),
    (Dtype::U8, DType::U8),
    (Dtype::I32, DType::I32),
];

/// A tensor of any type, whose bytes match its shape.
pub(super) struct Stored {
    pub dtype: Dtype,
    pub shape: Vec<usize>,
    pub bytes: Vec<u8>,
}

pub(super) type Metadata = BTreeMap<String, String>;

pub(super) fn read(mut reader: impl Read) -> Result<(BTreeMap<String, Stored>, Metadata)> {
    let mut header = read_header(&mut reader)?;
    let metadata = header.remove("__metadata__").map(strings).transpose()?.unwrap_or_default();
    let mut entries = header.into_iter().map(entry).collect::<Result<Vec<_>>>()?;
    entries.sort_by_key(|(_, info)| info.data_offsets);

    let (mut tensors, mut position) = (BTreeMap::new(), 0);
    for (name, TensorInfo { dtype, shape, data_offsets: (start, end) }) in entries {
        ensure!(
            start == position,
            "{name} starts at byte {start} of the data, but the tensor before ends at {position}"
        );
        let bytes = read_up_to(&mut reader, (end - start) as u64)?;
        let (held, needed) = (bytes.len(), end - start);
        ensure!(held == needed, "the file is cut short: {name} has {held} of its {needed} bytes");
        tensors.insert(name, Stored { dtype, shape, bytes });
        position = end;
    }
    ensure!(read_up_to(&mut reader, 1)?.is_empty(), "the file has bytes after its last tensor");
    Ok((tensors, metadata))
}

fn read_header(reader: &mut impl Read) -> Result<Map<String, Value>> {
    let malformed = |why: String| Error::Invalid(format!("not a whole safetensors file: {why}"));
    let len = <[u8; 8]>::try_from(read_up_to(reader, 8)?)
        .map(u64::from_le_bytes)
        .map_err(|bytes| malformed(format!("it has only {} bytes", bytes.len())))?;
    if len > MAX_HEADER_BYTES {
        let why = format!("its header has {len} bytes, but the limit is {MAX_HEADER_BYTES}");
        return Err(malformed(why));
    }
    let header = read_up_to(reader, len)?;
    if header.len() as u64 != len {
        return Err(malformed(format!("its header has {} of its {len} bytes", header.len())));
    }
    serde_json::from_slice(&header)
        .map_err(|error| malformed(format!("its header is not a JSON object: {error}")))
}

/// The buffer grows with the bytes that arrive, not with the number that the file claims.
fn read_up_to(reader: &mut impl Read, len: u64) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    let read = reader.take(len).read_to_end(&mut bytes);
    read.map_err(|error| Error::Invalid(error.to_string()))?;
    Ok(bytes)
}

fn strings(metadata: Value) -> Result<Metadata> {
    let string = |(key, value)| match value {
        Value::String(text) => Ok((key, text)),
        other => bail!("{key} is {other}, but metadata must be strings"),
    };
    match metadata {
        Value::Null => Ok(BTreeMap::new()),
        Value::Object(entries) => entries.into_iter().map(string).collect(),
        _ => bail!("__metadata__ must be a JSON object of strings"),
    }
}

fn entry((name, value): (String, Value)) -> Result<(String, TensorInfo)> {
    let about = |error: String| Error::Invalid(format!("{name}: {error}"));
    let info: TensorInfo = serde_json::from_value(value).map_err(|e| about(e.to_string()))?;
    let TensorInfo { dtype, shape, data_offsets: (start, end) } = &info;
    ensure!(dtype.bitsize() >= 8, "{name} is {dtype}, but no tensor of a case has that type");
    let bytes = byte_len(dtype.bitsize() / 8, shape).map_err(|e| about(e.to_string()))?;
    ensure!(
        end.checked_sub(*start) == Some(bytes),
        "{name} is {dtype} of shape {shape:?}, which takes {bytes} bytes, but its data_offsets \
         are [{start}, {end}]"
    );
    Ok((name, info))
}
