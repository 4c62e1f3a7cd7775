//! Turns a case into the bytes of a file.

use std::{borrow::Cow, collections::HashMap};

use heedful::{Error, Result};
use safetensors::{Dtype, tensor::TensorView};

use super::{container::DTYPES, options};
use crate::{Case, CaseSequence, HostTensor, visibility};

/// A tensor's name, type, shape and bytes.
type Entry<'a> = (&'static str, Dtype, Vec<usize>, Cow<'a, [u8]>);

#[derive(Default)]
pub(super) struct Tensors<'a>(Vec<Entry<'a>>);

impl Case {
    /// Checks the case, and gives the bytes of its file.
    pub fn to_bytes(&self) -> Result<Vec<u8>> {
        let spec = self.spec()?;
        let mut tensors = Tensors::default();
        let [k, v] = if self.paged.is_some() { ["k_cache", "v_cache"] } else { ["k", "v"] };
        for (name, tensor) in [
            ("q", Some(&self.q)),
            (k, Some(&self.k)),
            (v, Some(&self.v)),
            ("k_scales", self.k_scales.as_ref()),
            ("v_scales", self.v_scales.as_ref()),
            ("key_ranges", self.key_ranges.as_ref()),
            ("key_indices", self.key_indices.as_ref()),
            ("sinks", self.sinks.as_ref()),
            ("alibi_slopes", self.alibi_slopes.as_ref()),
            ("mask", self.mask_tensor.as_ref()),
            ("bias", self.bias.as_ref()),
        ] {
            tensor.map_or(Ok(()), |tensor| tensors.add(name, tensor))?;
        }
        tensors.add_sequences(self);

        let shape = [self.q.shape()[0], spec.q_heads, spec.v_head_dim];
        tensors.add_expected("expected_out", &shape, self.expected_out.as_deref());
        tensors.add_expected("expected_lse", &shape[..2], self.expected_lse.as_deref());
        tensors.serialize(options::describe(self))
    }
}

impl<'a> Tensors<'a> {
    pub fn add(&mut self, name: &'static str, tensor: &'a HostTensor) -> Result<()> {
        let dtype = tensor.dtype();
        let unknown = || Error::Invalid(format!("{name} is {dtype}, which a file cannot hold"));
        let (stored, _) =
            DTYPES.into_iter().find(|&(_, ours)| ours == dtype).ok_or_else(unknown)?;
        self.0.push((name, stored, tensor.shape().to_vec(), tensor.bytes().into()));
        Ok(())
    }

    pub fn add_indices(
        &mut self,
        name: &'static str,
        shape: &[usize],
        all: impl Iterator<Item = i64>,
    ) {
        self.0.push((name, Dtype::I64, shape.to_vec(), all.flat_map(i64::to_le_bytes).collect()));
    }

    pub fn add_expected(&mut self, name: &'static str, shape: &[usize], values: Option<&[f64]>) {
        let bytes = |values: &[f64]| values.iter().flat_map(|value| value.to_le_bytes()).collect();
        self.0.extend(values.map(|values| (name, Dtype::F64, shape.to_vec(), bytes(values))));
    }

    fn add_sequences(&mut self, case: &Case) {
        let (all, seqs) = (|| case.sequences.iter(), case.sequences.len());
        let starts = case.placed().map(|placed| placed.first_token).chain([case.q.shape()[0]]);
        self.add_indices("query_start_loc", &[seqs + 1], starts.map(|start| start as i64));
        self.add_indices("seq_lens", &[seqs], all().map(|sequence| sequence.seq_len as i64));
        if all().any(|sequence| sequence.q_offset.is_some()) {
            let offsets = all().map(|sequence| visibility::first_query(sequence) as i64);
            self.add_indices("q_offsets", &[seqs], offsets);
        }
        if all().any(|sequence| sequence.k_offset != 0) {
            self.add_indices("k_offsets", &[seqs], all().map(|sequence| sequence.k_offset));
        }
        if case.paged.is_some() {
            let width = all().map(|sequence| sequence.pages.len()).max().unwrap_or(0);
            let row = |sequence: &CaseSequence| {
                sequence.pages.clone().into_iter().chain(std::iter::repeat(-1)).take(width)
            };
            self.add_indices("block_table", &[seqs, width], all().flat_map(row));
        }
    }

    pub fn serialize(&self, metadata: HashMap<String, String>) -> Result<Vec<u8>> {
        let views = self.0.iter().map(|(name, dtype, shape, bytes)| {
            TensorView::new(*dtype, shape.clone(), bytes).map(|view| (*name, view))
        });
        let views = views.collect::<Result<Vec<_>, _>>();
        let bytes = views.and_then(|views| safetensors::serialize(views, Some(metadata)));
        bytes.map_err(|error| Error::Invalid(error.to_string()))
    }
}
