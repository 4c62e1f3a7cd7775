//! The conformance suite: draws cases, judges a device on them, and shrinks what fails.

mod draw;
mod features;
mod mixed;
mod real_sizes;
mod report;
mod scope;
mod shrink;

use std::{
    panic::{AssertUnwindSafe, catch_unwind},
    sync::Arc,
};

use heedful::{AnySpec, Backend, Error, Result, Runtime};
use mixed::AnyRecipe;
pub use report::{Failure, Report, Row, Verdict};
use scope::{Choice, Scope};

use crate::{
    AnyCase, Recipe,
    linear::{LinearSpec, operators_of},
};

/// A run of the suite. It draws only what a device [claims](Runtime::features). If it has the
/// operators of [linear attention](crate::linear), one case in eight is of those.
///
/// One seed draws the same cases on all devices that claim the same, and a longer run begins with
/// the cases of a shorter one.
///
/// ```
/// use heedful_conformance::Suite;
///
/// let suite = Suite::new().only("left window").only("decode").waive("strides").cases(4);
/// let report = suite.run(&heedful::Runtime::cpu()?)?;
/// assert!(report.conforms(), "{report}");
/// # Ok::<(), heedful::Error>(())
/// ```
#[derive(Clone)]
#[must_use]
pub struct Suite {
    cases: usize,
    max_failures: usize,
    choice: Choice,
    on_progress: Arc<dyn Fn(usize) + Send + Sync>,
}

impl Default for Suite {
    fn default() -> Self {
        let choice = Choice { cases_per_spec: 16, ..Choice::default() };
        Self { cases: 400, max_failures: 3, choice, on_progress: Arc::new(|_| ()) }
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
    pub fn cases_per_spec(mut self, cases: usize) -> Self {
        self.choice.cases_per_spec = cases.max(1);
        self
    }

    /// Draws other cases.
    pub fn seed(mut self, seed: u64) -> Self {
        self.choice.seed = seed;
        self
    }

    /// Stops after this many failures, since each takes time to shrink. The default is 3.
    pub fn max_failures(self, failures: usize) -> Self {
        Self { max_failures: failures.max(1), ..self }
    }

    /// Takes turns among just these specs, such as one model's, instead of drawing them.
    pub fn specs(mut self, specs: impl IntoIterator<Item = impl Into<AnySpec>>) -> Self {
        (self.choice.specs, self.choice.linear_specs) = Default::default();
        for spec in specs {
            match spec.into() {
                AnySpec::Attention(spec) => self.choice.specs.push(spec),
                AnySpec::DeltaRule(spec) => self.choice.linear_specs.push(LinearSpec::Delta(spec)),
                AnySpec::CausalConv(spec) => self.choice.linear_specs.push(LinearSpec::Conv(spec)),
            }
        }
        self
    }

    /// Keeps to the cases that have this row of the report, such as `"key ranges"` or
    /// `"check: append"`. With several, a case must have them all.
    ///
    /// Letter case and punctuation do not matter in a name.
    pub fn only(mut self, row: &str) -> Self {
        self.choice.only.push(row.into());
        self
    }

    /// Excuses the device from one thing, which the report then shows as waived.
    ///
    /// | Name | The cases then have |
    /// |---|---|
    /// | `strides` | contiguous, aligned tensors, each in its own buffer, and token-major pages |
    /// | `lse` | no `lse` among their outputs |
    /// | `same bits` | none of the checks that compare the bits of two runs |
    /// | any row of the report | none that has the row |
    pub fn waive(mut self, name: &str) -> Self {
        self.choice.waived.push(name.into());
        self
    }

    /// Also draws caches of over 4 GiB, of which only the last pages are ever written.
    pub fn large_offsets(mut self) -> Self {
        self.choice.large_offsets = true;
        self
    }

    /// Calls `report` with the number of cases done, after each.
    pub fn on_progress(self, report: impl Fn(usize) + Send + Sync + 'static) -> Self {
        Self { on_progress: Arc::new(report), ..self }
    }

    /// The recipes that a device which claims `features`, and has only softmax attention, would be judged on.
    ///
    /// Fails on a bad spec, on a name that is unknown, and if no case has all that is asked for.
    pub fn recipes(
        &self,
        features: &[heedful::Feature],
    ) -> Result<impl Iterator<Item = Result<Recipe>> + use<>> {
        let scope = Scope::new(&self.choice, features, Vec::new())?;
        let recipes = mixed::recipes(&self.choice, scope).take(self.cases);
        Ok(recipes.filter_map(|recipe| match recipe {
            Ok(AnyRecipe::Attention(recipe)) => Some(Ok(recipe)),
            other => other.err().map(Err),
        }))
    }

    /// The cases, of every operator, that [`run`](Self::run) would judge this device on.
    pub fn cases_for<D: Backend>(
        &self,
        runtime: &Runtime<D>,
    ) -> Result<impl Iterator<Item = Result<AnyCase>> + use<D>> {
        let recipes = mixed::recipes(&self.choice, self.scope(runtime)?);
        Ok(recipes.take(self.cases).map(|recipe| recipe?.case()))
    }

    fn scope<D: Backend>(&self, runtime: &Runtime<D>) -> Result<Scope> {
        Scope::new(&self.choice, runtime.features(), operators_of(runtime))
    }

    /// Judges a device. Its faults, errors and panics are failures in the report, not errors here.
    ///
    /// Fails where [`recipes`](Self::recipes) does.
    pub fn run<D: Backend>(&self, runtime: &Runtime<D>) -> Result<Report> {
        let scope = self.scope(runtime)?;
        let mut report = Report::new(&scope);
        let recipes = mixed::recipes(&self.choice, scope.clone()).take(self.cases);
        for (index, recipe) in recipes.enumerate() {
            let recipe = recipe?;
            match judge(&recipe.case()?, runtime) {
                Ok(()) => report.add_pass(&recipe),
                Err(Error::Unsupported(reason)) => report.add_refusal(&recipe, reason),
                Err(fault) => report.add_failure(shrunk(index, recipe, fault, &scope, runtime)?),
            }
            (self.on_progress)(index + 1);
            if report.failures.len() >= self.max_failures {
                break;
            }
        }
        Ok(report)
    }
}

fn judge<D: Backend>(case: &AnyCase, runtime: &Runtime<D>) -> Result<()> {
    catch_unwind(AssertUnwindSafe(|| case.verify(runtime))).unwrap_or_else(|panic| {
        let text = panic.downcast_ref::<String>().map(String::as_str);
        let text = text.or(panic.downcast_ref::<&str>().copied()).unwrap_or("no message");
        Err(Error::SelfCheck(format!("the device panicked: {text}")))
    })
}

fn shrunk<D: Backend>(
    index: usize,
    recipe: AnyRecipe,
    mut fault: Error,
    scope: &Scope,
    runtime: &Runtime<D>,
) -> Result<Failure> {
    let recipe = recipe.smallest(|smaller| {
        let case = (!scope.excuses(&smaller.rows())).then(|| smaller.case());
        let error = case.and_then(|case| judge(&case.ok()?, runtime).err());
        let failure = error.filter(|error| !matches!(error, Error::Unsupported(_)));
        failure.map(|failure| fault = failure).is_some()
    });
    Ok(Failure { index, message: fault.to_string(), case: recipe.case()?, recipe })
}
