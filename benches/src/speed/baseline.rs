//! Comparing a run with saved ones, and telling noise from change.

use std::path::Path;

use heedful::{Error, Result, read_text};
use serde::Deserialize;

use super::{FORMAT_VERSION, MAX_FILE_BYTES, Measurement};

/// Two runs of one binary differ by this much even when each is steady, since their memory lies
/// elsewhere and the clock speed drifts.
const LEAST_NOISE: f64 = 0.05;
/// A regression of this size matters to anyone, so noise that could hide one is worth a warning.
const MOST_USEFUL_NOISE: f64 = 0.25;

/// The JSON lines of one or more earlier runs.
#[derive(Debug, Clone)]
pub struct Baseline {
    saved: Vec<Saved>,
}

#[derive(Debug, Clone, Deserialize)]
#[serde(expecting = "an object that `heedful bench --json` printed")]
struct Saved {
    format_version: Option<u32>,
    name: String,
    /// Release 0.1 saved none.
    fingerprint: Option<String>,
    median_ms: f64,
    spread: Option<f64>,
    operations: Option<u64>,
    bytes: Option<u64>,
    machine: Option<String>,
}

/// A measurement beside its baseline.
#[derive(Debug, Clone, Copy, PartialEq)]
#[non_exhaustive]
pub struct Change {
    /// The median of the saved runs' medians.
    pub baseline_ms: f64,
    /// The saved time over the new one, so above 1 is faster.
    pub speedup: f64,
    /// The largest relative difference that counts as noise.
    pub noise: f64,
    /// What the difference amounts to.
    pub verdict: Verdict,
    /// Whether the saved runs say just what their workload was. Those of release 0.1 give only its
    /// name and amount of work, which a softcap or the number of layers does not change.
    pub is_same_for_certain: bool,
}

impl Change {
    /// Whether no difference was found, but the noise could hide one of a quarter.
    pub fn is_too_noisy(&self) -> bool {
        match self.verdict {
            Verdict::Faster | Verdict::Slower => false,
            Verdict::Noise => self.noise > MOST_USEFUL_NOISE,
            Verdict::Unknown => true,
        }
    }
}

/// What a difference from the baseline amounts to.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Verdict {
    /// Faster by more than the noise.
    Faster,
    /// Slower by more than the noise.
    Slower,
    /// Within the noise.
    Noise,
    /// The new run had too few samples to know its noise.
    Unknown,
}

impl Verdict {
    /// One word for it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Faster => "faster",
            Self::Slower => "slower",
            Self::Noise => "noise",
            Self::Unknown => "unknown",
        }
    }
}

impl Baseline {
    /// Reads the output of `heedful bench --json`. Several runs may follow one another.
    pub fn read(path: &Path) -> Result<Self> {
        Self::parse(&read_text(path, MAX_FILE_BYTES)?).map_err(|why| Error::file(path, why))
    }

    fn parse(text: &str) -> std::result::Result<Self, String> {
        let saved: serde_json::Result<Vec<Saved>> = match text.trim_start().starts_with('[') {
            true => serde_json::from_str(text),
            false => serde_json::Deserializer::from_str(text).into_iter().collect(),
        };
        let advice = "save a baseline with `heedful bench --json`";
        let saved = saved.map_err(|error| format!("{error}; {advice}"))?;
        for Saved { format_version, name, median_ms, spread, .. } in &saved {
            if let Some(version) = format_version.filter(|&version| version != FORMAT_VERSION) {
                return Err(format!("format_version is {version}, but must be {FORMAT_VERSION}"));
            }
            if !median_ms.is_normal() || *median_ms < 0.0 {
                return Err(format!("median_ms of {name:?} is {median_ms}, but must be positive"));
            }
            if let Some(spread) = spread.filter(|&spread| spread < 0.0) {
                return Err(format!("spread of {name:?} is {spread}, but must not be negative"));
            }
        }
        if saved.is_empty() {
            return Err(format!("the file holds no measurement; {advice}"));
        }
        Ok(Self { saved })
    }

    /// A machine other than `machine` that some of the runs were made on.
    pub fn other_machine(&self, machine: &str) -> Option<&str> {
        self.saved.iter().filter_map(|saved| saved.machine.as_deref()).find(|&name| name != machine)
    }

    /// Compares with the saved runs of the same name and workload, if there are any.
    ///
    /// The noise is the spread within the new run, plus the larger of the spread within a saved
    /// run and the gap between the saved runs.
    pub fn compare(&self, new: &Measurement) -> Option<Change> {
        let same_work = |saved: &&Saved| {
            saved.name == new.name
                && saved.fingerprint.as_ref().is_none_or(|saved| *saved == new.fingerprint)
                && saved.operations.is_none_or(|operations| operations == new.operations)
                && saved.bytes.is_none_or(|bytes| bytes == new.bytes)
        };
        let mut runs: Vec<_> = self.saved.iter().filter(same_work).collect();
        runs.sort_by(|a, b| a.median_ms.total_cmp(&b.median_ms));
        let between = runs.last()?.median_ms / runs[0].median_ms - 1.0;
        let saved_noise = runs.iter().filter_map(|run| run.spread).fold(between, f64::max);
        let noise = LEAST_NOISE.max(saved_noise + new.timing.spread.unwrap_or(0.0));

        let baseline_ms =
            runs[runs.len() / 2].median_ms.midpoint(runs[(runs.len() - 1) / 2].median_ms);
        let speedup = baseline_ms / new.timing.median_ms;
        let verdict = match new.timing.spread {
            None => Verdict::Unknown,
            Some(_) if speedup > 1.0 + noise => Verdict::Faster,
            Some(_) if speedup.recip() > 1.0 + noise => Verdict::Slower,
            Some(_) => Verdict::Noise,
        };
        let is_same_for_certain = runs.iter().all(|run| run.fingerprint.is_some());
        Some(Change { baseline_ms, speedup, noise, verdict, is_same_for_certain })
    }
}

#[cfg(test)]
mod tests {
    use super::{Verdict::*, *};
    use crate::speed::Timing;

    fn change(saved: &str, median_ms: f64, spread: Option<f64>) -> Option<Change> {
        Baseline::parse(saved).unwrap().compare(&Measurement {
            over_f32: 1.0,
            name: "w".into(),
            fingerprint: "f".into(),
            operations: 8,
            bytes: 4,
            timing: Timing { median_ms, spread, samples: 9 },
            accuracy: Default::default(),
            ratio: None,
        })
    }

    fn verdict(saved: &str, median_ms: f64, spread: Option<f64>) -> Option<Verdict> {
        change(saved, median_ms, spread).map(|change| change.verdict)
    }

    const STEADY: &str = r#"{"name": "w", "median_ms": 10, "spread": 0.01}"#;

    #[test]
    fn a_difference_counts_only_beyond_both_runs_spread() {
        assert_eq!(verdict(STEADY, 10.4, Some(0.0)), Some(Noise));
        assert_eq!(verdict(STEADY, 11.0, Some(0.02)), Some(Slower));
        assert_eq!(verdict(STEADY, 11.0, Some(0.12)), Some(Noise));
        assert_eq!(verdict(STEADY, 9.0, Some(0.02)), Some(Faster));
        assert_eq!(verdict(STEADY, 20.0, None), Some(Unknown));
    }

    #[test]
    fn saved_runs_that_disagree_widen_the_noise() {
        let two = format!("{STEADY}\n{}", STEADY.replace("10", "13"));
        assert_eq!(verdict(&two, 14.0, Some(0.01)), Some(Noise));
        assert_eq!(verdict(&two, 16.0, Some(0.01)), Some(Slower));
        let is_too_noisy = |saved, ms| change(saved, ms, Some(0.01)).unwrap().is_too_noisy();
        assert!(
            is_too_noisy(&two, 14.0) && !is_too_noisy(&two, 16.0) && !is_too_noisy(STEADY, 10.0)
        );
    }

    #[test]
    fn other_work_under_the_same_name_is_not_compared() {
        for field in [r#""operations": 9"#, r#""fingerprint": "g""#] {
            let other = format!(r#"{{"name": "w", "median_ms": 10, {field}}}"#);
            assert_eq!(verdict(&other, 1.0, Some(0.0)), None);
        }
    }

    #[test]
    fn a_file_that_is_no_saved_run_is_refused() {
        let newer = r#"{"format_version": 2, "name": "w", "median_ms": 1}"#;
        for text in ["", "[]", "workload  ms", r#"{"name": "w", "median_ms": 0}"#, newer] {
            assert!(Baseline::parse(text).is_err(), "{text}");
        }
    }
}
