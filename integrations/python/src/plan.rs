//! A step, as Python holds it. It is planned for a spec when arrays first show what that is.

use std::{path::PathBuf, sync::Arc};

use heedful::{Inputs, Outputs, Spec};
use pyo3::{prelude::*, types::PyByteArray};

use crate::{
    array::{ArrayMemory, Input, Location::Host, Results},
    call::{Arguments, Call},
    case_file,
    error::Result,
    place::{Device, Place},
    step::{Layout, Rules, Step, key_ranges::Bounds},
};

#[pyclass(frozen, module = "heedful._native")]
pub struct Plan(Arc<Step>);

#[pymethods]
impl Plan {
    #[staticmethod]
    fn packed(rules: Rules, layout: Layout<'_>) -> Result<Self> {
        Ok(Self(Step::packed(rules, &layout)?.into()))
    }

    #[staticmethod]
    fn in_rows(
        shape: [usize; 3],
        causal_offset: Option<i64>,
        key_ranges: Option<&[u8]>,
    ) -> Result<Self> {
        Ok(Self(Step::in_rows(shape, causal_offset, key_ranges)?.into()))
    }

    #[staticmethod]
    fn decode(bytes: &[u8]) -> Result<Self> {
        Ok(Self(Step::decode(bytes)?.into()))
    }

    fn encode<'py>(&self, py: Python<'py>, spare: usize) -> PyResult<Bound<'py, PyByteArray>> {
        self.0.encode(py, spare)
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
        self.0.sequences.iter().map(|sequence| sequence.seq_len).sum()
    }

    fn run(
        &self,
        py: Python<'_>,
        place: Place<'_>,
        call: Arguments<'_>,
        out: &Bound<'_, PyAny>,
        lse: Option<&Bound<'_, PyAny>>,
    ) -> Result<()> {
        let (step, device, on) = (&self.0, place.device(), place.location());
        let (call, mut results) = (Call::borrow(&call, on)?, Results::borrow(out, lse, on)?);
        py.detach(|| match device {
            Device::Cpu(runtime) => {
                let (spec, inputs, outputs) = tensors(step, &call, &mut results)?;
                runtime.with_plan(step, spec, |plan| plan.run(inputs, outputs))
            }
            Device::Gpu(stream) => {
                let (spec, inputs, outputs) = tensors(step, &call, &mut results)?;
                stream.enter()?.attend(step, spec, call.room(), |plan| plan.run(inputs, outputs))
            }
        })
    }

    /// Gives what this step has on a GPU to the `next`, at the addresses that graphs know.
    fn hand_over(&self, py: Python<'_>, place: Place<'_>, next: &Self) -> Result<()> {
        let Device::Gpu(stream) = place.device() else { return Ok(()) };
        py.detach(|| stream.enter()?.refill(&self.0, &next.0))
    }

    /// The call must be one that [`run`](Self::run) accepts, with no padding.
    fn save_case(
        &self,
        py: Python<'_>,
        path: PathBuf,
        call: Arguments<'_>,
        expected_out: Option<&Bound<'_, PyAny>>,
    ) -> Result<()> {
        let call = Call::borrow(&call, Host)?;
        let expected = expected_out.map(|x| Input::borrow("expected_out", x, Host)).transpose()?;
        py.detach(|| case_file::write(&path, &self.0, &call, expected.as_ref()))
    }

    fn ranges_from_spans(&self, spans: Vec<Bound<'_, PyAny>>) -> Result<Bounds> {
        self.0.ranges_from_spans(&spans)
    }

    fn ranges_causal_for(&self, causal: Vec<bool>) -> Result<Bounds> {
        self.0.ranges_causal_for(&causal)
    }

    fn ranges_first_keys_and_window(&self, first: usize, window: usize) -> Result<Bounds> {
        self.0.ranges_first_keys_and_window(first, window)
    }

    fn ranges_from_parents(&self, parents: &Bound<'_, PyAny>) -> Result<Bounds> {
        self.0.ranges_from_parents(parents)
    }
}

fn tensors<'a, M: ArrayMemory + ?Sized>(
    step: &Step,
    call: &'a Call,
    results: &'a mut Results,
) -> Result<(Spec, Inputs<'a, M>, Outputs<'a, M>)> {
    let (spec, inputs) = call.inputs(step.block_table.is_some())?;
    // SAFETY: the call's arrays are the only others in use.
    Ok((spec, inputs, unsafe { results.outputs(call.arrays(), call.heads_first) }?))
}
