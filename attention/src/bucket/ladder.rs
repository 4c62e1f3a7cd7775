//! Sizes along one axis of a bucket. The three formulas give the same values as vllm-gaudi's.

use std::{iter::successors, str::FromStr};

use super::MAX_BUCKETS;
use crate::{
    Error, Result,
    error::{bail, ensure},
    limits::{MAX_KEYS, MAX_SEQS, check_range},
};

/// The most keys that a batch can have. It is exact in an `f64`, and can be doubled.
pub(super) const MAX_VALUE: usize = {
    let keys = MAX_SEQS.saturating_mul(MAX_KEYS);
    if keys < usize::MAX / 2 { keys } else { usize::MAX / 2 }
};

/// The most steps that the padding-aware formula is allowed to walk.
const MAX_STEPS: usize = 1 << 24;

/// Rising sizes along one axis: sequences, tokens or keys.
///
/// It parses from `linear:MIN,STEP,MAX`, `exponential:MIN,STEP,MAX,LIMIT` and
/// `padding-aware:MIN,STEP,MAX,PAD_MAX,PAD_PERCENT`.
///
/// ```
/// let ladder: heedful::bucket::Ladder = "exponential:100,64,1000,4".parse()?;
/// assert_eq!(ladder.values(), [128, 256, 512, 1000]);
/// assert_eq!(ladder.round_up(300), Some(512));
/// # Ok::<(), heedful::Error>(())
/// ```
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Ladder {
    values: Vec<usize>,
}

impl Ladder {
    /// These values, sorted and without repeats.
    pub fn new(values: impl IntoIterator<Item = usize>) -> Result<Self> {
        let mut values: Vec<_> = values.into_iter().take(MAX_BUCKETS + 1).collect();
        ensure!(
            values.len() <= MAX_BUCKETS,
            "the ladder has more than {MAX_BUCKETS} values, which is the limit: take larger steps"
        );
        values.sort_unstable();
        values.dedup();
        check_range("a ladder's value", values.last().copied().unwrap_or(0), 0..=MAX_VALUE)?;
        Ok(Self { values })
    }

    /// Doubles from `min` until it reaches `step`, then takes each multiple of `step`.
    ///
    /// It misses a `max` that is no such value. A [`BucketSet`](super::BucketSet) makes up for that.
    pub fn linear(min: usize, step: usize, max: usize) -> Result<Self> {
        check_bounds(min, step, max)?;
        let lowest = if min == 0 { step } else { min };
        let doubled = successors(Some(lowest), |value| value.checked_mul(2));
        let ramp = doubled.take_while(|&value| value < step && value <= max);
        let multiples = (lowest.div_ceil(step)..=max / step).map(|count| count * step);
        Self::new((min == 0).then_some(0).into_iter().chain(ramp).chain(multiples))
    }

    /// `limit` values a constant ratio apart, each rounded up to a multiple of `step`.
    ///
    /// Values that round alike count once, and a `min` of 0 or 1 comes on top of `limit`.
    pub fn exponential(min: usize, step: usize, max: usize, limit: usize) -> Result<Self> {
        check_bounds(min, step, max)?;
        check_range("limit", limit, 1..=MAX_BUCKETS - 1)?;
        if limit == 1 {
            return Self::new([max]);
        }
        let lowest = if min <= 1 { step } else { min } as f64;
        // The order of these operations decides how a value just off a multiple rounds.
        let value = |index: usize| {
            let power = (1.0 / (limit - 1) as f64) * index as f64;
            let exact = lowest * (max as f64 / lowest).powf(power);
            max.min((exact / step as f64).ceil() as usize * step)
        };
        Self::new((0..limit).map(value).chain((min <= 1).then_some(min)))
    }

    /// Doubles from `min` until it passes `step`, then keeps only the steps without which a length
    /// would be padded by more than `pad_max`, or by more than `pad_percent` of its bucket.
    ///
    /// Multiples of `pad_max` are kept too. A `pad_max` of 0 stands for `max`.
    pub fn padding_aware(
        min: usize,
        step: usize,
        max: usize,
        pad_max: usize,
        pad_percent: usize,
    ) -> Result<Self> {
        check_bounds(min, step, max)?;
        check_range("pad_percent", pad_percent, 0..=100)?;
        let steps = (max - min) / step;
        ensure!(
            steps <= MAX_STEPS,
            "there are {steps} steps from min to max, but the limit is {MAX_STEPS}"
        );
        let pad_max = if pad_max == 0 { max } else { pad_max };

        let (mut values, mut current) = (vec![min], min);
        while current <= max && values.len() <= MAX_BUCKETS {
            let last = values[values.len() - 1];
            if current <= step {
                current = (2 * last).max(1);
                values.extend((current <= max).then_some(current));
                continue;
            }
            let next = current + step;
            let gap = next - last - 1;
            let too_wide = gap > pad_max || gap as f64 / next as f64 > pad_percent as f64 / 100.0;
            if current != last && (too_wide || current.is_multiple_of(pad_max)) {
                values.push(current);
            }
            current = next;
        }
        Self::new(values.into_iter().chain([max]))
    }

    /// The values, rising.
    pub fn values(&self) -> &[usize] {
        &self.values
    }

    /// The smallest value that is at least `length`, if there is one.
    pub fn round_up(&self, length: usize) -> Option<usize> {
        self.values.get(self.values.partition_point(|&value| value < length)).copied()
    }

    /// The tokens that rounding `lengths` up adds, over the real ones. A length of 0 needs no bucket.
    pub fn padding(&self, lengths: impl IntoIterator<Item = usize>) -> Result<f64> {
        let (mut real, mut extra) = (0u128, 0u128);
        for length in lengths.into_iter().filter(|&length| length > 0) {
            let Some(rounded) = self.round_up(length) else {
                let top = self.values.last().unwrap_or(&0);
                bail!("a length is {length}, but the ladder ends at {top}");
            };
            real += length as u128;
            extra += (rounded - length) as u128;
        }
        Ok(extra as f64 / real.max(1) as f64)
    }
}

fn check_bounds(min: usize, step: usize, max: usize) -> Result<()> {
    check_range("step", step, 1..=MAX_VALUE)?;
    check_range("max", max, 0..=MAX_VALUE)?;
    ensure!(min <= max, "min is {min}, but must be at most max, which is {max}");
    Ok(())
}

impl FromStr for Ladder {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let (strategy, numbers) = text.split_once(':').unwrap_or((text, ""));
        let number = |word: &str| {
            let message = || format!("{word:?} is not a whole number from 0 to {MAX_VALUE}");
            word.trim().parse().map_err(|_| Error::Invalid(message()))
        };
        let numbers = numbers.split_terminator(',').map(number).collect::<Result<Vec<_>>>()?;
        match (strategy.trim().to_ascii_lowercase().replace('_', "-").as_str(), &numbers[..]) {
            ("linear", &[min, step, max]) => Self::linear(min, step, max),
            ("exponential", &[min, step, max, limit]) => Self::exponential(min, step, max, limit),
            ("padding-aware", &[min, step, max, pad_max, pad_percent]) => {
                Self::padding_aware(min, step, max, pad_max, pad_percent)
            }
            _ => bail!(
                "the ladder is {text:?}, but must be linear:MIN,STEP,MAX, \
                 exponential:MIN,STEP,MAX,LIMIT or padding-aware:MIN,STEP,MAX,PAD_MAX,PAD_PERCENT"
            ),
        }
    }
}
