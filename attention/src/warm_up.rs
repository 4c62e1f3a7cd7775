//! Compiling every program before serving starts.

use std::{collections::BTreeSet, fmt};

use heedful_kernels::{KernelKey, Operation};

use crate::{
    AnySpec, Backend, Bucket, LateCompile, Result, Runtime, Spec,
    bucket::BucketSet,
    limits::check_spec,
    operator::{Kind, kind_of},
    runtime::Subject,
    self_check::vouched,
};

/// The options of [`Runtime::warm_up`].
#[must_use]
pub struct WarmUp<'a> {
    late_compile: LateCompile,
    self_check: bool,
    merges: bool,
    on_progress: Box<dyn FnMut(usize, usize) + 'a>,
}

impl<'a> WarmUp<'a> {
    /// Checks the device, compiles for attention and appends, and makes a later compile an error.
    pub fn new() -> Self {
        let (late_compile, on_progress) = (LateCompile::default(), Box::new(|_, _| ()));
        Self { late_compile, self_check: true, merges: false, on_progress }
    }

    /// Chooses what a compile after the warm-up does.
    pub fn late_compile(self, late_compile: LateCompile) -> Self {
        Self { late_compile, ..self }
    }

    /// Whether an accelerator must first get small known cases right. If not, it is trusted with
    /// these specs from then on.
    pub fn self_check(self, self_check: bool) -> Self {
        Self { self_check, ..self }
    }

    /// Whether to compile for [`Attention::plan_merge`](crate::Attention::plan_merge) too.
    pub fn merges(self, merges: bool) -> Self {
        Self { merges, ..self }
    }

    /// Calls `report(done, total)` before the first compile, and as each program is ready.
    pub fn on_progress(self, report: impl FnMut(usize, usize) + 'a) -> Self {
        Self { on_progress: Box::new(report), ..self }
    }

    /// Everything that an [`Attention`](crate::Attention) with these buckets can ask for.
    fn requests(&self, spec: &Spec, buckets: &BucketSet) -> Vec<(Operation, Bucket)> {
        let mut requests =
            Vec::from_iter(buckets.buckets().iter().map(|&b| (Operation::Attend, b)));
        for &tokens in buckets.token_capacities() {
            let bucket = Bucket::new(0, tokens, 0, 0);
            if spec.page_size.is_some() {
                requests
                    .extend([(Operation::AppendKeys, bucket), (Operation::AppendValues, bucket)]);
            }
            requests.extend(self.merges.then_some((Operation::Merge, bucket)));
        }
        requests
    }
}

impl Default for WarmUp<'_> {
    fn default() -> Self {
        Self::new()
    }
}

impl fmt::Debug for WarmUp<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut options = f.debug_struct("WarmUp");
        options.field("late_compile", &self.late_compile).field("self_check", &self.self_check);
        options.field("merges", &self.merges).finish_non_exhaustive()
    }
}

impl<D: Backend> Runtime<D> {
    /// Compiles every program that layers of these specs need in these buckets.
    ///
    /// Layers with equal specs share programs, so give all of a model's or just the distinct ones.
    /// To mix operators, give each spec as an [`AnySpec`].
    /// Plan through [`Attention::with_buckets`](crate::Attention::with_buckets), and nothing
    /// compiles again. A warm-up that fails may be tried again, and a later one may add more.
    pub fn warm_up(
        &self,
        specs: impl IntoIterator<Item = impl Into<AnySpec>>,
        buckets: &BucketSet,
        mut options: WarmUp<'_>,
    ) -> Result<()> {
        let specs = BTreeSet::from_iter(specs.into_iter().map(Into::into));
        let (mut requests, mut others, mut keys) = (Vec::new(), Vec::new(), BTreeSet::new());
        // What is unsupported is refused before the slow part.
        for any_spec in &specs {
            match kind_of(any_spec) {
                Kind::Attention(spec) => {
                    check_spec(spec)?;
                    for (operation, bucket) in options.requests(spec, buckets) {
                        self.keys(operation, spec, &bucket)?;
                        requests.push((operation, spec, bucket));
                    }
                }
                Kind::Other(operator) => {
                    for bucket in buckets.buckets() {
                        keys.extend(operator.keys(self, bucket)?);
                    }
                    others.push(Subject::Layer(*any_spec));
                }
            }
        }
        let vouched_for_good = |subject| {
            if !options.self_check {
                self.settle(subject)?;
            }
            let runtime = vouched(self, subject)?;
            self.settle(subject).map(|()| runtime)
        };
        others.into_iter().try_for_each(|subject| vouched_for_good(subject).map(drop))?;
        for (operation, spec, bucket) in requests {
            let subject = match operation {
                Operation::Merge => Subject::Merge(*spec),
                _ => Subject::Layer((*spec).into()),
            };
            let needed = vouched_for_good(subject)?.keys(operation, spec, &bucket)?;
            keys.extend(needed.into_iter().map(KernelKey::erased));
        }
        (options.on_progress)(0, keys.len());
        for (key, done) in keys.iter().zip(1..) {
            self.compile_ahead(key)?;
            (options.on_progress)(done, keys.len());
        }
        self.finish_warm_up(options.late_compile);
        Ok(())
    }
}
