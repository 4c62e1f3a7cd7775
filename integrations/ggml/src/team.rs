//! Working on ggml's own threads.
//!
//! Every thread of a graph enters a node. The first leads: it alone runs Heedful, and posts jobs on
//! a board. The others wait at ggml's own barrier, so they spin or sleep as their host has them do.
//!
//! ```text
//! leader:    post, barrier, job, barrier, take down;  ...  barrier
//! follower:        barrier, job, barrier;             ...  barrier, and no job is up
//! ```

use std::{
    cell::Cell,
    ffi::c_void,
    panic::{AssertUnwindSafe, catch_unwind},
    ptr,
    sync::{
        Mutex,
        atomic::{AtomicBool, AtomicPtr, Ordering},
    },
    time::Duration,
};

use heedful::hal::cpu::Executor;

use crate::host::{Host, Params};

/// Graphs that can have a job up at once. Any more wait their turn.
const NOTICES: usize = 64;

/// Not every operator has a work buffer to leave a job in, so followers look it up by their pool.
static BOARD: [Notice; NOTICES] = [const {
    Notice { pool: AtomicPtr::new(ptr::null_mut()), job: AtomicPtr::new(ptr::null_mut()) }
}; NOTICES];

struct Notice {
    pool: AtomicPtr<c_void>,
    /// A [`Job`] on the leader's stack.
    job: AtomicPtr<()>,
}

#[derive(Clone, Copy)]
enum Job<'a> {
    Work(&'a (dyn Fn() + Sync)),
    /// Each thread calls ggml's own function.
    HandBack,
}

/// One thread's place among those that compute a node.
#[derive(Clone, Copy)]
pub struct Team {
    params: Params,
    barrier: unsafe extern "C" fn(*mut c_void),
}

thread_local! {
    /// The team that this thread leads just now.
    static LED: Cell<Option<Team>> = const { Cell::new(None) };
}

impl Team {
    /// # Safety
    ///
    /// `params` are this thread's, from `host`, and all its threads will [`compute`](Self::compute).
    pub unsafe fn new(host: &Host, params: Params) -> Self {
        Self { params, barrier: host.barrier }
    }

    pub fn threads(&self) -> usize {
        self.params.threads as usize
    }

    /// What tells this team from any other that is at work.
    pub fn pool(&self) -> *mut c_void {
        self.params.pool
    }

    /// Calls `lead` on the leader, where [`share`] then reaches the whole team. It must not panic.
    /// Every thread gets its answer: whether the node is done.
    pub fn compute(self, lead: impl FnOnce() -> bool) -> bool {
        if self.threads() == 1 {
            return lead();
        }
        if self.params.thread != 0 {
            return self.follow();
        }
        LED.set(Some(self));
        let is_done = lead();
        LED.set(None);
        match is_done {
            true => self.wait(),
            false => self.post(Job::HandBack),
        }
        is_done
    }

    fn follow(&self) -> bool {
        loop {
            self.wait();
            let is_ours =
                |notice: &&Notice| notice.pool.load(Ordering::Acquire) == self.params.pool;
            let Some(notice) = BOARD.iter().find(is_ours) else { return true };
            // SAFETY: the leader put the job up before the last barrier, and keeps it until the next.
            match unsafe { *notice.job.load(Ordering::Acquire).cast::<Job<'_>>() } {
                Job::Work(work) => work(),
                Job::HandBack => {
                    self.wait();
                    return false;
                }
            }
            self.wait();
        }
    }

    fn post(&self, job: Job<'_>) {
        let claim = |notice: &&Notice| {
            let (free, pool) = (ptr::null_mut(), self.params.pool);
            notice.pool.compare_exchange(free, pool, Ordering::AcqRel, Ordering::Relaxed).is_ok()
        };
        let notice = loop {
            match BOARD.iter().find(claim) {
                Some(notice) => break notice,
                None => std::thread::yield_now(),
            }
        };
        notice.job.store((&raw const job).cast_mut().cast(), Ordering::Release);
        self.wait();
        if let Job::Work(work) = job {
            work();
        }
        self.wait();
        notice.pool.store(ptr::null_mut(), Ordering::Release);
    }

    fn wait(&self) {
        // SAFETY: the pool is the host's, and all its threads wait equally often.
        unsafe { (self.barrier)(self.params.pool) }
    }
}

/// Calls `work` on every thread of the team that this one leads, or else on this one.
fn share(work: &(dyn Fn() + Sync)) {
    let Some(team) = LED.get() else { return work() };
    // A thread that unwound would miss its barrier, so the leader panics for it afterwards.
    let has_failed = AtomicBool::new(false);
    team.post(Job::Work(&|| {
        if catch_unwind(AssertUnwindSafe(work)).is_err() {
            has_failed.store(true, Ordering::Relaxed);
        }
    }));
    assert!(!has_failed.into_inner(), "one of ggml's threads panicked in Heedful");
}

/// Calls `work` on each of `parts`, on the whole team if there are several.
pub fn for_each<T>(parts: impl ExactSizeIterator<Item = T> + Send, work: impl Fn(T) + Sync) {
    if parts.len() <= 1 {
        return parts.for_each(work);
    }
    let parts = Mutex::new(parts);
    share(&|| std::iter::from_fn(|| parts.lock().ok()?.next()).for_each(&work));
}

/// Runs Heedful's programs on whichever team launches them, which has this many threads.
pub struct Lent(pub usize);

impl Executor for Lent {
    fn threads(&self) -> usize {
        self.0
    }

    /// They are at a barrier already.
    fn wake_time(&self) -> Duration {
        Duration::from_micros(1)
    }

    fn run(&self, _workers: usize, worker: &(dyn Fn() + Sync)) {
        share(worker);
    }
}
