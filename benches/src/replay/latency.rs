//! How long requests wait, on a device where each pass takes as long as its price says.

use std::time::Duration;

use heedful::{Result, bucket::BucketSet, prefill::Layout};

use super::{pass, schedule::Schedule};

/// Times, each with how often it came.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Times(Vec<(Duration, usize)>);

/// The waits of a trace that has arrival times.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Latency {
    /// From a request's arrival to the end of the step that gives its first token.
    pub to_first_token: Times,
    /// From each token of a request to its next.
    pub between_tokens: Times,
}

impl Times {
    pub(super) fn add(&mut self, time: Duration, count: usize) {
        self.0.push((time, count));
    }

    pub(super) fn last(&self) -> Option<Duration> {
        self.0.last().map(|&(time, _)| time)
    }

    /// The sum of them all.
    pub fn total(&self) -> Duration {
        self.0.iter().map(|&(time, count)| time.mul_f64(count as f64)).sum()
    }

    /// For each of `percents`, the shortest time that so many are within.
    pub fn percentiles<const N: usize>(&self, percents: [usize; N]) -> [Duration; N] {
        let mut sorted = self.0.clone();
        sorted.sort_unstable();
        let all: usize = sorted.iter().map(|&(_, count)| count).sum();
        percents.map(|percent| {
            let mut left = (all * percent.min(100)).div_ceil(100);
            let within = sorted.iter().find(|&&(_, count)| {
                left = left.saturating_sub(count);
                left == 0
            });
            within.map_or(Duration::ZERO, |&(time, _)| time)
        })
    }
}

impl Latency {
    /// Schedules the trace anew, since padding slows the engine and so changes its steps.
    pub(super) fn of(schedule: &Schedule, set: &BucketSet, layout: Option<Layout>) -> Result<Self> {
        let (mut latency, mut steps) = (Self::default(), schedule.steps());
        let duration = |seconds| Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX);
        while let Some(step) = steps.cut() {
            let passes = pass::split(&step, set, layout)?;
            let seconds = steps.spend(passes.iter().map(|pass| pass.group.cost()).sum());
            let mut later_tokens = step.decodes.len();
            for chunk in step.decodes.iter().chain(&step.prompts) {
                if let Some(wait) = steps.wait_for_first_token(chunk) {
                    latency.to_first_token.add(duration(wait), 1);
                    // A request with no prompt gets its first token from a decode.
                    later_tokens -= usize::from(step.decodes.contains(chunk));
                }
            }
            if later_tokens > 0 {
                latency.between_tokens.add(duration(seconds), later_tokens);
            }
        }
        Ok(latency)
    }
}
