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

/// Claims to have `threads`, so that the step is cut for that many, but does all the work itself.
#[derive(Clone)]
pub struct Recorder {
    threads: usize,
    /// The launches that have ended, and the one that is running.
    launches: Arc<Mutex<(Vec<Launch>, Option<Launch>)>>,
}

impl Executor for Recorder {
    fn threads(&self) -> usize {
        self.threads
    }

    fn run(&self, workers: usize, worker: &(dyn Fn() + Sync)) {
        let start = Instant::now();
        self.launches().1 = Some(Launch { workers, blocks: Vec::new(), elapsed: Duration::ZERO });
        worker();
        let (ended, running) = &mut *self.launches();
        ended.extend(running.take().map(|launch| Launch { elapsed: start.elapsed(), ..launch }));
    }

    fn run_block(&self, block: &mut dyn FnMut()) {
        let start = Instant::now();
        block();
        let time = start.elapsed();
        if let Some(launch) = &mut self.launches().1 {
            launch.blocks.push(time);
        }
    }
}

impl Recorder {
    pub fn new(threads: usize) -> Self {
        Self { threads, launches: Arc::default() }
    }

    fn launches(&self) -> MutexGuard<'_, (Vec<Launch>, Option<Launch>)> {
        self.launches.lock().expect("only one thread runs")
    }

    /// Runs `step` on the device that has this executor.
    pub fn record<E>(&self, step: impl FnOnce() -> Result<(), E>) -> Result<Recording, E> {
        self.launches().0.clear();
        let start = Instant::now();
        step()?;
        let (whole, launches) = (start.elapsed(), std::mem::take(&mut self.launches().0));
        let shared: Duration = launches.iter().map(|launch| launch.elapsed).sum();
        Ok(Recording { serial: whole - shared, launches })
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

    /// The step's time, if each block went to the first thread that is free.
    pub fn simulated(&self) -> Duration {
        let launch_time = |launch: &Launch| {
            let mut free_at = BinaryHeap::from(vec![Reverse(Duration::ZERO); launch.workers]);
            for &block in &launch.blocks {
                free_at.peek_mut().expect("a launch has workers").0 += block;
            }
            free_at.into_iter().map(|Reverse(time)| time).max().unwrap_or_default()
        };
        self.serial + self.launches.iter().map(launch_time).sum()
    }
}
