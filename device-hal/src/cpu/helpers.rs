//! Shares a launch with whichever helpers turn up while it lasts.
//!
//! A scope would wait for every helper that it had queued. On a shared pool one may be queued
//! behind another launch for seconds, and by then there is nothing left for it to do.

use std::{
    any::Any,
    panic::{self, AssertUnwindSafe},
    sync::{
        Arc, Mutex, PoisonError, RwLock, TryLockError,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

/// How long a caller that has run out of work waits awake. Being put to sleep and woken again
/// takes about this long, and would double the time of a small launch.
const PATIENCE: Duration = Duration::from_micros(100);

/// A thread that has this many helpers queued works alone, so that a pool which is busy for good
/// does not pile them up without end.
const MAX_QUEUED: usize = 4096;

/// The helpers that one thread queues. Waking a sleeper takes microseconds of the waker's time, so
/// with many cores the first helpers wake the rest.
const FAN_OUT: usize = 8;

thread_local! {
    /// Each helper that this thread has queued holds a clone until it starts.
    static QUEUED: Arc<()> = Arc::default();
}

type Worker<'a> = &'a (dyn Fn() + Sync);

struct Shared {
    /// A helper reads this for as long as it works. The caller ends the launch by writing `None`.
    worker: RwLock<Option<Worker<'static>>>,
    /// How many more helpers are wanted.
    unqueued: AtomicUsize,
    panic: Mutex<Option<Box<dyn Any + Send>>>,
}

impl Shared {
    fn queue_helpers(self: &Arc<Self>, queue: impl Fn(Helper)) {
        // A launch from a thread's own destructors finds the count gone, and starts another.
        let queued = QUEUED.try_with(Arc::clone).unwrap_or_default();
        let most = FAN_OUT.min(MAX_QUEUED.saturating_sub(Arc::strong_count(&queued)));
        let wanted =
            self.unqueued.fetch_update(Relaxed, Relaxed, |left| Some(left.saturating_sub(most)));
        for _ in 0..most.min(wanted.unwrap_or(0)) {
            queue(Helper { shared: Arc::clone(self), queued: Arc::clone(&queued) });
        }
    }
}

/// A job for a pool. It does nothing if its launch has ended.
pub(super) struct Helper {
    shared: Arc<Shared>,
    queued: Arc<()>,
}

impl Helper {
    /// Works on a thread of a rayon pool, which is where any further helpers go too.
    pub fn help(self) {
        let Self { shared, queued } = self;
        drop(queued);
        // The lock is refused only to one who comes as the launch ends.
        let Ok(reading) = shared.worker.try_read() else { return };
        let Some(worker) = *reading else { return };
        shared.queue_helpers(|helper| rayon::spawn(|| helper.help()));
        if let Err(payload) = panic::catch_unwind(AssertUnwindSafe(worker)) {
            *shared.panic.lock().unwrap_or_else(PoisonError::into_inner) = Some(payload);
        }
    }
}

/// Ends the launch when dropped, and so on a panic too.
struct Ending<'a>(&'a Shared);

impl Drop for Ending<'_> {
    fn drop(&mut self) {
        let (worker, idle_since) = (&self.0.worker, Instant::now());
        let mut worker = loop {
            match worker.try_write() {
                Ok(worker) => break worker,
                Err(TryLockError::WouldBlock) if idle_since.elapsed() < PATIENCE => {
                    std::thread::yield_now();
                }
                Err(_) => break worker.write().unwrap_or_else(PoisonError::into_inner),
            }
        };
        *worker = None;
    }
}

/// Calls `worker` here, and on up to `workers - 1` helpers of which the first are given to
/// `queue`. Waits only for those that have started.
///
/// The caller works too, so that a launch starts at once rather than when a sleeper wakes.
pub(super) fn share(workers: usize, worker: Worker<'_>, queue: impl Fn(Helper)) {
    // SAFETY: the reference is kept only in `shared.worker`, and used only under its read lock.
    // `ending` takes the write lock and removes it before this function returns or unwinds.
    let unbounded = unsafe { std::mem::transmute::<Worker<'_>, Worker<'static>>(worker) };
    let shared = Arc::new(Shared {
        worker: RwLock::new(Some(unbounded)),
        unqueued: AtomicUsize::new(workers.saturating_sub(1)),
        panic: Mutex::new(None),
    });
    let ending = Ending(&shared);
    shared.queue_helpers(queue);
    worker();
    drop(ending);
    let panic = shared.panic.lock().unwrap_or_else(PoisonError::into_inner).take();
    if let Some(payload) = panic {
        panic::resume_unwind(payload);
    }
}

#[cfg(test)]
mod tests {
    use std::{cell::RefCell, sync::Barrier, thread};

    use super::*;

    #[test]
    fn a_helper_that_comes_late_is_not_waited_for_and_does_nothing() {
        let (calls, late) = (AtomicUsize::new(0), RefCell::new(Vec::new()));
        share(3, &|| _ = calls.fetch_add(1, Relaxed), |helper| late.borrow_mut().push(helper));
        assert_eq!(late.borrow().len(), 2);
        late.take().into_iter().for_each(Helper::help);
        assert_eq!(calls.into_inner(), 1);
    }

    #[test]
    fn the_first_helpers_bring_all_the_others() {
        let pool = rayon::ThreadPoolBuilder::new().num_threads(3 * FAN_OUT).build().unwrap();
        let (all, calls) = (Barrier::new(3 * FAN_OUT), AtomicUsize::new(0));
        let worker = || _ = (calls.fetch_add(1, Relaxed), all.wait());
        share(3 * FAN_OUT, &worker, |helper| pool.spawn(|| helper.help()));
        assert_eq!(calls.into_inner(), 3 * FAN_OUT);
    }

    #[test]
    fn helpers_that_never_start_do_not_pile_up() {
        let late = RefCell::new(Vec::new());
        for _ in 0..MAX_QUEUED {
            share(3, &|| (), |helper| late.borrow_mut().push(helper));
        }
        assert!(late.take().len() <= MAX_QUEUED);
        share(3, &|| (), |helper| late.borrow_mut().push(helper));
        assert_eq!(late.borrow().len(), 2);
    }

    #[test]
    fn a_helper_that_has_started_is_waited_for_and_its_panic_reaches_the_caller() {
        let (caller, both) = (thread::current().id(), Barrier::new(2));
        let worker = || {
            both.wait();
            if thread::current().id() != caller {
                thread::sleep(PATIENCE * 10);
                panic::resume_unwind(Box::new("from the helper"));
            }
        };
        let launch = || share(2, &worker, |helper| drop(thread::spawn(|| helper.help())));
        let payload = panic::catch_unwind(launch).unwrap_err();
        assert_eq!(payload.downcast_ref(), Some(&"from the helper"));
    }
}
