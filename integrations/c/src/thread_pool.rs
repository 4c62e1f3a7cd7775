//! Running the CPU's kernels on the caller's threads.

use std::{
    any::Any,
    ffi::c_void,
    panic::{self, AssertUnwindSafe},
    sync::{
        Mutex, PoisonError,
        atomic::{AtomicUsize, Ordering},
    },
    time::Duration,
};

use heedful::{Result, ensure, hal::cpu::Executor};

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
        ensure!(
            (1..=MAX_THREADS).contains(&pool.threads),
            "thread_pool->threads is {}, but must be from 1 to {MAX_THREADS}",
            pool.threads
        );
        Ok(Self(pool))
    }
}

struct Job<'a> {
    worker: &'a (dyn Fn() + Sync),
    workers: usize,
    arrived: AtomicUsize,
    /// A panic must not unwind through the pool's frames.
    panic: Mutex<Option<Box<dyn Any + Send>>>,
}

/// # Safety
///
/// `job` must point to a live [`Job`].
unsafe extern "C" fn work(job: *mut c_void) {
    // SAFETY: the caller vouches for the pointer, and a `Job` is `Sync`.
    let job = unsafe { &*job.cast::<Job<'_>>() };
    if job.arrived.fetch_add(1, Ordering::Relaxed) < job.workers
        && let Err(payload) = panic::catch_unwind(AssertUnwindSafe(job.worker))
    {
        *job.panic.lock().unwrap_or_else(PoisonError::into_inner) = Some(payload);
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
        let mut job = Job { worker, workers, arrived: 0.into(), panic: None.into() };
        if let Some(run) = self.0.run {
            // SAFETY: `run` returns only when every call of `work` has, so `job` outlives them.
            unsafe { run(self.0.context, workers, work, (&raw mut job).cast()) };
        }
        if let Some(payload) = job.panic.into_inner().unwrap_or_else(PoisonError::into_inner) {
            panic::resume_unwind(payload);
        }
        if job.arrived.into_inner() == 0 {
            worker();
        }
    }
}
