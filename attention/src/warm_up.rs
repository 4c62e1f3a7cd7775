//! Compiling every program before serving starts.

use std::collections::BTreeSet;

use heedful_kernels::{Operation, Role};

use crate::{
    AnySpec, Attention, Backend, Bucket, LateCompile, Result, Runtime,
    bucket::BucketSet,
    operator::Served,
    runtime::{AnyKey, Subject, erased},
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
}

impl Default for WarmUp<'_> {
    fn default() -> Self {
        Self::new()
    }
}

debug_fields!([] WarmUp<'_>: late_compile, self_check, merges);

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
        specs.iter().try_for_each(Served::check)?;
        let subjects =
            Vec::from_iter(specs.into_iter().flat_map(|spec| subjects(spec, options.merges)));
        // What is unsupported is refused before the slow part.
        for &subject in &subjects {
            self.keys_of(subject, buckets.buckets())?;
        }
        let mut keys = BTreeSet::new();
        for subject in subjects {
            if !options.self_check {
                self.settle(subject)?;
            }
            let runtime = vouched(self, subject)?;
            self.settle(subject)?;
            keys.extend(runtime.keys_of(subject, buckets.buckets())?);
        }
        (options.on_progress)(0, keys.len());
        for (key, done) in keys.iter().zip(1..) {
            self.compile_ahead(key)?;
            (options.on_progress)(done, keys.len());
        }
        self.finish_warm_up(options.late_compile);
        Ok(())
    }

    /// The source of each program that a layer needs for a batch of this shape, merges included.
    pub fn sources(&self, spec: AnySpec, shape: &Bucket) -> Result<Vec<(Role, D::Source)>> {
        let (bucket, mut sources) = (Attention::new(self, spec)?.bucket_for(shape)?, Vec::new());
        for subject in subjects(spec, true) {
            for key in self.keys_of(subject, &[bucket])? {
                sources.push((key.role, self.source(&key)?));
            }
        }
        Ok(sources)
    }

    /// Everything that plans of `subject` in these buckets can ask for.
    fn keys_of(&self, subject: Subject, buckets: &[Bucket]) -> Result<Vec<AnyKey>> {
        let mut keys = Vec::new();
        for bucket in buckets {
            if let Subject::Layer(spec) = subject {
                keys.extend(spec.keys(self, bucket)?);
            }
            let (spec, operations) = match subject {
                Subject::Layer(AnySpec::Attention(spec)) if spec.page_size.is_some() => {
                    (spec, &[Operation::AppendKeys, Operation::AppendValues][..])
                }
                Subject::Layer(_) => continue,
                Subject::Merge(spec) => (spec, &[Operation::Merge][..]),
            };
            for &operation in operations {
                keys.extend(erased(self.keys_for_tokens(operation, &spec, bucket.tokens)?));
            }
        }
        Ok(keys)
    }
}

fn subjects(spec: AnySpec, merges: bool) -> Vec<Subject> {
    match spec {
        AnySpec::Attention(attention) if merges => {
            vec![Subject::Layer(spec), Subject::Merge(attention)]
        }
        _ => vec![Subject::Layer(spec)],
    }
}
