//! Repeating pieces of work in turn, and summing up how long it took.

use std::time::Duration;

use heedful::Result;

use crate::time;

/// Fewer samples than this say nothing about noise.
const MIN_SAMPLES: usize = 3;
const MAX_SAMPLES: usize = 1 << 20;
/// Not even [`MIN_SAMPLES`] are worth a longer wait on a very slow device.
const PATIENCE: Duration = Duration::from_secs(5);

/// The times of some repeats.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Timing {
    /// The median, in milliseconds.
    pub median_ms: f64,
    /// The 10th percentile. Other work on the machine only ever adds time, so this is the steadier.
    pub low_ms: f64,
    /// Half the distance from the 10th to the 90th percentile, over the median. It is unknown if
    /// there are fewer than three samples.
    pub spread: Option<f64>,
    /// How many repeats were timed.
    pub samples: usize,
}

/// The speed of one piece of work over that of another, with which it took turns.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Ratio {
    /// The median over the turns of the other's time over its own, so above 1 is faster.
    pub median: f64,
    /// The spread of those ratios, as in a [`Timing`].
    pub spread: Option<f64>,
}

/// Runs `work(0)`, `work(1)` and so on in turn, for about `budget` each, and gives each one's times.
///
/// `warm_ups` is how long their first runs took, which on a very slow device have to serve as the
/// only samples.
pub(super) fn take_turns(
    mut work: impl FnMut(usize) -> Result<()>,
    warm_ups: &[Duration],
    budget: Duration,
) -> Result<Vec<Vec<Duration>>> {
    let [budget, patience] =
        [budget, PATIENCE].map(|each| each.saturating_mul(warm_ups.len() as u32));
    if warm_ups.iter().sum::<Duration>() > patience.max(budget) {
        return Ok(warm_ups.iter().map(|&warm_up| vec![warm_up]).collect());
    }
    let (mut samples, mut rounds, mut spent) =
        (vec![Vec::new(); warm_ups.len()], 0, Duration::ZERO);
    while rounds < MAX_SAMPLES && (spent < budget || rounds < MIN_SAMPLES && spent < patience) {
        for (index, samples) in samples.iter_mut().enumerate() {
            samples.push(time(|| work(index))?);
            spent += samples[rounds];
        }
        rounds += 1;
    }
    Ok(samples)
}

impl Timing {
    pub(super) fn of(mut samples: Vec<f64>) -> Self {
        samples.sort_by(f64::total_cmp);
        let [low_ms, median_ms, high_ms] = [0.1, 0.5, 0.9].map(|share: f64| {
            let place = share * (samples.len() - 1) as f64;
            let [low, high] = [place.floor(), place.ceil()].map(|i| samples[i as usize]);
            low + (high - low) * place.fract()
        });
        let spread = (samples.len() >= MIN_SAMPLES).then(|| (high_ms - low_ms) / 2.0 / median_ms);
        Self { median_ms, low_ms, spread, samples: samples.len() }
    }
}

impl Ratio {
    /// Compares turn with turn, so that a change in the machine's load falls on both alike.
    pub(super) fn of(own: &[f64], other: &[f64]) -> Self {
        let ratios = Timing::of(own.iter().zip(other).map(|(own, other)| other / own).collect());
        Self { median: ratios.median_ms, spread: ratios.spread }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_stall_moves_neither_the_median_nor_the_spread() {
        let samples = [9, 10, 10, 10, 10, 10, 10, 10, 11, 12, 900].map(f64::from);
        let timing = Timing::of(samples.into());
        assert!((timing.median_ms - 10.0).abs() < 1e-9);
        assert!((timing.spread.unwrap() - 0.1).abs() < 1e-9);
    }

    #[test]
    fn a_load_that_falls_on_both_does_not_move_their_ratio() {
        let ratio = Ratio::of(&[1.0, 4.0, 9.0], &[2.0, 8.0, 18.0]);
        assert_eq!(ratio, Ratio { median: 2.0, spread: Some(0.0) });
    }

    #[test]
    fn pieces_of_work_alternate() {
        let mut order = Vec::new();
        let work = |index| {
            order.push(index);
            Ok(())
        };
        take_turns(work, &[Duration::ZERO; 2], Duration::ZERO).unwrap();
        assert_eq!(order, [0, 1, 0, 1, 0, 1]);
    }

    #[test]
    fn a_very_slow_device_runs_only_once() {
        let slow = Duration::from_secs(60);
        let samples = take_turns(|_| unreachable!(), &[slow], Duration::from_secs(1));
        assert_eq!(samples, Ok(vec![vec![slow]]));
    }
}
