//! The threads that CPU programs run on.

use std::time::Duration;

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
