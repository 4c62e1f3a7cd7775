//! Where a call runs: on the CPU's threads, or on PyTorch's current stream of a GPU.

use std::{collections::BTreeMap, sync::Arc};

use heedful::{
    Cpu, Device, Runtime,
    dynamic::AnyDevice,
    hal::cpu::CpuLimits,
    linear::{Recurrence, StateBatch, StatePlan, StateSpec},
};
use pyo3::prelude::*;

use crate::{
    array::{Array, HOST, Wanted},
    cpus,
    error::Result,
    gpu::{Queue, Stream},
    library::Torch,
    step::Plans,
};

pub struct Place {
    pub plans: Arc<Plans>,
    stream: Option<Stream>,
}

impl Place {
    pub fn of(py: Python<'_>, array: &Array) -> Result<Self> {
        if array.device == HOST {
            return Self::beside(py, array.torch);
        }
        let stream = Stream::current(py, array.device)?;
        Ok(Self { plans: stream.plans(), stream: Some(stream) })
    }

    /// The CPU, with the threads that calls on a library's arrays get.
    fn beside(py: Python<'_>, torch: Option<&Torch>) -> Result<Self> {
        let team = |torch: &Torch| {
            PyResult::Ok((torch.get_num_threads.bind(py).call0()?.extract()?, torch.openmp))
        };
        Self::cpu(torch.map(team).transpose()?)
    }

    pub fn cpu(team: Option<cpus::Team>) -> Result<Self> {
        Ok(Self { plans: cpus::plans(team)?, stream: None })
    }

    pub fn cpu_limits(&self) -> Option<&CpuLimits> {
        self.plans.runtime().device().downcast_ref().map(Cpu::limits)
    }

    pub fn is_captured(&self) -> bool {
        self.stream.is_some_and(|stream| stream.is_captured)
    }

    /// Does some work, with the GPU's queue if this is a GPU. It is called without the GIL.
    pub fn enter<T>(
        &self,
        work: impl FnOnce(&Runtime<AnyDevice>, Option<&mut Queue>) -> Result<T>,
    ) -> Result<T> {
        work(self.plans.runtime(), self.stream.map(Stream::enter).transpose()?.as_mut())
    }

    /// Lends out the plan of the delta rule or its convolution, which is made the first time.
    pub fn with_state_plan<S: StateSpec + PartialEq>(
        &self,
        spec: S,
        batch: &StateBatch,
        run: impl FnOnce(&mut StatePlan<AnyDevice, S>) -> heedful::Result<()>,
    ) -> Result<()> {
        self.enter(|runtime, mut queue| {
            if let Some(plan) = queue.as_mut().and_then(|x| x.captured_state_plan(spec, batch)) {
                return Ok(run(plan)?);
            }
            let mut plan = match self.plans.take_state_plan(spec, batch) {
                Some(plan) => plan,
                None => {
                    queue.as_ref().map_or(Ok(()), |queue| queue.check_may_prepare())?;
                    Recurrence::new(runtime, spec)?.plan(batch)?
                }
            };
            run(&mut plan)?;
            match queue.filter(|_| self.is_captured()) {
                Some(queue) => queue.keep_state_plan_for_graph(spec, batch, plan),
                None => self.plans.keep_state_plan(plan),
            }
            Ok(())
        })
    }
}

/// The threads, SIMD level and products that calls on CPU tensors get.
#[pyfunction]
pub fn cpu_info(py: Python<'_>, for_torch: bool) -> Result<BTreeMap<String, String>> {
    let place = Place::beside(py, for_torch.then(|| Torch::load(py)).transpose()?)?;
    let details = &place.plans.runtime().device().info().details;
    Ok(details.iter().map(|(name, value)| (name.to_string(), value.clone())).collect())
}

/// Makes a later call fail with `message` if any int64 on a GPU is below `low` or above `high`.
#[pyfunction]
pub fn flag_outside(values: &Bound<'_, PyAny>, low: i64, high: i64, message: &str) -> Result<()> {
    let (py, values) = (values.py(), Array::read("values", values, Wanted::AsItIs)?);
    let stream = Stream::current(py, values.device)?;
    py.detach(|| stream.enter()?.flag_outside(&values, low..=high, message))
}
