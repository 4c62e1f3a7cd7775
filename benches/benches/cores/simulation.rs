//! Times a step's blocks on one core, and works out how long more cores would take.

use std::{
    cmp::Reverse,
    collections::BinaryHeap,
    sync::{Arc, Mutex, MutexGuard},
    time::{Duration, Instant},
};

use heedful::hal::cpu::Executor;

/// The blocks of a launch that is shared, in the order that threads take them.
struct Launch {
    workers: usize,
    blocks: Vec<Duration>,
    /// How long the caller spent on it here, timing included.
    elapsed: Duration,
}

#[derive(Default)]
struct Log {
    launches: Vec<Launch>,
    is_in_launch: bool,
    /// Whether to skip the blocks that other threads would take.
    is_caller_only: bool,
}

/// Claims to have `threads`, so that the step is cut for that many, but does all the work itself.
#[derive(Clone)]
pub struct Recorder {
    threads: usize,
    log: Arc<Mutex<Log>>,
}

impl Executor for Recorder {
    fn threads(&self) -> usize {
        self.threads
    }

    fn run(&self, workers: usize, worker: &(dyn Fn() + Sync)) {
        let start = Instant::now();
        self.log().launches.push(Launch { workers, blocks: Vec::new(), elapsed: Duration::ZERO });
        self.log().is_in_launch = true;
        worker();
        let log = &mut *self.log();
        log.is_in_launch = false;
        log.launches.last_mut().expect("it was just added").elapsed = start.elapsed();
    }

    fn run_block(&self, block: &mut dyn FnMut()) {
        let Log { launches, is_in_launch, is_caller_only } = &mut *self.log();
        let Some(launch) = launches.last_mut().filter(|_| *is_in_launch) else { return block() };
        let start = Instant::now();
        if !*is_caller_only || launch.blocks.len().is_multiple_of(launch.workers) {
            block();
        }
        launch.blocks.push(start.elapsed());
    }
}

impl Recorder {
    pub fn new(threads: usize) -> Self {
        Self { threads, log: Arc::default() }
    }

    fn log(&self) -> MutexGuard<'_, Log> {
        self.log.lock().expect("only one thread runs")
    }

    /// Times `step`, which runs on the device that has this executor.
    ///
    /// The serial parts are timed in passes with only the caller's share of the blocks, since the
    /// others' would not go through its caches.
    pub fn record<E>(&self, mut step: impl FnMut() -> Result<(), E>) -> Result<Recording, E> {
        let mut pass = |is_caller_only| {
            *self.log() = Log { is_caller_only, ..Log::default() };
            let start = Instant::now();
            step()?;
            let (whole, launches) = (start.elapsed(), std::mem::take(&mut self.log().launches));
            let shared: Duration = launches.iter().map(|launch| launch.elapsed).sum();
            Ok(Recording { serial: whole - shared, launches })
        };
        // The first pass touches the plan's memory, as only a step's first layer does.
        let [_, whole, _, caller] = [pass(false)?, pass(false)?, pass(true)?, pass(true)?];
        Ok(Recording { serial: caller.serial, ..whole })
    }
}

/// The times of one step.
pub struct Recording {
    /// All that the caller does alone: planning, checks, and launches that are too small to share.
    pub serial: Duration,
    launches: Vec<Launch>,
}

impl Recording {
    /// Each part's least time in two recordings of one step, since noise only ever adds.
    pub fn least(mut self, other: Self) -> Self {
        self.serial = self.serial.min(other.serial);
        for (own, other) in self.launches.iter_mut().zip(other.launches) {
            own.blocks.iter_mut().zip(other.blocks).for_each(|(own, other)| *own = other.min(*own));
        }
        self
    }

    pub fn blocks(&self) -> usize {
        self.launches.iter().map(|launch| launch.blocks.len()).sum()
    }

    /// The time of all the parts, one after another.
    pub fn work(&self) -> Duration {
        self.serial + self.launches.iter().flat_map(|launch| &launch.blocks).sum()
    }

    /// The time of each launch, if each block went to the first thread that is free.
    pub fn launch_times(&self) -> impl Iterator<Item = Duration> {
        self.launches.iter().map(|launch| {
            let mut free_at = BinaryHeap::from(vec![Reverse(Duration::ZERO); launch.workers]);
            for &block in &launch.blocks {
                free_at.peek_mut().expect("a launch has workers").0 += block;
            }
            free_at.into_iter().map(|Reverse(time)| time).max().unwrap_or_default()
        })
    }
}
