//! The bundle's benchmark: each workload's layers as one CUDA graph, as its peer is timed.

use std::{path::Path, time::Instant};

use heedful::{
    Runtime,
    hal::{Device, cuda::Cuda},
};
use heedful_benches::speed::Workload;
use serde_json::{Value, json};

use crate::{Outcome, runtime};

/// The variable that names a file of workloads to time, in place of running tests.
pub const WORKLOADS: &str = "HEEDFUL_CUDA_TIME";

/// `torch_peer.py` has the same two.
const SAMPLES: usize = 7;
const REPLAYS_IN_A_SAMPLE: usize = 3;

/// Prints a line of JSON for each workload. One that fails leaves the others to be timed.
pub fn time_all(path: &Path) -> Outcome {
    let (runtime, mut failures) = (runtime()?, Vec::new());
    for workload in Workload::read_all(path)? {
        match time(&runtime, &workload) {
            Ok(line) => println!("{line}"),
            Err(error) => failures.push(format!("{}: {error}", workload.name)),
        }
    }
    failures.is_empty().then_some(()).ok_or_else(|| failures.join("\n").into())
}

fn time(runtime: &Runtime<Cuda>, workload: &Workload) -> heedful::Result<Value> {
    let (cuda, mut step) = (runtime.device(), workload.load(runtime)?);
    step.plan()?;
    let mut graph = cuda.capture(|| step.run_layers())?;
    let mut layer_ms = || -> heedful::Result<f64> {
        let start = Instant::now();
        for _ in 0..REPLAYS_IN_A_SAMPLE {
            // SAFETY: the plans and the step's tensors outlive the replays, and do not change.
            unsafe { graph.replay() }?;
        }
        cuda.sync()?;
        Ok(1e3 * start.elapsed().as_secs_f64() / (REPLAYS_IN_A_SAMPLE * workload.layers()) as f64)
    };
    // The first warms up.
    layer_ms()?;
    let mut samples = (0..SAMPLES).map(|_| layer_ms()).collect::<Result<Vec<_>, _>>()?;
    // A check may replace the plans and the states, so no replay follows it.
    drop(graph);
    step.verify()?;
    samples.sort_by(f64::total_cmp);
    let median_ms = samples[SAMPLES / 2];
    let rate = |count: u64| 1e-6 * count as f64 / median_ms;
    Ok(json!({
        "name": workload.name,
        "median_ms": median_ms,
        "gflops": rate(workload.operations()),
        "gbytes_per_s": rate(workload.bytes()),
    }))
}
