//! The CPU, with a given number of threads, and the plans that have been made on it.

use std::{
    mem,
    path::PathBuf,
    process,
    sync::{Arc, Mutex, MutexGuard, PoisonError, Weak},
};

use heedful::{Cpu, Plan, Spec};
use pyo3::prelude::*;

use crate::{error::Result, openmp::OpenMp, step::Step};

/// Threads, and the programs that have been compiled for them.
#[pyclass(frozen, module = "heedful._native")]
pub struct Runtime {
    cpu: heedful::Runtime<Cpu>,
    /// Plans keep their threads alive, so they live here and not with their steps. A run takes its
    /// plan out, so that Python's threads never wait for each other.
    idle: Mutex<Vec<Planned>>,
    process: u32,
}

struct Planned {
    step: Weak<Step>,
    spec: Spec,
    /// Boxed, since every run moves it out and back.
    plan: Box<Plan<Cpu>>,
}

#[pymethods]
impl Runtime {
    /// Shares the OpenMP threads of the extension module `openmp_host` if it has any.
    #[new]
    fn new(threads: Option<usize>, openmp_host: Option<PathBuf>) -> Result<Self> {
        let team = openmp_host.zip(threads).and_then(|(host, n)| OpenMp::linked_to(&host, n));
        let builder = match (team, threads) {
            (Some(team), _) => Cpu::builder().executor(team),
            (None, Some(threads)) => Cpu::builder().threads(threads),
            (None, None) => Cpu::builder(),
        };
        let cpu = heedful::Runtime::new(builder.build()?);
        Ok(Self { cpu, idle: Mutex::default(), process: process::id() })
    }
}

impl Runtime {
    pub fn cpu(&self) -> &heedful::Runtime<Cpu> {
        &self.cpu
    }

    /// Lends out the plan of `step` for `spec`, which is made the first time.
    pub fn with_plan(
        &self,
        step: &Arc<Step>,
        spec: Spec,
        run: impl FnOnce(&mut Plan<Cpu>) -> heedful::Result<()>,
    ) -> Result<()> {
        let mut plan =
            self.take(step, spec).map_or_else(|| step.plan(&self.cpu, spec).map(Box::new), Ok)?;
        run(&mut plan)?;
        self.idle().push(Planned { step: Arc::downgrade(step), spec, plan });
        Ok(())
    }

    fn take(&self, step: &Arc<Step>, spec: Spec) -> Option<Box<Plan<Cpu>>> {
        let mut idle = self.idle();
        idle.retain(|kept| kept.step.strong_count() > 0);
        let fits = |kept: &Planned| kept.step.as_ptr() == Arc::as_ptr(step) && kept.spec == spec;
        let index = idle.iter().position(fits)?;
        Some(idle.swap_remove(index).plan)
    }

    fn idle(&self) -> MutexGuard<'_, Vec<Planned>> {
        self.idle.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Drop for Runtime {
    fn drop(&mut self) {
        // A forked child has none of the pool's threads, and must not wait for them to stop.
        if self.process != process::id() {
            mem::forget(self.cpu.clone());
        }
    }
}
