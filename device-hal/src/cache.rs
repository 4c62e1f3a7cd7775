//! A cache that compiles each program once.

use std::{
    collections::HashMap,
    hash::Hash,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::{Duration, Instant},
};

/// What a [`ProgramCache`] has done so far.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct CacheStats {
    /// Look-ups that found a program.
    pub hits: u64,
    /// Look-ups that compiled one. A failed compile is not counted.
    pub misses: u64,
    /// Time spent in the compiles that succeeded.
    pub compile_time: Duration,
}

/// Programs by key. Threads that race for one key compile it once; other keys do not wait.
#[derive(Debug)]
pub struct ProgramCache<K, P> {
    state: Mutex<State<K, P>>,
}

#[derive(Debug)]
struct State<K, P> {
    programs: HashMap<K, Arc<P>>,
    /// One lock for each key that has been asked for but is not compiled yet.
    turns: HashMap<K, Arc<Mutex<()>>>,
    stats: CacheStats,
}

impl<K, P> Default for ProgramCache<K, P> {
    fn default() -> Self {
        let (programs, turns, stats) = Default::default();
        Self { state: Mutex::new(State { programs, turns, stats }) }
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
        let program = Arc::new(compile()?);
        let mut state = lock(&self.state);
        state.stats.misses += 1;
        state.stats.compile_time += start.elapsed();
        state.programs.insert(key.clone(), Arc::clone(&program));
        state.turns.remove(key);
        Ok(program)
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
        let program = Arc::clone(self.programs.get(key)?);
        self.stats.hits += 1;
        Some(program)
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
    fn one_keys_compile_does_not_block_another() {
        let cache = ProgramCache::<u8, u8>::default();
        let outer = cache.get_or_compile::<()>(&0, || Ok(*cache.get_or_compile(&1, || Ok(5))?));
        assert_eq!(outer, Ok(Arc::new(5)));
    }
}
