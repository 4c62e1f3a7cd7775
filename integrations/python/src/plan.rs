//! A step, as Python holds it. It is planned for a spec when arrays first show what that is.

use std::{
    hash::{BuildHasher, RandomState},
    sync::Arc,
};

use heedful::{KeyRanges, RangePattern};
use pyo3::{prelude::*, types::PyByteArray};

use crate::{
    array::{Array, HOST, Wanted},
    error::Result,
    gpu::{self, Stream},
    indices,
    step::{
        Layout, Rules, StepRecord,
        key_ranges::{Packed, packed, pairs},
    },
};

#[pyclass(frozen, module = "heedful._native")]
pub struct Plan(pub Arc<StepRecord>);

#[pymethods]
impl Plan {
    #[new]
    fn new(
        rules: Rules,
        layout: Layout<'_>,
        pattern: Option<&str>,
        may_refill: bool,
    ) -> Result<Self> {
        let step = StepRecord::packed(rules, &layout, range_pattern(pattern))?;
        Ok(Self::owned_by(if may_refill { new_owner() } else { 0 }, step))
    }

    /// The next step of the same `Plan`. It takes this one's place in every CUDA graph.
    fn refilled(&self, py: Python<'_>, layout: Layout<'_>, pattern: Option<&str>) -> Result<Self> {
        let step = StepRecord::packed(self.0.rules, &layout, range_pattern(pattern))?;
        let next = Self::owned_by(self.0.owner, step);
        for device in gpu::with_graphs_of(&self.0) {
            let stream = Stream::current(py, device)?;
            py.detach(|| stream.enter()?.refill(&self.0, &next.0))?;
        }
        Ok(next)
    }

    #[staticmethod]
    fn unpickled(bytes: &[u8]) -> Result<Self> {
        Ok(Self::owned_by(new_owner(), StepRecord::decode(bytes)?))
    }

    #[staticmethod]
    fn from_tensor(tensor: &Bound<'_, PyAny>) -> Result<Self> {
        let array = Array::read("plan", tensor, Wanted::AsItIs)?.on(HOST)?;
        Ok(Self(StepRecord::decode_with_length(array.rows().next().unwrap_or_default())?.into()))
    }

    fn encode<'py>(&self, py: Python<'py>, for_tensor: bool) -> Result<Bound<'py, PyByteArray>> {
        self.0.encode(py, for_tensor)
    }

    #[getter]
    fn sequences(&self) -> usize {
        self.0.sequences.len()
    }

    /// The new tokens of all sequences.
    #[getter]
    fn tokens(&self) -> usize {
        self.0.tokens()
    }

    /// The keys of all sequences.
    #[getter]
    fn keys(&self) -> usize {
        self.0.seq_lens().sum()
    }

    /// The pairs of a new token and a key of its own sequence.
    #[getter]
    fn scores(&self) -> usize {
        self.0.sequences.iter().map(|sequence| sequence.query_len * sequence.seq_len).sum()
    }

    fn ranges_from_spans<'py>(
        &self,
        py: Python<'py>,
        spans: Vec<Bound<'_, PyAny>>,
    ) -> Result<Packed<'py>> {
        let read = |(seq, spans)| pairs(format_args!("spans[{seq}]"), spans);
        let spans: Vec<_> = spans.iter().enumerate().map(read).collect::<Result<_>>()?;
        packed(py, &KeyRanges::from_spans(&self.0.batch(None)?, &spans)?)
    }

    fn ranges_causal_for<'py>(&self, py: Python<'py>, causal: Vec<bool>) -> Result<Packed<'py>> {
        packed(py, &KeyRanges::causal_for(&self.0.batch(None)?, &causal)?)
    }

    fn ranges_first_keys_and_window<'py>(
        &self,
        py: Python<'py>,
        first: usize,
        window: usize,
    ) -> Result<Packed<'py>> {
        packed(py, &KeyRanges::first_keys_and_window(&self.0.batch(None)?, first, window)?)
    }

    fn ranges_from_parents<'py>(&self, parents: &Bound<'py, PyAny>) -> Result<Packed<'py>> {
        let indices = indices::vector("parents", parents, self.tokens(), "query_start_loc")?;
        packed(parents.py(), &KeyRanges::from_parents(&self.0.batch(None)?, &indices)?)
    }
}

impl Plan {
    fn owned_by(owner: u64, mut step: StepRecord) -> Self {
        step.owner = owner;
        Self(step.into())
    }
}

/// Random, since exported programs carry their plans' owners to other processes.
fn new_owner() -> u64 {
    RandomState::new().hash_one(()).max(1)
}

fn range_pattern(name: Option<&str>) -> RangePattern {
    match name {
        Some("spans") => RangePattern::Spans,
        Some("tree") => RangePattern::Tree,
        _ => RangePattern::Plain,
    }
}

#[pyfunction]
pub fn ranges_from_mask<'py>(mask: &Bound<'py, PyAny>, most: usize) -> Result<Option<Packed<'py>>> {
    let array = Array::read("mask", mask, Wanted::AsItIs)?.on(HOST)?;
    let ranges = KeyRanges::from_mask(array.host_tensor()?, most)?;
    ranges.map(|ranges| packed(mask.py(), &ranges)).transpose()
}
