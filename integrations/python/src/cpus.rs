//! The CPU, once for each set of threads that is in use.

use std::sync::{
    Arc, Mutex, MutexGuard, OnceLock, PoisonError,
    atomic::{AtomicUsize, Ordering},
};

use heedful::{Cpu, PlanCache, Runtime, dynamic::AnyDevice};
use pyo3::prelude::*;

use crate::{error::Result, openmp::OpenMp, step::Plans};

/// One for NumPy and one for PyTorch, with room for Python threads that have counts of their own.
const MOST_OPEN: usize = 4;

/// The count that `set_num_threads` was given, or 0.
static CHOSEN: AtomicUsize = AtomicUsize::new(0);
static FIRST_PROCESS: Process = Process::new();

/// How many threads PyTorch uses, and its OpenMP runtime if it has one.
pub type Team = (usize, Option<OpenMp>);

/// The number of threads, or `None` for all cores; and whether they are PyTorch's.
type Threads = (Option<usize>, bool);

struct Process {
    /// The latest is last.
    open: Mutex<Vec<(Threads, Arc<Plans>)>>,
    /// A forked child has none of its parent's threads, and may find their locks taken. So it
    /// leaves all that behind, and starts again here.
    child: OnceLock<Box<Process>>,
}

impl Process {
    const fn new() -> Self {
        Self { open: Mutex::new(Vec::new()), child: OnceLock::new() }
    }

    fn current() -> &'static Self {
        let mut process = &FIRST_PROCESS;
        while let Some(child) = process.child.get() {
            process = child;
        }
        process
    }

    fn open(&self) -> MutexGuard<'_, Vec<(Threads, Arc<Plans>)>> {
        self.open.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Calls on tensors borrow PyTorch's threads, rather than compete with them for the cores.
pub fn plans(team: Option<Team>) -> Result<Arc<Plans>> {
    let chosen = Some(CHOSEN.load(Ordering::Relaxed)).filter(|&threads| threads > 0);
    let count = chosen.or(team.map(|(threads, _)| threads));
    // In a forked child, OpenMP would wait for its parent's threads for ever.
    let is_forked = FIRST_PROCESS.child.get().is_some();
    let openmp = team.filter(|team| Some(team.0) == count && !is_forked).and_then(|team| team.1);
    let (threads, mut open) = ((count, openmp.is_some()), Process::current().open());
    if let Some((_, plans)) = open.iter().find(|(kept, _)| *kept == threads) {
        return Ok(Arc::clone(plans));
    }
    let builder = match (count, openmp) {
        (Some(count), Some(openmp)) => Cpu::builder().executor(openmp.team_of(count)),
        (Some(count), None) => Cpu::builder().threads(count),
        (None, _) => Cpu::builder(),
    };
    let plans = Arc::new(PlanCache::new(&Runtime::new(AnyDevice::new(builder.build()?))));
    if open.len() == MOST_OPEN {
        open.remove(0);
    }
    open.push((threads, Arc::clone(&plans)));
    Ok(plans)
}

/// 0 restores the default. A pool's threads end as soon as no call is running on them.
#[pyfunction]
pub fn set_num_threads(threads: usize) {
    if CHOSEN.swap(threads, Ordering::Relaxed) != threads {
        Process::current().open().clear();
    }
}

/// A forked child calls this first.
#[pyfunction]
pub fn forget_threads() {
    Process::current().child.get_or_init(|| Box::new(Process::new()));
}
