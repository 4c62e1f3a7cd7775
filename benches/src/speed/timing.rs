//! Repeating a piece of work, and summing up how long it took.

use std::time::{Duration, Instant};

use heedful::Result;

/// Fewer samples than this say nothing about noise.
const MIN_SAMPLES: usize = 3;
const MAX_SAMPLES: usize = 1 << 20;
/// Not even [`MIN_SAMPLES`] are worth a longer wait on a very slow device.
const PATIENCE: Duration = Duration::from_secs(5);

/// The times of some repeats.
#[derive(Debug, Clone, Copy, PartialEq)]
#[non_exhaustive]
pub struct Timing {
    /// The median, in milliseconds.
    pub median_ms: f64,
    /// Half the distance from the 10th to the 90th percentile, over the median. It is unknown if
    /// there are fewer than three samples.
    pub spread: Option<f64>,
    /// How many repeats were timed.
    pub samples: usize,
}

impl Timing {
    /// Repeats `work` for about `budget`. `warm_up` is how long its first run took, which on a very
    /// slow device has to serve as the only sample.
    pub(super) fn of(
        mut work: impl FnMut() -> Result<()>,
        warm_up: Duration,
        budget: Duration,
    ) -> Result<Self> {
        let (mut samples, mut spent) = (Vec::new(), Duration::ZERO);
        if warm_up > PATIENCE.max(budget) {
            return Ok(Self::summarise(vec![warm_up]));
        }
        while samples.len() < MAX_SAMPLES
            && (spent < budget || samples.len() < MIN_SAMPLES && spent < PATIENCE)
        {
            let sample = time(&mut work)?;
            samples.push(sample);
            spent += sample;
        }
        Ok(Self::summarise(samples))
    }

    fn summarise(mut samples: Vec<Duration>) -> Self {
        samples.sort_unstable();
        let percentile = |share: f64| {
            let place = share * (samples.len() - 1) as f64;
            let [low, high] =
                [place.floor(), place.ceil()].map(|i| samples[i as usize].as_secs_f64());
            1e3 * (low + (high - low) * place.fract())
        };
        let median_ms = percentile(0.5);
        let spread = (percentile(0.9) - percentile(0.1)) / 2.0 / median_ms;
        let spread = (samples.len() >= MIN_SAMPLES).then_some(spread);
        Self { median_ms, spread, samples: samples.len() }
    }
}

/// How long one run of `work` takes.
pub(super) fn time(work: impl FnOnce() -> Result<()>) -> Result<Duration> {
    let start = Instant::now();
    work()?;
    Ok(start.elapsed())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_stall_moves_neither_the_median_nor_the_spread() {
        let samples = [9, 10, 10, 10, 10, 10, 10, 10, 11, 12, 900].map(Duration::from_millis);
        let timing = Timing::summarise(samples.into());
        assert!((timing.median_ms - 10.0).abs() < 1e-9);
        assert!((timing.spread.unwrap() - 0.1).abs() < 1e-9);
    }

    #[test]
    fn a_very_slow_device_runs_only_once() {
        let timing = Timing::of(|| unreachable!(), Duration::from_secs(60), Duration::from_secs(1));
        assert_eq!(timing, Ok(Timing { median_ms: 60e3, spread: None, samples: 1 }));
    }
}
