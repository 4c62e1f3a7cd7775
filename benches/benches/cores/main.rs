//! Simulates steps on more cores than the machine has.
//!
//! A step is cut as it would be for so many threads, and each block and serial part is timed on one
//! core. Memory's bandwidth and the time to wake a thread are left out. Arguments choose the steps
//! whose names hold them.

mod simulation;

use std::{env, iter::once, time::Instant};

use heedful::{Cpu, DType, Mask, Result, Runtime, Spec};
use heedful_benches::speed::Workload;
use simulation::{Recorder, Recording};

const THREADS: [usize; 3] = [16, 64, 128];
const RECORDINGS: usize = 5;

/// The layers that share a plan, in a model of 8B.
const LAYERS: u32 = 32;

/// A name, `[query heads, KV heads, head size]`, and `[new tokens, keys]` for each sequence.
type Shape = (&'static str, [usize; 3], &'static [[usize; 2]]);

const STEPS: &[Shape] = &[
    ("prompt of 512", [32, 8, 128], &[[512, 512]]),
    ("prompt of 2,048", [32, 8, 128], &[[2048, 2048]]),
    ("prompt of 2,048, one KV head", [8, 1, 128], &[[2048, 2048]]),
    ("prompt of 2,048, 9 heads of 64", [9, 3, 64], &[[2048, 2048]]),
    ("256 tokens on 4,096 keys", [32, 8, 128], &[[256, 4096]]),
    ("four ragged prompts", [32, 8, 128], &[[374, 374], [879, 879], [91, 91], [242, 242]]),
    ("decode of 8,192", [32, 8, 128], &[[1, 8192]]),
    ("decode of 8,192, 32 KV heads", [32, 32, 128], &[[1, 8192]]),
    ("decode of 8,192, one KV head", [32, 1, 128], &[[1, 8192]]),
    ("16 decodes of 8,192", [32, 8, 128], &[[1, 8192]; 16]),
];

/// One layer of `workload`, cut for `threads`, with its share of the planning.
fn record(workload: &Workload, threads: usize) -> Result<Recording> {
    let recorder = Recorder::new(threads);
    let runtime = Runtime::new(Cpu::builder().executor(recorder.clone()).build()?);
    let mut step = workload.load(&runtime)?;
    let mut take = || -> Result<Recording> {
        let start = Instant::now();
        step.plan()?;
        let planning = start.elapsed() / LAYERS;
        let mut recording = recorder.record(|| step.run_layers())?;
        recording.serial += planning;
        Ok(recording)
    };
    let first = take()?;
    (1..RECORDINGS).try_fold(first, |least, _| Ok(least.least(take()?)))
}

fn main() -> Result<()> {
    let wanted = Vec::from_iter(env::args().skip(1).filter(|word| !word.starts_with('-')));
    let is_wanted =
        |(name, ..): &&Shape| wanted.is_empty() || wanted.iter().any(|word| name.contains(word));
    println!(
        "{:<32} {:>7} {:>6} {:>9} {:>10}  µs, serial and in each launch",
        "step", "threads", "blocks", "work µs", "efficiency"
    );
    for &(name, [q_heads, kv_heads, head_dim], seqs) in STEPS.iter().filter(is_wanted) {
        let spec = Spec::new(q_heads, kv_heads, head_dim, DType::F16).paged(16);
        let workload = Workload::new(name, spec, Mask::causal(), 1, seqs)?;
        let alone = record(&workload, 1)?.work();
        println!("{name:<32} {:>7} {:>6} {:>9}", 1, "", alone.as_micros());
        for threads in THREADS {
            let recording = record(&workload, threads)?;
            let parts = Vec::from_iter(once(recording.serial).chain(recording.launch_times()));
            let efficiency = alone.div_duration_f64(parts.iter().sum()) / threads as f64;
            let parts = parts.iter().map(|part| format!("{:.1}", 1e6 * part.as_secs_f64()));
            println!(
                "{:<32} {threads:>7} {:>6} {:>9} {:>9.0}%  {}",
                "",
                recording.blocks(),
                recording.work().as_micros(),
                100.0 * efficiency,
                Vec::from_iter(parts).join(" + "),
            );
        }
    }
    Ok(())
}
