//! The threads that CPU programs run on.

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

use super::helpers::share;
use crate::DeviceError;

/// A pool of threads. Implement it to run Heedful on a host program's own pool.
pub trait Executor: Send + Sync + 'static {
    /// How many calls [`run`](Self::run) can make at the same time.
    fn threads(&self) -> usize;

    /// About how long it takes to get another thread working. Smaller launches run inline.
    ///
    /// The default suits threads that sleep between launches. Threads that spin need far less.
    fn wake_time(&self) -> Duration {
        Duration::from_micros(30)
    }

    /// Calls `worker` between one and `workers` times, at the same time where it can, and returns
    /// when all have returned. The calls share one queue of work, so none waits for another.
    ///
    /// Once any call has returned, that queue is empty. A pool that others use too should then
    /// drop the calls that have not started: waiting for them makes a decode wait for a prefill.
    fn run(&self, workers: usize, worker: &(dyn Fn() + Sync));

    /// Calls `block`, which is one block of a launch. This is the place to time or trace them.
    fn run_block(&self, block: &mut dyn FnMut()) {
        block();
    }
}

/// [`Executor::run`] for a pool with a C interface, such as OpenMP's.
///
/// `launch` is given `work` and `job`. It may have any number of threads call `work(job)`, which is
/// sound until it returns. If none does, this thread does the work.
pub fn run_on_c_pool(
    workers: usize,
    worker: &(dyn Fn() + Sync),
    launch: impl FnOnce(unsafe extern "C" fn(*mut c_void), *mut c_void),
) {
    struct Job<'a> {
        worker: &'a (dyn Fn() + Sync),
        workers: usize,
        arrived: AtomicUsize,
        /// A panic must not unwind through the pool's frames.
        panic: Mutex<Option<Box<dyn Any + Send>>>,
    }
    unsafe extern "C" fn work(job: *mut c_void) {
        // SAFETY: the job lives until `launch` returns, and is `Sync`.
        let job = unsafe { &*job.cast::<Job<'_>>() };
        if job.arrived.fetch_add(1, Ordering::Relaxed) < job.workers
            && let Err(payload) = panic::catch_unwind(AssertUnwindSafe(job.worker))
        {
            *job.panic.lock().unwrap_or_else(PoisonError::into_inner) = Some(payload);
        }
    }
    let mut job = Job { worker, workers, arrived: 0.into(), panic: None.into() };
    launch(work, (&raw mut job).cast());
    if let Some(payload) = job.panic.into_inner().unwrap_or_else(PoisonError::into_inner) {
        panic::resume_unwind(payload);
    }
    if job.arrived.into_inner() == 0 {
        worker();
    }
}

/// Runs on rayon's global pool, or on the pool that the caller is already inside.
#[derive(Debug, Clone, Copy, Default)]
pub struct AmbientRayon;

impl Executor for AmbientRayon {
    fn threads(&self) -> usize {
        rayon::current_num_threads()
    }

    fn run(&self, workers: usize, worker: &(dyn Fn() + Sync)) {
        share(workers, worker, |helper| rayon::spawn(|| helper.help()));
    }
}

/// The caller's thread, helped by a private pool.
pub(super) struct OwnPool {
    helpers: Option<rayon::ThreadPool>,
}

impl OwnPool {
    pub fn new(threads: usize) -> Result<Self, DeviceError> {
        if threads == 1 {
            return Ok(Self { helpers: None });
        }
        let helpers = rayon::ThreadPoolBuilder::new()
            .num_threads(threads - 1)
            .thread_name(|index| format!("heedful-{index}"))
            .build()
            .map_err(|error| DeviceError::Failed(format!("starting {threads} threads: {error}")))?;
        Ok(Self { helpers: Some(helpers) })
    }
}

impl Executor for OwnPool {
    fn threads(&self) -> usize {
        1 + self.helpers.as_ref().map_or(0, rayon::ThreadPool::current_num_threads)
    }

    fn run(&self, workers: usize, worker: &(dyn Fn() + Sync)) {
        match &self.helpers {
            Some(pool) => share(workers, worker, |helper| pool.spawn(|| helper.help())),
            None => worker(),
        }
    }
}
