//! Criterion benchmarks of the CPU kernels: the cost of each option.

use std::cell::LazyCell;

use criterion::{Criterion, SamplingMode, Throughput, criterion_group, criterion_main};
use heedful::{DType, Mask, Runtime, Spec};
use heedful_benches::speed::Workload;

/// Times a step with each option, once it has been found right.
fn options(criterion: &mut Criterion) {
    let runtime = Runtime::cpu().unwrap();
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
    for (name, layers, seqs) in [("prefill", 1, &[[768, 768]][..]), ("decode", 4, &[[1, 2048]; 4])]
    {
        let mut group = criterion.benchmark_group(name);
        group.sample_size(10).sampling_mode(SamplingMode::Flat);
        for (name, spec) in specs {
            let workload = Workload::new(name, spec, Mask::causal(), layers, seqs).unwrap();
            // Made on first use, so that a filter also skips the allocation.
            let mut step = LazyCell::new(|| {
                let mut step = workload.load(&runtime).unwrap();
                step.run().unwrap();
                step.verify().unwrap();
                step
            });
            group.throughput(Throughput::Elements(workload.operations() * layers as u64));
            group.bench_function(name, |bencher| {
                let step = &mut *step;
                bencher.iter(|| step.run().unwrap());
            });
        }
    }
}

criterion_group!(kernels, options);
criterion_main!(kernels);
