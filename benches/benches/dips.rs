//! Finds shapes that the CPU kernels serve badly, by timing series of steps in which one size grows.
//!
//! Arguments choose the series whose names hold them. `HEEDFUL_SIMD` chooses the SIMD level.

use std::{env, time::Duration};

use heedful::{Cpu, DType, Mask, Result, Runtime, Spec};
use heedful_benches::speed::{Measurement, Workload, measure_in_turns};

const TIME_FOR_EACH: Duration = Duration::from_millis(60);
/// A step may take this much longer than a larger one, for noise.
const MOST_TIME: f64 = 1.1;
/// A step's rate may fall to this share of the rate before it, as when it spills into one more tile.
const LEAST_RATE: f64 = 0.7;

/// Steps in order of growing work, or of equal work.
struct Series {
    name: &'static str,
    sizes: &'static [usize],
    step: fn(usize) -> Shape,
}

/// A layer, and `[new tokens, keys]` for each sequence.
type Shape = (Spec, Mask, Vec<[usize; 2]>);

const ROWS: &[usize] = &[1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 12, 14, 15, 16, 17, 24, 32];
const HEAD_SIZES: &[usize] = &[32, 40, 48, 64, 72, 80, 96, 100, 104, 120, 128, 160, 256];

const SERIES: &[Series] = &[
    Series { name: "new tokens, groups of 1", sizes: ROWS, step: |n| cached(1, 128, &[[n, 4096]]) },
    Series { name: "new tokens, groups of 4", sizes: ROWS, step: |n| cached(4, 128, &[[n, 4096]]) },
    Series { name: "group size", sizes: ROWS, step: |n| cached(n, 128, &[[1, 4096]]) },
    Series { name: "head size, decode", sizes: HEAD_SIZES, step: |n| cached(4, n, &[[1, 4096]]) },
    Series { name: "head size, encoder", sizes: HEAD_SIZES, step: |n| plain(n, &[[256, 256]; 2]) },
    Series {
        name: "page size",
        sizes: &[256, 64, 16, 8, 4, 2, 1],
        step: |n| (layer(4, 128).paged(n), Mask::causal(), vec![[1, 4096]]),
    },
    Series {
        name: "keys of a decode",
        sizes: &[64, 128, 255, 256, 257, 511, 512, 513, 1023, 1025, 2048, 4097],
        step: |n| cached(4, 128, &[[1, n]]),
    },
    Series {
        name: "keys of 4,096 queries",
        sizes: &[1, 2, 4, 8, 16, 17, 32, 64, 77],
        step: |n| plain(64, &[[4096, n]]),
    },
    Series {
        name: "prompt length",
        sizes: &[8, 15, 16, 17, 32, 33, 64, 65, 128, 129, 256, 257, 512],
        step: |n| cached(4, 128, &[[n, n]]),
    },
    Series {
        name: "batch size",
        sizes: &[1, 2, 3, 4, 5, 8, 9, 16],
        step: |n| cached(4, 128, &vec![[1, 512]; n]),
    },
];

fn layer(group_size: usize, head_dim: usize) -> Spec {
    Spec::new(8 * group_size, 8, head_dim, DType::F16)
}

fn cached(group_size: usize, head_dim: usize, seqs: &[[usize; 2]]) -> Shape {
    (layer(group_size, head_dim).paged(16), Mask::causal(), seqs.into())
}

fn plain(head_dim: usize, seqs: &[[usize; 2]]) -> Shape {
    (Spec::new(12, 12, head_dim, DType::F32), Mask::full(), seqs.into())
}

fn measure(runtime: &Runtime<Cpu>, series: &Series) -> Result<Vec<Measurement>> {
    let workload = |&size: &usize| {
        let (spec, mask, seqs) = (series.step)(size);
        Workload::new(&size.to_string(), spec, mask, 1, &seqs)
    };
    let workloads = series.sizes.iter().map(workload).collect::<Result<Vec<_>>>()?;
    measure_in_turns(runtime, &workloads, TIME_FOR_EACH).into_iter().collect()
}

/// What is wrong with the step at `index`, if anything.
fn dip(steps: &[Measurement], index: usize) -> Option<String> {
    let (step, time) = (&steps[index], |step: &Measurement| step.timing.median_ms);
    let larger = steps[index + 1..].iter().filter(|other| other.operations > step.operations);
    let quickest = larger.min_by(|a, b| time(a).total_cmp(&time(b)));
    if let Some(larger) = quickest.filter(|larger| time(step) > MOST_TIME * time(larger)) {
        return Some(format!("{:.2} times the time of {}", time(step) / time(larger), larger.name));
    }
    // Equal work is held against its first form, since a slow decline would add up unseen.
    let before = &steps[if steps[0].operations == step.operations { 0 } else { index - 1 }];
    let share = step.gflops() / before.gflops();
    (share < LEAST_RATE).then(|| format!("{share:.2} of the rate of {}", before.name))
}

fn main() -> Result<()> {
    let wanted = Vec::from_iter(env::args().skip(1).filter(|word| !word.starts_with('-')));
    let is_wanted = |series: &&Series| {
        wanted.is_empty() || wanted.iter().any(|word| series.name.contains(word))
    };
    let (runtime, mut dips) = (Runtime::cpu()?, 0);
    for series in SERIES.iter().filter(is_wanted) {
        let steps = measure(&runtime, series)?;
        println!("{:>23}  {:>8}  {:>7}", series.name, "ms", "GFLOP/s");
        for (index, step) in steps.iter().enumerate() {
            let dip = dip(&steps, index).map(|why| format!("  dip: {why}"));
            dips += usize::from(dip.is_some());
            let (ms, rate) = (step.timing.median_ms, step.gflops());
            println!("{:>23}  {ms:>8.3}  {rate:>7.1}{}", step.name, dip.unwrap_or_default());
        }
        println!();
    }
    println!("dips: {dips}");
    Ok(())
}
