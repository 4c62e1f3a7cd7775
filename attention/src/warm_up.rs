//! Compiling every program before serving starts, and explaining one that is needed later.

use std::{collections::BTreeSet, fmt};

use heedful_kernels::{KernelKey, Operation};

use crate::{Backend, Bucket, Result, Runtime, Spec, bucket::BucketSet, limits::check_spec};

/// What happens when a plan needs a new program after [`Runtime::warm_up`].
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum LateCompile {
    /// Planning fails with [`Error::CompileAfterWarmUp`](crate::Error::CompileAfterWarmUp).
    #[default]
    Error,
    /// The program is compiled, and a warning is logged through `tracing`.
    Warn,
}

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

    /// Whether an accelerator must first get small known cases right, for each spec.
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
    /// Plan through [`Attention::with_buckets`](crate::Attention::with_buckets), and nothing
    /// compiles again. A warm-up that fails may be tried again, and a later one may add more.
    pub fn warm_up(
        &self,
        specs: impl IntoIterator<Item = Spec>,
        buckets: &BucketSet,
        mut options: WarmUp<'_>,
    ) -> Result<()> {
        let specs = BTreeSet::from_iter(specs);
        // All the keys come first, so that what is unsupported is refused before the slow part.
        let mut keys = BTreeSet::new();
        for spec in &specs {
            check_spec(spec)?;
            for (operation, bucket) in options.requests(spec, buckets) {
                keys.extend(self.keys(operation, spec, &bucket)?);
            }
        }
        if options.self_check {
            specs.iter().try_for_each(|spec| crate::self_check::run(self, spec))?;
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

/// Says how `key` differs from the most similar of the keys that have been compiled.
pub(crate) fn explain_new_key(key: &KernelKey, mut compiled: Vec<KernelKey>) -> String {
    compiled.retain(|other| other.role == key.role);
    // Largest first, so that of buckets that differ alike, the one nearest an overflow is shown.
    compiled.sort_unstable_by(|a, b| b.cmp(a));
    let nearest = compiled.iter().map(|other| (other.spec != key.spec, differences(key, other)));
    let new = match nearest.min_by_key(|(other_spec, parts)| (*other_spec, parts.len())) {
        Some((_, parts)) => parts.join(", "),
        None => format!("role is {:?}, which nothing was compiled for", key.role),
    };
    format!("a {:?} program was needed after warm-up. New in its key: {new}", key.role)
}

fn differences(new: &KernelKey, old: &KernelKey) -> Vec<String> {
    let mut parts = Vec::new();
    macro_rules! compare {
        ($($($field:ident).+),+) => {$(
            let (is, was) = (new.$($field).+, old.$($field).+);
            if is != was {
                let name = [$(stringify!($field)),+].join(".");
                parts.push(format!("{name} is {is:?} (the nearest program has {was:?})"));
            }
        )+};
    }
    compare!(spec.q_heads, spec.kv_heads, spec.head_dim, spec.v_head_dim, spec.page_size);
    compare!(spec.dtype, spec.k_dtype, spec.v_dtype);
    compare!(spec.softcap, spec.sinks, spec.alibi, spec.mask, spec.bias);
    compare!(spec.k_format, spec.v_format, spec.key_ranges, spec.key_lists, spec.invariant);
    compare!(bucket.seqs, bucket.tokens, bucket.query_len, bucket.keys);
    compare!(tile.rows, tile.keys, variant);
    parts
}

#[cfg(test)]
mod tests {
    use heedful_kernels::Role;

    use super::*;
    use crate::DType;

    #[test]
    fn a_new_bucket_is_blamed_on_just_the_axes_that_differ_from_the_nearest() {
        let key = |seqs, keys| {
            let key = KernelKey::new(Role::Decode, Spec::new(4, 4, 64, DType::F16));
            key.with_bucket(Bucket::new(seqs, seqs, 1, keys))
        };
        assert_eq!(
            explain_new_key(&key(8, 4096), vec![key(8, 512), key(8, 1024), key(16, 4096)]),
            "a Decode program was needed after warm-up. New in its key: bucket.keys is 4096 (the \
             nearest program has 1024)"
        );
    }
}
