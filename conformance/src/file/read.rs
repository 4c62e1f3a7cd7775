//! Turns a file's tensors into a case.

use std::collections::BTreeMap;

use heedful::{DType, Error, KvLayout, Result, bail, limits::MAX_SEQS};
use safetensors::Dtype;

use super::{
    container::{DTYPES, Stored},
    options,
};
use crate::{Case, CaseSequence, HostTensor, ensure};

const NAMES: [&str; 20] = [
    "q",
    "query_start_loc",
    "seq_lens",
    "k",
    "v",
    "k_cache",
    "v_cache",
    "block_table",
    "k_scales",
    "v_scales",
    "key_ranges",
    "key_indices",
    "q_offsets",
    "k_offsets",
    "sinks",
    "alibi_slopes",
    "mask",
    "bias",
    "expected_out",
    "expected_lse",
];

/// The tensors that have not been taken yet.
pub(super) struct Tensors(pub BTreeMap<String, Stored>);

pub(super) fn case(mut tensors: Tensors, metadata: &BTreeMap<String, String>) -> Result<Case> {
    let paged = tensors.check_names()?;

    let q = tensors.required("q", &[DType::F32, DType::F16, DType::BF16])?;
    let stored = [DType::FLOATS, &[DType::I8, DType::U8]].concat();
    let k = tensors.required(if paged { "k_cache" } else { "k" }, &stored)?;
    let v = tensors.required(if paged { "v_cache" } else { "v" }, &stored)?;
    let mut case = Case::new([q, k, v], tensors.sequences()?);
    if paged {
        case.paged = Some(KvLayout::TokenMajor);
        tensors.add_pages(&mut case.sequences)?;
    }
    case.k_scales = tensors.optional("k_scales", &[DType::F32])?;
    case.v_scales = tensors.optional("v_scales", &[DType::F32])?;
    case.key_ranges = tensors.of_keys("key_ranges")?;
    case.key_indices = tensors.of_keys("key_indices")?;
    case.sinks = tensors.optional("sinks", &[DType::F32])?;
    case.alibi_slopes = tensors.optional("alibi_slopes", &[DType::F32])?;
    case.mask_tensor = tensors.optional("mask", &[DType::Bool])?;
    case.bias = tensors.optional("bias", &[DType::F32])?;
    metadata.iter().try_for_each(|(key, text)| options::apply(&mut case, key, text))?;

    let spec = case.spec()?;
    if options::is_ours(metadata) {
        case.spread_void_scales()?;
    } else {
        check_mask_widths(&case)?;
    }
    let shape = [case.q.shape()[0], spec.q_heads, spec.v_head_dim];
    case.expected_out = tensors.expected("expected_out", &shape)?;
    case.expected_lse = tensors.expected("expected_lse", &shape[..2])?;
    Ok(case)
}

/// A mask of just the width of all the packed keys was made for their indices.
fn check_mask_widths(case: &Case) -> Result<()> {
    let (longest, keys) = (case.longest_seq_len(), case.shape().keys);
    for (name, tensor) in [("mask", &case.mask_tensor), ("bias", &case.bias)] {
        let spans_all = tensor.as_ref().is_some_and(|tensor| tensor.row_len() == keys);
        ensure!(
            !spans_all || keys == longest || case.paged.is_some(),
            "{name} is {keys} keys wide, which spans all the sequences in k, but its last axis \
             counts each sequence's keys from its first: make it {longest} wide"
        );
    }
    Ok(())
}

impl Tensors {
    pub fn check_known(&self, names: &[&str]) -> Result<()> {
        for name in self.0.keys() {
            let is_known = names.contains(&name.as_str());
            ensure!(
                is_known,
                "the tensor {name:?} is unknown: the tensors are {}",
                names.join(", ")
            );
        }
        Ok(())
    }

    /// Says whether the case is paged.
    fn check_names(&self) -> Result<bool> {
        self.check_known(&NAMES)?;
        let any_of =
            |names: &[&'static str]| names.iter().copied().find(|&n| self.0.contains_key(n));
        match (any_of(&["k", "v"]), any_of(&["k_cache", "v_cache", "block_table"])) {
            (Some(plain), Some(paged)) => bail!(
                "both {plain} and {paged} are given, but a case has either k and v, or k_cache, \
                 v_cache and block_table"
            ),
            (_, paged) => Ok(paged.is_some()),
        }
    }

    pub fn required(&mut self, name: &str, dtypes: &[DType]) -> Result<HostTensor> {
        self.optional(name, dtypes)?.ok_or_else(|| missing(name))
    }

    pub fn optional(&mut self, name: &str, dtypes: &[DType]) -> Result<Option<HostTensor>> {
        let Some(Stored { dtype, shape, bytes }) = self.0.remove(name) else { return Ok(None) };
        let allowed = || DTYPES.into_iter().filter(|(_, ours)| dtypes.contains(ours));
        let Some((_, ours)) = allowed().find(|&(stored, _)| stored == dtype) else {
            let names: Vec<_> = allowed().map(|(stored, _)| stored.to_string()).collect();
            let names = names.join(" or ");
            bail!("{name} is {dtype}, but must be {names}");
        };
        HostTensor::from_bytes(ours, &shape, bytes).map(Some)
    }

    /// An index tensor's shape and values.
    pub fn indices(&mut self, name: &str) -> Result<Option<(Vec<usize>, Vec<i64>)>> {
        let Some(Stored { dtype, shape, bytes }) = self.0.remove(name) else { return Ok(None) };
        let values = match dtype {
            Dtype::I32 => {
                bytes.as_chunks().0.iter().map(|&b| i32::from_le_bytes(b).into()).collect()
            }
            Dtype::I64 => bytes.as_chunks().0.iter().map(|&b| i64::from_le_bytes(b)).collect(),
            _ => bail!("{name} is {dtype}, but must be I32 or I64"),
        };
        Ok(Some((shape, values)))
    }

    /// A tensor of key indices. Those beyond i32 are past either end of any sequence, and stay so.
    fn of_keys(&mut self, name: &str) -> Result<Option<HostTensor>> {
        let Some((shape, values)) = self.indices(name)? else { return Ok(None) };
        let narrowed = |index: i64| index.clamp(i32::MIN.into(), i32::MAX.into()) as i32;
        HostTensor::from_i32(&shape, &values.into_iter().map(narrowed).collect::<Vec<_>>())
            .map(Some)
    }

    /// An index tensor with `extra` more entries than there are sequences.
    fn list(&mut self, name: &str, seqs: usize, extra: usize) -> Result<Option<Vec<i64>>> {
        let Some((shape, values)) = self.indices(name)? else { return Ok(None) };
        let len = seqs + extra;
        ensure!(
            shape == [len],
            "{name} has shape {shape:?}, but must be [{len}], since seq_lens has {seqs} sequences"
        );
        Ok(Some(values))
    }

    fn sequences(&mut self) -> Result<Vec<CaseSequence>> {
        let (shape, seq_lens) = self.indices("seq_lens")?.ok_or_else(|| missing("seq_lens"))?;
        let seqs = seq_lens.len();
        ensure!(shape == [seqs], "seq_lens has shape {shape:?}, but must be [seqs]");
        ensure!(seqs <= MAX_SEQS, "seq_lens has {seqs} sequences, but the limit is {MAX_SEQS}");
        let starts = self.list("query_start_loc", seqs, 1)?;
        let query_lens = lengths(&starts.ok_or_else(|| missing("query_start_loc"))?)?;
        let q_offsets = self.list("q_offsets", seqs, 0)?;
        let k_offsets = self.list("k_offsets", seqs, 0)?;

        let sequence = |seq: usize| {
            let seq_len = seq_lens[seq];
            ensure!(seq_len >= 0, "seq_lens[{seq}] is {seq_len}, but must be at least 0");
            let mut sequence = CaseSequence::new(query_lens[seq], count(seq_len));
            sequence.q_offset = q_offsets.as_ref().map(|offsets| offsets[seq]);
            sequence.k_offset = k_offsets.as_ref().map_or(0, |offsets| offsets[seq]);
            Ok(sequence)
        };
        (0..seqs).map(sequence).collect()
    }

    fn add_pages(&mut self, sequences: &mut [CaseSequence]) -> Result<()> {
        let (shape, table) = self.indices("block_table")?.ok_or_else(|| missing("block_table"))?;
        let seqs = sequences.len();
        ensure!(
            shape.len() == 2 && shape[0] == seqs,
            "block_table has shape {shape:?}, but must be [seqs = {seqs}, max_pages]"
        );
        for (sequence, row) in sequences.iter_mut().zip(table.chunks(shape[1].max(1))) {
            sequence.pages = row.to_vec();
        }
        Ok(())
    }

    pub fn expected(&mut self, name: &str, wanted: &[usize]) -> Result<Option<Vec<f64>>> {
        let Some(Stored { dtype, shape, bytes }) = self.0.remove(name) else { return Ok(None) };
        ensure!(shape == wanted, "{name} has shape {shape:?}, but must be {wanted:?}");
        match DTYPES.into_iter().find(|&(stored, _)| stored == dtype) {
            Some((_, ours)) if DType::FLOATS.contains(&ours) => {
                Ok(Some(ours.decode_all(&bytes).into_iter().map(f64::from).collect()))
            }
            _ if dtype == Dtype::F64 => {
                Ok(Some(bytes.as_chunks().0.iter().map(|&b| f64::from_le_bytes(b)).collect()))
            }
            _ => bail!("{name} is {dtype}, but must be a float"),
        }
    }
}

/// The lengths between the entries of a `query_start_loc`, which has at least one.
pub(super) fn lengths(starts: &[i64]) -> Result<Vec<usize>> {
    ensure!(starts[0] == 0, "query_start_loc[0] is {}, but must be 0", starts[0]);
    let length = |(&[start, end], index): (&[i64; 2], usize)| {
        ensure!(
            start <= end,
            "query_start_loc[{index}] is {end}, but must be at least the entry before, {start}"
        );
        Ok(count(end - start))
    };
    starts.array_windows().zip(1..).map(length).collect()
}

fn count(count: i64) -> usize {
    usize::try_from(count).unwrap_or(usize::MAX)
}

pub(super) fn missing(name: &str) -> Error {
    Error::Invalid(format!("the tensor {name} is missing"))
}
