//! Running on the OpenMP threads that PyTorch already has.
//!
//! Those threads spin for a while after each of PyTorch's operators. A pool of our own would fight
//! them for the cores; borrowed, they start at once. Each calling thread has a team of its own,
//! so one caller's launch never queues behind another's.

use std::{
    ffi::{c_uint, c_void},
    path::Path,
};

use heedful::hal::cpu::{Executor, run_on_c_pool};
use libloading::Library;

/// `GOMP_parallel`, which the GNU, LLVM and Intel runtimes all export.
type Parallel = unsafe extern "C" fn(
    member: unsafe extern "C" fn(*mut c_void),
    data: *mut c_void,
    threads: c_uint,
    flags: c_uint,
);

#[derive(Clone, Copy)]
pub struct OpenMp(Parallel);

impl OpenMp {
    /// The runtime that an imported extension module links to, if there is one.
    pub fn linked_to(module: &Path) -> Option<Self> {
        // SAFETY: Python has loaded the module already, so no initialiser runs, and never unloads
        // it. The symbol's type is fixed by the libgomp ABI.
        unsafe { Some(Self(*Library::new(module).ok()?.get(b"GOMP_parallel\0").ok()?)) }
    }

    pub fn team_of(self, threads: usize) -> impl Executor {
        Team { parallel: self.0, threads: threads as c_uint }
    }
}

struct Team {
    parallel: Parallel,
    threads: c_uint,
}

impl Executor for Team {
    fn threads(&self) -> usize {
        self.threads as usize
    }

    /// The team spins for a while after each of PyTorch's operators, so this is only the time that
    /// it takes to share out the work and join again.
    fn wake_time(&self) -> std::time::Duration {
        std::time::Duration::from_micros(10)
    }

    fn run(&self, workers: usize, worker: &(dyn Fn() + Sync)) {
        // The whole team is asked for even if fewer would do: libgomp ends the threads left out.
        // SAFETY: the call returns only when every member has.
        let launch = |work, job| unsafe { (self.parallel)(work, job, self.threads, 0) };
        run_on_c_pool(workers, worker, launch);
    }
}
