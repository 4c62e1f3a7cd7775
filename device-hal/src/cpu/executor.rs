//! The threads that CPU programs run on.

use std::{
    sync::atomic::{AtomicUsize, Ordering},
    time::{Duration, Instant},
};

use crate::DeviceError;

/// How long a caller that has run out of work waits awake. Being put to sleep and woken again
/// takes about this long, and would double the time of a small launch.
const PATIENCE: Duration = Duration::from_micros(100);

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
    fn run(&self, workers: usize, worker: &(dyn Fn() + Sync));
}

/// Runs on rayon's global pool, or on the pool that the caller is already inside.
#[derive(Debug, Clone, Copy, Default)]
pub struct AmbientRayon;

impl Executor for AmbientRayon {
    fn threads(&self) -> usize {
        rayon::current_num_threads()
    }

    fn run(&self, workers: usize, worker: &(dyn Fn() + Sync)) {
        let busy = AtomicUsize::new(workers.saturating_sub(1));
        rayon::in_place_scope(|scope| share(scope, &busy, worker));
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
        let busy = AtomicUsize::new(workers.saturating_sub(1));
        match &self.helpers {
            Some(pool) => pool.in_place_scope(|scope| share(scope, &busy, worker)),
            None => worker(),
        }
    }
}

/// The caller works too, so that a launch starts at once rather than when a sleeper wakes.
fn share<'a>(scope: &rayon::Scope<'a>, busy: &'a AtomicUsize, worker: &'a (dyn Fn() + Sync)) {
    for _ in 0..busy.load(Ordering::Relaxed) {
        scope.spawn(move |_| {
            worker();
            busy.fetch_sub(1, Ordering::Relaxed);
        });
    }
    worker();
    // The scope does the real waiting, and parks.
    let idle_since = Instant::now();
    while busy.load(Ordering::Relaxed) > 0 && idle_since.elapsed() < PATIENCE {
        std::thread::yield_now();
    }
}
