//! A step's sequences and mask. It is planned for a spec when arrays first show what that is.

use std::{
    path::PathBuf,
    sync::{Mutex, MutexGuard, PoisonError},
};

use heedful::{Attention, Batch, Cpu, Mask, Sequence, Spec};
use heedful_conformance::CaseSequence;
use pyo3::prelude::*;

use crate::{
    array::{Input, Results},
    call::{Arguments, Call},
    error::{Result, require},
    indices,
    runtime::Runtime,
};

/// Python's `heedful._call.Rules`.
#[derive(FromPyObject)]
pub struct Rules {
    causal: bool,
    window_left: Option<usize>,
    window_right: Option<usize>,
    chunk: Option<usize>,
}

/// Python's `heedful._call.Placed`: a sequence in a row of padded arrays.
#[derive(FromPyObject)]
pub struct Placed {
    row: usize,
    query_start: usize,
    query_len: usize,
    key_start: usize,
    seq_len: usize,
    q_offset: i64,
    k_offset: i64,
}

/// A batch and its mask, with the plans that have been made for them.
#[pyclass(frozen, module = "heedful._native")]
pub struct Plan {
    batch: Batch,
    mask: Mask,
    paged: bool,
    /// The batch as a case file holds it. A padded batch has no such form.
    packed: Option<Vec<CaseSequence>>,
    /// A run takes its plan out of here, so that Python's threads never wait for each other.
    idle: Mutex<Vec<Lowered>>,
}

struct Lowered {
    runtime: Py<Runtime>,
    spec: Spec,
    plan: heedful::Plan<Cpu>,
}

#[pymethods]
impl Plan {
    #[staticmethod]
    fn packed(
        rules: Rules,
        query_start_loc: &Bound<'_, PyAny>,
        seq_lens: &Bound<'_, PyAny>,
        block_table: Option<&Bound<'_, PyAny>>,
        q_offsets: Option<&Bound<'_, PyAny>>,
        k_offsets: Option<&Bound<'_, PyAny>>,
    ) -> Result<Self> {
        let starts = indices::vector("query_start_loc", query_start_loc)?;
        let mut sequences = sequences(&starts, &indices::vector("seq_lens", seq_lens)?)?;
        let count = sequences.len();
        let offsets = |name, object: Option<&Bound<'_, PyAny>>| -> Result<Vec<i64>> {
            let Some(object) = object else { return Ok(Vec::new()) };
            let offsets = indices::vector(name, object)?;
            indices::check_count(name, offsets.len(), count).map(|()| offsets)
        };
        for (sequence, offset) in sequences.iter_mut().zip(offsets("q_offsets", q_offsets)?) {
            sequence.q_offset = Some(offset);
        }
        for (sequence, offset) in sequences.iter_mut().zip(offsets("k_offsets", k_offsets)?) {
            sequence.k_offset = offset;
        }
        if let Some(table) = block_table {
            let rows = indices::rows("block_table", table, count)?;
            sequences.iter_mut().zip(rows).for_each(|(sequence, pages)| sequence.pages = pages);
        }

        let mut batch = Batch::new();
        for given in &sequences {
            let sequence = Sequence::new(given.query_len, given.seq_len).k_offset(given.k_offset);
            let sequence = given.q_offset.map_or(sequence, |offset| sequence.q_offset(offset));
            batch.push_paged(sequence, given.pages.iter().copied());
        }
        Ok(Self {
            paged: block_table.is_some(),
            packed: Some(sequences),
            ..Self::new(batch, rules)?
        })
    }

    #[staticmethod]
    fn padded(rules: Rules, sequences: Vec<Placed>) -> Result<Self> {
        let place = |placed: Placed| {
            Sequence::new(placed.query_len, placed.seq_len)
                .queries_at(placed.row, placed.query_start)
                .keys_at(placed.row, placed.key_start)
                .q_offset(placed.q_offset)
                .k_offset(placed.k_offset)
        };
        Self::new(sequences.into_iter().map(place).collect(), rules)
    }

    /// The new tokens of all sequences.
    #[getter]
    fn tokens(&self) -> usize {
        self.batch.shape().tokens
    }

    fn run(
        &self,
        runtime: &Bound<'_, Runtime>,
        call: Arguments<'_>,
        out: &Bound<'_, PyAny>,
        lse: Option<&Bound<'_, PyAny>>,
    ) -> Result<()> {
        let (call, mut results) = (Call::borrow(&call)?, Results::borrow(out, lse)?);
        let (spec, inputs) = call.inputs(self.paged)?;
        // SAFETY: the call's arrays are the only others in use.
        let outputs = unsafe { results.outputs(call.arrays(), call.heads_first) }?;
        let (idle, cpu) = (self.take(runtime, spec), &runtime.get().0);
        let plan = runtime.py().detach(|| -> Result<_> {
            let new = || Attention::new(cpu, spec)?.plan(&self.batch, self.mask);
            let mut plan = idle.map_or_else(new, Ok)?;
            plan.run(inputs, outputs)?;
            Ok(plan)
        })?;
        self.idle().push(Lowered { runtime: runtime.clone().unbind(), spec, plan });
        Ok(())
    }

    fn save_case(
        &self,
        py: Python<'_>,
        path: PathBuf,
        call: Arguments<'_>,
        expected_out: Option<&Bound<'_, PyAny>>,
    ) -> Result<()> {
        require!(self.packed.is_some(), "a case file holds packed sequences, not padded ones");
        let (call, expected) = (Call::borrow(&call)?, Input::optional("expected", expected_out)?);
        py.detach(|| {
            let mut case = call.to_case(self.packed.clone().unwrap_or_default(), self.paged)?;
            case.mask = self.mask;
            if let Some(expected) = &expected {
                let values = expected.to_host_tensor()?.to_f32();
                case.expected_out = Some(values.into_iter().map(f64::from).collect());
            }
            Ok(case.write(path)?)
        })
    }
}

impl Plan {
    fn new(batch: Batch, rules: Rules) -> Result<Self> {
        let mut mask = if rules.causal { Mask::causal() } else { Mask::full() };
        (mask.window_left, mask.window_right) = (rules.window_left, rules.window_right);
        mask.chunk = rules.chunk;
        mask.check()?;
        Ok(Self { batch, mask, paged: false, packed: None, idle: Mutex::default() })
    }

    fn idle(&self) -> MutexGuard<'_, Vec<Lowered>> {
        self.idle.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn take(&self, runtime: &Bound<'_, Runtime>, spec: Spec) -> Option<heedful::Plan<Cpu>> {
        let mut idle = self.idle();
        let index = idle.iter().position(|kept| kept.spec == spec && kept.runtime.is(runtime))?;
        Some(idle.swap_remove(index).plan)
    }
}

fn sequences(query_start_loc: &[i64], seq_lens: &[i64]) -> Result<Vec<CaseSequence>> {
    let (given, needed) = (query_start_loc.len(), seq_lens.len() + 1);
    require!(given == needed, "query_start_loc has {given} entries, but seq_lens needs {needed}");
    require!(
        query_start_loc[0] == 0,
        "query_start_loc[0] is {}, but must be 0",
        query_start_loc[0]
    );
    let mut sequences = Vec::with_capacity(seq_lens.len());
    for (seq, &seq_len) in seq_lens.iter().enumerate() {
        let (start, end) = (query_start_loc[seq], query_start_loc[seq + 1]);
        require!(
            end >= start,
            "query_start_loc[{}] is {end}, but must be at least {start}",
            seq + 1
        );
        require!(seq_len >= 0, "seq_lens[{seq}] is {seq_len}, but must be at least 0");
        sequences.push(CaseSequence::new((end - start) as usize, seq_len as usize));
    }
    Ok(sequences)
}
