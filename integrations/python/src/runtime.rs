//! The CPU, with a given number of threads.

use std::path::PathBuf;

use heedful::Cpu;
use pyo3::prelude::*;

use crate::{error::Result, openmp::OpenMp};

/// Threads, and the programs that have been compiled for them.
#[pyclass(frozen, module = "heedful._native")]
pub struct Runtime(pub heedful::Runtime<Cpu>);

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
        Ok(Self(heedful::Runtime::new(builder.build()?)))
    }
}
