//! The two limits of a device: how fast it multiplies and adds, and how fast it reads memory.

use std::{
    any::Any,
    hint::black_box,
    sync::Barrier,
    thread,
    time::{Duration, Instant},
};

use heedful::{
    AnySpec, Cpu, Device, Result,
    backend::cpu_ceilings::{self, fma_chains, read_all},
    dynamic::AnyDevice,
};

use super::{Workload, host_memory};

/// A busy machine only ever lowers a rate, so the best of several tries is the ceiling.
const TRIES: usize = 7;
const FMA_TIME: Duration = Duration::from_millis(30);
const FMA_STEPS: u64 = 100_000;
/// The buffer must dwarf the last-level cache, which grows with the cores.
const MIN_READ_BYTES: usize = 512 << 20;
const READ_BYTES_PER_THREAD: usize = 64 << 20;

/// The highest rates that any kernel could reach.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Ceilings {
    /// Billions of f32 operations a second, a fused multiply-add being two.
    pub gflops: f64,
    /// Billions of bytes read from main memory a second.
    pub gbytes_per_s: f64,
}

impl Ceilings {
    /// Measures the CPU, on its threads and at its SIMD level.
    ///
    /// Other devices give `None`: we could probe them only with our own attention kernels, and a
    /// kernel compared with itself would always look good.
    pub fn measure<D: Device>(device: &D) -> Result<Option<Self>> {
        let Some(cpu) = as_cpu(device) else { return Ok(None) };
        let simd = cpu.limits().simd;
        let cores = thread::available_parallelism().map_or(usize::MAX, usize::from);
        let threads = cpu.limits().threads.min(cores);
        let gflops = best_rate(threads, |_| {
            let (start, mut operations) = (Instant::now(), 0);
            while start.elapsed() < FMA_TIME {
                operations += fma_chains(simd, black_box(FMA_STEPS));
            }
            operations
        });

        let spare = host_memory::available_bytes().map_or(usize::MAX, |bytes| bytes as usize / 2);
        let bytes = MIN_READ_BYTES.max(threads * READ_BYTES_PER_THREAD).min(spare);
        let share = (bytes / threads).next_multiple_of(1 << 20);
        let mut buffer = cpu.alloc(share * threads)?;
        // Untouched pages are all one page of zeros, which would be read from the cache.
        thread::scope(|scope| {
            for part in buffer.chunks_mut(share) {
                scope.spawn(|| part.fill(0x3c));
            }
        });
        let gbytes_per_s = best_rate(threads, |thread| {
            black_box(read_all(simd, &buffer[thread * share..][..share]));
            share as u64
        });
        Ok(Some(Self { gflops, gbytes_per_s }))
    }
}

/// How many times the f32 ceiling `workload` could reach, in the format that multiplies it.
pub(super) fn over_f32<D: Device>(device: &D, workload: &Workload) -> f64 {
    let (Some(cpu), AnySpec::Attention(spec)) = (as_cpu(device), workload.spec()) else {
        return 1.0;
    };
    cpu_ceilings::over_f32(cpu.limits(), &spec, workload.shape().query_len)
}

fn as_cpu(device: &dyn Any) -> Option<&Cpu> {
    device.downcast_ref().or_else(|| device.downcast_ref::<AnyDevice>()?.downcast_ref())
}

/// Runs `probe` on all threads at once, and gives the units that it counts in billions a second.
fn best_rate(threads: usize, probe: impl Fn(usize) -> u64 + Sync) -> f64 {
    let (epoch, ready) = (Instant::now(), Barrier::new(threads));
    let timed = |thread| {
        ready.wait();
        let start = epoch.elapsed();
        let units = probe(thread);
        (start, epoch.elapsed(), units)
    };
    let one_try = |_| {
        let (start, end, units) = thread::scope(|scope| {
            let running: Vec<_> = (0..threads).map(|i| scope.spawn(move || timed(i))).collect();
            let finished = running.into_iter().map(|run| run.join().expect("probes do not panic"));
            finished.fold((Duration::MAX, Duration::ZERO, 0), |all, one| {
                (all.0.min(one.0), all.1.max(one.1), all.2 + one.2)
            })
        });
        1e-9 * units as f64 / (end - start).as_secs_f64()
    };
    (0..TRIES).map(one_try).fold(0.0, f64::max)
}
