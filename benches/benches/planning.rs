//! The host's work in each step: planning a batch, choosing its bucket, and grouping prompts.

use std::hint::black_box;

use criterion::{Criterion, criterion_group, criterion_main};
use heedful::{
    Attention, Batch, Bucket, DType, Mask, Result, Runtime, Sequence, Spec,
    bucket::{BucketSet, Ladder},
    prefill::{self, Prompt},
};

const SEQS: usize = 256;
const KEYS: usize = 1024;
const PAGE_SIZE: usize = 16;

fn bucket_set() -> Result<BucketSet> {
    let (tokens, no_context) = (Ladder::linear(128, 128, 2048)?, Ladder::new([0])?);
    BucketSet::builder(Bucket::new(SEQS, 2048, 2048, SEQS * KEYS))
        .decode(&Ladder::linear(1, 32, SEQS)?, &Ladder::exponential(KEYS, KEYS, SEQS * KEYS, 8)?)
        .merged_prefill(&tokens, &no_context)
        .padded_prefill(&Ladder::linear(2, 16, 16)?, &tokens, &no_context)
        .build()
}

fn decodes(criterion: &mut Criterion) {
    let spec = Spec::new(32, 8, 128, DType::BF16).paged(PAGE_SIZE);
    let attention = Attention::new(&Runtime::cpu().unwrap(), spec).unwrap();
    let attention = attention.with_buckets(&bucket_set().unwrap()).unwrap();
    let mut block_table = Vec::from_iter(0..(SEQS * KEYS / PAGE_SIZE) as i32);
    fastrand::Rng::with_seed(0).shuffle(&mut block_table);
    let describe = |batch: &mut Batch| {
        batch.clear();
        for row in black_box(&block_table).chunks(KEYS / PAGE_SIZE) {
            batch.push_paged(Sequence::new(1, KEYS), row.iter().copied());
        }
    };

    let mut batch = Batch::new();
    describe(&mut batch);
    let mut plan = attention.plan(&batch, Mask::causal()).unwrap();
    let mut group = criterion.benchmark_group("256 decodes of 1024 keys");
    group
        .bench_function("new plan", |b| b.iter(|| attention.plan(&batch, Mask::causal()).unwrap()));
    group.bench_function("refill", |b| b.iter(|| plan.refill(black_box(&batch)).unwrap()));
    group.bench_function("build the batch and refill", |b| {
        b.iter(|| {
            describe(&mut batch);
            plan.refill(&batch).unwrap();
        });
    });
}

fn prompts(criterion: &mut Criterion) {
    let (buckets, mut rng) = (bucket_set().unwrap(), fastrand::Rng::with_seed(0));
    let prompts = Vec::from_iter((0..16).map(|_| Prompt::new(rng.usize(1..=256))));
    criterion.bench_function("group 16 prompts", |b| {
        b.iter(|| prefill::group(black_box(&prompts), &buckets).unwrap());
    });
}

criterion_group!(benches, decodes, prompts);
criterion_main!(benches);
