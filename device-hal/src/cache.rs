//! A cache that compiles each program once.

use std::{
    collections::HashMap,
    hash::Hash,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::{Duration, Instant},
};

/// What a [`ProgramCache`] has done so far.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct CacheStats {
    /// Look-ups that found a program.
    pub hits: u64,
    /// Look-ups that compiled one. A failed compile is not counted.
    pub misses: u64,
    /// Time spent in the compiles that succeeded.
    pub compile_time: Duration,
}

/// How many programs a cache holds before it drops some that nothing else holds.
const MAX_IDLE: usize = 1024;

/// Programs by key. Threads that race for one key compile it once; other keys do not wait.
///
/// A program stays for as long as anyone holds it. Of the others, those used most recently stay.
#[derive(Debug)]
pub struct ProgramCache<K, P> {
    state: Mutex<State<K, P>>,
}

#[derive(Debug)]
struct State<K, P> {
    /// Each program, and the number of the look-up that last gave it.
    programs: HashMap<K, (Arc<P>, u64)>,
    /// How many programs were held elsewhere when the idle ones were last dropped.
    held: usize,
    /// One lock for each key that has been asked for but is not compiled yet.
    turns: HashMap<K, Arc<Mutex<()>>>,
    stats: CacheStats,
}

impl<K, P> Default for ProgramCache<K, P> {
    fn default() -> Self {
        let (programs, held, turns, stats) = Default::default();
        Self { state: Mutex::new(State { programs, held, turns, stats }) }
    }
}

impl<K: Clone + Eq + Hash, P> ProgramCache<K, P> {
    /// The program for `key`, compiled now if need be.
    ///
    /// A compile that fails or panics leaves no program behind, so the next call tries again.
    pub fn get_or_compile<E>(
        &self,
        key: &K,
        compile: impl FnOnce() -> Result<P, E>,
    ) -> Result<Arc<P>, E> {
        let turn = {
            let mut state = lock(&self.state);
            if let Some(program) = state.hit(key) {
                return Ok(program);
            }
            Arc::clone(state.turns.entry(key.clone()).or_default())
        };
        let _turn = lock(&turn);
        if let Some(program) = lock(&self.state).hit(key) {
            return Ok(program);
        }

        let start = Instant::now();
        let compiled = compile();
        let mut state = lock(&self.state);
        // Threads that wait for this turn will each try again, and the last of them removes it.
        if compiled.is_ok() || Arc::strong_count(&turn) == 2 {
            state.turns.remove(key);
        }
        let program = Arc::new(compiled?);
        state.stats.misses += 1;
        state.stats.compile_time += start.elapsed();
        let now = state.stats.hits + state.stats.misses;
        state.programs.insert(key.clone(), (Arc::clone(&program), now));
        state.drop_idle();
        Ok(program)
    }

    /// Removes the programs that nothing else holds, and gives them.
    pub fn take_idle(&self) -> HashMap<K, P> {
        let mut state = lock(&self.state);
        let idle = state.programs.extract_if(|_, (program, _)| Arc::strong_count(program) == 1);
        idle.filter_map(|(key, (program, _))| Some((key, Arc::into_inner(program)?))).collect()
    }

    /// The keys of the programs compiled so far, in no particular order.
    pub fn keys(&self) -> Vec<K> {
        lock(&self.state).programs.keys().cloned().collect()
    }

    /// Hits, misses and compile time so far.
    pub fn stats(&self) -> CacheStats {
        lock(&self.state).stats
    }
}

impl<K: Eq + Hash, P> State<K, P> {
    fn hit(&mut self, key: &K) -> Option<Arc<P>> {
        let (program, last_used) = self.programs.get_mut(key)?;
        self.stats.hits += 1;
        *last_used = self.stats.hits + self.stats.misses;
        Some(Arc::clone(program))
    }

    /// Drops the older half of the idle programs, once there may be too many.
    fn drop_idle(&mut self) {
        if self.programs.len() <= self.held + MAX_IDLE {
            return;
        }
        let is_idle = |program: &Arc<P>| Arc::strong_count(program) == 1;
        let idle = self.programs.values().filter(|(program, _)| is_idle(program));
        let mut uses = Vec::from_iter(idle.map(|&(_, last_used)| last_used));
        self.held = self.programs.len() - uses.len();
        uses.sort_unstable();
        let oldest_kept = uses.len().checked_sub(MAX_IDLE / 2).map_or(0, |index| uses[index]);
        self.programs.retain(|_, (program, used)| *used >= oldest_kept || !is_idle(program));
    }
}

/// A panic in a compiler leaves the guarded state whole, so poison is ignored.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

#[cfg(test)]
mod tests {
    use std::{
        sync::{Barrier, atomic::*},
        thread,
    };

    use super::*;

    #[test]
    fn racing_threads_compile_a_key_once() {
        let cache = ProgramCache::default();
        let (compiles, start) = (AtomicU32::new(0), Barrier::new(8));
        let compile = || {
            thread::sleep(Duration::from_millis(20));
            Ok::<_, ()>(compiles.fetch_add(1, Ordering::Relaxed))
        };
        thread::scope(|scope| {
            for _ in 0..8 {
                scope.spawn(|| {
                    start.wait();
                    assert_eq!(*cache.get_or_compile(&"key", compile).unwrap(), 0);
                });
            }
        });
        assert_eq!((cache.stats().hits, cache.stats().misses), (7, 1));
    }

    #[test]
    fn a_key_compiles_after_a_failure_and_after_a_panic() {
        let cache = ProgramCache::<u8, u8>::default();
        assert_eq!(cache.get_or_compile(&0, || Err("no")), Err("no"));
        let panics = || cache.get_or_compile::<()>(&0, || panic!("a compiler's bug"));
        assert!(std::panic::catch_unwind(panics).is_err());
        assert_eq!(cache.get_or_compile::<()>(&0, || Ok(7)), Ok(Arc::new(7)));
        assert_eq!((cache.stats().misses, cache.keys()), (1, vec![0]));
    }

    #[test]
    fn idle_programs_are_bounded_and_held_ones_stay() {
        let cache = ProgramCache::default();
        let get = |key: usize| cache.get_or_compile::<()>(&key, || Ok(key)).unwrap();
        let held = get(0);
        (1..10 * MAX_IDLE).for_each(|key| drop((get(key), get(1))));
        let keys = cache.keys();
        assert!(keys.len() <= MAX_IDLE + 3 && keys.contains(&held));
        assert_eq!(cache.stats().misses, 10 * MAX_IDLE as u64);
    }

    #[test]
    fn one_keys_compile_does_not_block_another() {
        let cache = ProgramCache::<u8, u8>::default();
        let outer = cache.get_or_compile::<()>(&0, || Ok(*cache.get_or_compile(&1, || Ok(5))?));
        assert_eq!(outer, Ok(Arc::new(5)));
    }
}
