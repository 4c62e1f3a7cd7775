//! Criterion benchmarks of the CPU kernels: the cost of each option.

use criterion::{Criterion, SamplingMode, Throughput, criterion_group, criterion_main};
use heedful::{DType, Mask, Runtime, Spec};
use heedful_benches::speed::Workload;

/// Times a step of each workload, once it has been found right.
fn bench_group(criterion: &mut Criterion, name: &str, workloads: Vec<Workload>) {
    let runtime = Runtime::cpu().unwrap();
    let mut group = criterion.benchmark_group(name);
    group.sample_size(10).sampling_mode(SamplingMode::Flat);
    for workload in workloads {
        // Made on first use, so that a filter also skips the allocation.
        let mut step = None;
        let checked_step = || {
            let mut step = workload.load(&runtime).unwrap();
            step.run().unwrap();
            step.verify().unwrap();
            step
        };
        group.throughput(Throughput::Elements(workload.operations() * workload.layers() as u64));
        group.bench_function(workload.name(), |bencher| {
            let step = step.get_or_insert_with(checked_step);
            bencher.iter(|| step.run().unwrap());
        });
    }
    group.finish();
}

fn options(criterion: &mut Criterion) {
    let plain = Spec::new(32, 8, 128, DType::F16).paged(16);
    let specs = [
        ("plain", plain),
        ("softcap", plain.with_softcap()),
        ("sinks", plain.with_sinks()),
        ("alibi", plain.with_alibi()),
        ("mask", plain.with_mask()),
        ("bias", plain.with_bias()),
        ("f8e4m3", plain.with_kv_dtype(DType::F8E4M3)),
        ("f8e5m2", plain.with_kv_dtype(DType::F8E5M2)),
        ("page-size-1", plain.paged(1)),
    ];
    for (group, layers, seqs) in [("prefill", 1, &[[768, 768]][..]), ("decode", 4, &[[1, 2048]; 4])]
    {
        let workload =
            |(name, spec)| Workload::new(name, spec, Mask::causal(), layers, seqs).unwrap();
        bench_group(criterion, group, specs.map(workload).into());
    }
}

criterion_group!(kernels, options);
criterion_main!(kernels);
