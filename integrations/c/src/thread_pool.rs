//! Running the CPU's kernels on the caller's threads.

use std::{ffi::c_void, time::Duration};

use heedful::{
    Result,
    hal::cpu::{Executor, run_on_c_pool},
    limits::check_range,
};

use crate::pointer::{Growable, given};

const MAX_THREADS: usize = 1024;

/// The caller's threads, for Heedful to use instead of starting its own.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct heedful_thread_pool {
    pub struct_size: usize,
    /// How many threads `run` can use at once, its caller included.
    pub threads: usize,
    /// Calls `work(job)` on up to `workers` of its threads, and returns when those calls have.
    ///
    /// The calls share one queue and never wait for each other, so any number of them will do: once
    /// one has returned, those that have not started may be dropped. It must not throw, and is
    /// called from each thread that calls Heedful.
    pub run: Option<
        unsafe extern "C" fn(
            context: *mut c_void,
            workers: usize,
            work: unsafe extern "C" fn(job: *mut c_void),
            job: *mut c_void,
        ),
    >,
    /// Passed to `run`. It must outlive the runtime and every handle that is made from it.
    pub context: *mut c_void,
    /// About how long it takes to get another thread working; smaller jobs skip the pool. The
    /// default, 30,000, suits threads that sleep between jobs.
    pub wake_nanoseconds: u64,
}

// SAFETY: it is as the trait asks.
unsafe impl Growable for heedful_thread_pool {}

pub(crate) struct CallersPool(heedful_thread_pool);

// SAFETY: the header says that `run` is called, with its context, from any thread.
unsafe impl Send for CallersPool {}
// SAFETY: as above.
unsafe impl Sync for CallersPool {}

impl CallersPool {
    pub(crate) fn new(pool: heedful_thread_pool) -> Result<Self> {
        given("thread_pool->run", pool.run)?;
        check_range("thread_pool->threads", pool.threads, 1..=MAX_THREADS)?;
        Ok(Self(pool))
    }
}

impl Executor for CallersPool {
    fn threads(&self) -> usize {
        self.0.threads
    }

    fn wake_time(&self) -> Duration {
        match self.0.wake_nanoseconds {
            0 => Duration::from_micros(30),
            nanoseconds => Duration::from_nanos(nanoseconds),
        }
    }

    fn run(&self, workers: usize, worker: &(dyn Fn() + Sync)) {
        let Some(run) = self.0.run else { return worker() };
        // SAFETY: the header says that `run` returns only when every call of `work` has.
        let launch = |work, job| unsafe { run(self.0.context, workers, work, job) };
        run_on_c_pool(workers, worker, launch);
    }
}
