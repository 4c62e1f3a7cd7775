//! The conformance suite: draws cases, judges a device on them, and shrinks what fails.

mod features;
mod report;
mod shrink;

use std::panic::{AssertUnwindSafe, catch_unwind};

use heedful::{Backend, DType, Error, Result, Runtime, Spec};
use proptest::{
    strategy::{Strategy, ValueTree},
    test_runner::{Config, RngSeed, TestRunner},
};
pub use report::{Failure, Feature, Report, Verdict};

use crate::{Case, Recipe, strategies};

/// A run of the suite. One seed draws the same cases on every device, and a longer run begins
/// with the cases of a shorter one.
#[derive(Debug, Clone)]
#[must_use]
pub struct Suite {
    cases: usize,
    cases_per_spec: usize,
    seed: u64,
    max_failures: usize,
    specs: Vec<Spec>,
}

enum Outcome {
    Passed,
    Unsupported(String),
    Failed(String),
}

impl Default for Suite {
    fn default() -> Self {
        Self { cases: 400, cases_per_spec: 16, seed: 0, max_failures: 3, specs: Vec::new() }
    }
}

impl Suite {
    /// 400 cases from seed 0.
    pub fn new() -> Self {
        Self::default()
    }

    /// Draws this many cases.
    pub fn cases(self, cases: usize) -> Self {
        Self { cases, ..self }
    }

    /// Draws this many cases for each spec, which share programs. The default is 16.
    pub fn cases_per_spec(self, cases: usize) -> Self {
        Self { cases_per_spec: cases.max(1), ..self }
    }

    /// Draws other cases.
    pub fn seed(self, seed: u64) -> Self {
        Self { seed, ..self }
    }

    /// Stops after this many failures, since each takes time to shrink. The default is 3.
    pub fn max_failures(self, failures: usize) -> Self {
        Self { max_failures: failures.max(1), ..self }
    }

    /// Takes turns among just these specs, such as one model's, instead of drawing them.
    pub fn specs(self, specs: impl IntoIterator<Item = Spec>) -> Self {
        Self { specs: specs.into_iter().collect(), ..self }
    }

    /// Judges a device. Its faults, errors and panics are failures in the report, not errors here.
    pub fn run<D: Backend>(&self, runtime: &Runtime<D>) -> Result<Report> {
        self.run_with_progress(runtime, |_| ())
    }

    /// Like [`run`](Self::run), and calls `progress` with the number of cases done after each.
    pub fn run_with_progress<D: Backend>(
        &self,
        runtime: &Runtime<D>,
        mut progress: impl FnMut(usize),
    ) -> Result<Report> {
        self.specs.iter().try_for_each(heedful::limits::check_spec)?;
        let config = Config { rng_seed: RngSeed::Fixed(self.seed), ..Config::default() };
        let (mut runner, mut report) = (TestRunner::new(config), Report::new());
        for (turn, first) in (0..self.cases).step_by(self.cases_per_spec).enumerate() {
            let recipes = strategies::recipes(self.spec_for(turn, &mut runner)?);
            for index in (first..self.cases).take(self.cases_per_spec) {
                let recipe = draw(&recipes, &mut runner)?;
                match judge(&recipe.case()?, runtime) {
                    Outcome::Passed => report.add_pass(&recipe),
                    Outcome::Unsupported(reason) => report.add_refusal(&recipe, reason),
                    Outcome::Failed(why) => {
                        report.add_failure(shrunk(index, recipe, why, runtime)?)
                    }
                }
                progress(index + 1);
                if report.failures.len() >= self.max_failures {
                    return Ok(report);
                }
            }
        }
        Ok(report)
    }

    fn spec_for(&self, turn: usize, runner: &mut TestRunner) -> Result<Spec> {
        if !self.specs.is_empty() {
            return Ok(self.specs[turn % self.specs.len()]);
        }
        opening_specs().get(turn).map_or_else(|| draw(&strategies::specs(), runner), |&s| Ok(s))
    }
}

/// The specs that every run starts with, so that even a short one meets each feature.
fn opening_specs() -> [Spec; 8] {
    use DType::*;
    let mut mixed = Spec::new(3, 1, 5, F32).with_v_head_dim(3).with_kv_dtype(F8E5M2).paged(3);
    mixed.v_dtype = BF16;
    [
        Spec::new(4, 2, 64, F16).paged(16),
        Spec::new(2, 2, 32, F32),
        Spec::new(4, 1, 32, BF16).paged(7).with_sinks(),
        Spec::new(2, 1, 16, F32).with_softcap().with_alibi(),
        Spec::new(2, 2, 24, F16).with_mask().with_bias(),
        Spec::new(4, 2, 32, F16).with_kv_dtype(F8E4M3).paged(32),
        mixed,
        Spec::new(4, 1, 576, BF16).with_v_head_dim(512).paged(16),
    ]
}

fn draw<S: Strategy>(strategy: &S, runner: &mut TestRunner) -> Result<S::Value> {
    let tree = strategy.new_tree(runner).map_err(|reason| Error::Invalid(reason.to_string()))?;
    Ok(tree.current())
}

fn judge<D: Backend>(case: &Case, runtime: &Runtime<D>) -> Outcome {
    match catch_unwind(AssertUnwindSafe(|| case.verify(runtime))) {
        Ok(Ok(())) => Outcome::Passed,
        Ok(Err(Error::Unsupported(reason))) => Outcome::Unsupported(reason),
        Ok(Err(error)) => Outcome::Failed(error.to_string()),
        Err(panic) => {
            let text = panic.downcast_ref::<String>().map(String::as_str);
            let text = text.or(panic.downcast_ref::<&str>().copied()).unwrap_or("no message");
            Outcome::Failed(format!("the device panicked: {text}"))
        }
    }
}

fn shrunk<D: Backend>(
    index: usize,
    recipe: Recipe,
    mut message: String,
    runtime: &Runtime<D>,
) -> Result<Failure> {
    let recipe = shrink::smallest(recipe, |smaller| {
        let Ok(Outcome::Failed(why)) = smaller.case().map(|case| judge(&case, runtime)) else {
            return false;
        };
        message = why;
        true
    });
    Ok(Failure { index, message, case: recipe.case()?, recipe })
}
