//! What is kept between nodes: programs, plans and memory, for each size of team.

use std::sync::{Mutex, PoisonError};

use heedful::{Cpu, PlanCache, Result, Runtime};

use crate::team::Lent;

pub struct Engine {
    threads: usize,
    /// A plan is found by its whole batch, so a mask that has changed never meets an old one.
    pub plans: PlanCache<Cpu>,
    /// Room for a bias. Fresh pages would cost as much as the attention.
    pub spare_bias: Mutex<Vec<f32>>,
}

impl Engine {
    /// The engine that all teams of this size share. It starts no threads.
    pub fn of(threads: usize) -> Result<&'static Self> {
        static ENGINES: Mutex<Vec<&Engine>> = Mutex::new(Vec::new());
        let mut engines = ENGINES.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(engine) = engines.iter().find(|engine| engine.threads == threads) {
            return Ok(engine);
        }
        let plans = PlanCache::new(&Runtime::new(Cpu::builder().executor(Lent(threads)).build()?));
        let engine = Box::leak(Box::new(Self { threads, plans, spare_bias: Mutex::default() }));
        engines.push(engine);
        Ok(engine)
    }

    pub fn runtime(&self) -> &Runtime<Cpu> {
        self.plans.runtime()
    }
}
