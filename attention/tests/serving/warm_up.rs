//! What compiles before serving, and what happens to a compile after.

use heedful::{
    Attention, Batch, Bucket, Cpu, DType, Error, LateCompile, Mask, Runtime, Sequence, Spec,
    WarmUp, bucket::BucketSet,
};

use crate::{assert_refused, ladder};

fn spec() -> Spec {
    Spec::new(4, 2, 32, DType::F32).paged(16)
}

fn buckets() -> BucketSet {
    let set = BucketSet::builder(Bucket::new(5, 77, 77, 500));
    set.decode(&ladder([2]), &ladder([100])).mixed(&ladder([32]), &ladder([100])).build().unwrap()
}

fn warmed(options: WarmUp<'_>) -> Runtime<Cpu> {
    let runtime = Runtime::cpu().unwrap();
    runtime.warm_up([spec()], &buckets(), options).unwrap();
    runtime
}

fn batch(seqs: usize, query_len: usize) -> Batch {
    let mut batch = Batch::new();
    (0..seqs).for_each(|_| batch.push_paged(Sequence::new(query_len, 80), 0..5));
    batch
}

#[test]
fn nothing_within_the_limits_compiles_after_warm_up() {
    let runtime = warmed(WarmUp::new().merges(true));
    let compiled = runtime.stats().misses;
    let attention = Attention::new(&runtime, spec()).unwrap().with_buckets(&buckets()).unwrap();
    for (seqs, query_len) in [(0, 0), (1, 1), (5, 1), (1, 77), (5, 15), (2, 2)] {
        let plan = attention.plan(&batch(seqs, query_len), Mask::sliding_window(9)).unwrap();
        assert!(buckets().buckets().contains(&plan.bucket()));
        attention.plan_append(&vec![-1; seqs * query_len]).unwrap();
        attention.plan_merge(seqs * query_len).unwrap();
    }
    assert_eq!((runtime.stats().misses, runtime.compiles_after_warm_up()), (compiled, 0));
    assert_refused(attention.plan(&batch(2, 39), Mask::causal()), "78 new tokens");
    assert_refused(attention.plan_append(&[-1; 78]), "78 tokens");
}

#[test]
fn progress_counts_each_program_once_however_many_layers_share_it() {
    let (runtime, mut calls) = (Runtime::cpu().unwrap(), Vec::new());
    let options = WarmUp::new().on_progress(|done, total| calls.push((done, total)));
    runtime.warm_up([spec(); 32], &buckets(), options).unwrap();
    let total = warmed(WarmUp::new()).stats().misses as usize;
    assert!(total > 0);
    assert_eq!(calls, Vec::from_iter((0..=total).map(|done| (done, total))));
}

#[test]
fn a_late_compile_is_an_error_that_names_the_new_part_of_the_key() {
    let runtime = warmed(WarmUp::new());
    let other = spec().with_v_head_dim(48);
    let plan = || {
        Attention::new(&runtime, other)?
            .with_buckets(&buckets())?
            .plan(&batch(1, 9), Mask::causal())
    };
    assert!(matches!(plan(), Err(Error::CompileAfterWarmUp(_))));
    assert_refused(plan(), "spec.v_head_dim is 48 (the nearest program has 32)");
    assert_refused(Attention::new(&runtime, spec()).unwrap().plan_merge(1), "role is Merge");

    runtime.warm_up([other], &buckets(), WarmUp::new()).unwrap();
    assert!(plan().is_ok());
    assert_eq!(runtime.compiles_after_warm_up(), 0);
}

#[test]
fn a_late_compile_may_instead_be_counted_and_logged() {
    let runtime = warmed(WarmUp::new().late_compile(LateCompile::Warn));
    let (compiled, log) = (runtime.stats().misses, tempfile::NamedTempFile::new().unwrap());
    let logger = tracing_subscriber::fmt().with_writer(log.reopen().unwrap()).finish();
    tracing::subscriber::with_default(logger, || {
        Attention::new(&runtime, spec()).unwrap().plan_merge(1).unwrap();
    });
    let log = std::fs::read_to_string(log.path()).unwrap();
    assert!(log.contains("WARN") && log.contains("role is Merge"), "{log}");
    assert_eq!(runtime.compiles_after_warm_up(), runtime.stats().misses - compiled);
}
