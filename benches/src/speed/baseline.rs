//! Comparing a run with saved ones, and telling noise from change.

use std::path::Path;

use heedful::{Error, Result, parse_json, read_text};
use itertools::Itertools;
use serde::Deserialize;

use super::{FORMAT_VERSION, Measurement, Timing};

const MAX_FILE_BYTES: u64 = 64 << 20;
/// Two runs of one binary differ by this much even when each is steady, since their memory lies
/// elsewhere and the clock speed drifts.
const LEAST_NOISE: f64 = 0.05;
/// A regression of this size matters to anyone, so no noise excuses it.
const MOST_NOISE: f64 = 0.25;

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
    /// The 10th percentile over the median. Releases before 0.3 saved none.
    low_share: Option<f64>,
    operations: Option<u64>,
    bytes: Option<u64>,
    machine: Option<String>,
    products: Option<String>,
}

impl Saved {
    /// How far the median is above the 10th percentile, for which the spread can stand in.
    fn noise(&self) -> Option<f64> {
        self.spread.map(|spread| self.low_share.map_or(spread, |share| share.recip() - 1.0))
    }

    fn low_ms(&self) -> f64 {
        let guess = || (1.0 + self.spread.unwrap_or(0.0).min(MOST_NOISE)).recip();
        self.median_ms * self.low_share.unwrap_or_else(guess)
    }
}

/// A measurement beside its baseline.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Change {
    /// The median of the saved runs' medians.
    pub baseline_ms: f64,
    /// The saved time over the new one, so above 1 is faster.
    pub speedup: f64,
    /// The same for their 10th percentiles, by which the verdict goes.
    pub low_speedup: f64,
    /// The largest relative difference that counts as noise.
    pub noise: f64,
    /// What the difference amounts to.
    pub verdict: Verdict,
    /// Whether the saved runs say just what their workload was. Those of release 0.1 give only its
    /// name and amount of work, which a softcap or the number of layers does not change.
    pub is_same_for_certain: bool,
}

/// What a difference from the baseline amounts to.
#[derive(Debug, Clone, Copy, PartialEq, Eq, strum::Display)]
#[strum(serialize_all = "lowercase")]
pub enum Verdict {
    /// Faster by more than the noise.
    Faster,
    /// Slower by more than the noise.
    Slower,
    /// Within the noise.
    Noise,
    /// No difference is plain, but the noise is unknown, or could hide one.
    Unknown,
}

impl Baseline {
    /// Reads the output of `heedful bench --json`. Several runs may follow one another.
    pub fn read(path: &Path) -> Result<Self> {
        Self::parse(&read_text(path, MAX_FILE_BYTES)?).map_err(|why| Error::file(path, why))
    }

    fn parse(text: &str) -> std::result::Result<Self, String> {
        let saved = |row: serde_json::Result<serde_json::Value>| {
            parse_json(&row.map_err(|error| error.to_string())?.to_string())
        };
        let saved: Result<Vec<Saved>, _> = match text.trim_start().starts_with('[') {
            true => parse_json::<Vec<_>>(text)
                .and_then(|rows| rows.into_iter().map(Ok).map(saved).collect()),
            false => serde_json::Deserializer::from_str(text).into_iter().map(saved).collect(),
        };
        let advice = "save a baseline with `heedful bench --json`";
        let saved = saved.map_err(|error| format!("{error}; {advice}"))?;
        for Saved { format_version, name, median_ms, spread, low_share, .. } in &saved {
            if let Some(version) = format_version.filter(|&version| version != FORMAT_VERSION) {
                return Err(format!("format_version is {version}, but must be {FORMAT_VERSION}"));
            }
            if !median_ms.is_normal() || *median_ms < 0.0 {
                return Err(format!("median_ms of {name:?} is {median_ms}, but must be positive"));
            }
            if let Some(spread) = spread.filter(|&spread| spread < 0.0) {
                return Err(format!("spread of {name:?} is {spread}, but must not be negative"));
            }
            if let Some(share) = low_share.filter(|share| !(1e-12..=1.0).contains(share)) {
                return Err(format!("low_share of {name:?} is {share}, but must be from 0 to 1"));
            }
        }
        if saved.is_empty() {
            return Err(format!("the file holds no measurement; {advice}"));
        }
        Ok(Self { saved })
    }

    /// Another machine, or other products, that some of the runs of this name were made with.
    pub fn other_setup(&self, name: &str, machine: &str, products: Option<&str>) -> Option<String> {
        self.saved.iter().filter(|saved| saved.name == name).find_map(|saved| {
            let other = saved.products.as_deref().filter(|&saved| Some(saved) != products);
            let other = other.map(|products| format!("{products} products"));
            saved.machine.clone().filter(|saved| saved != machine).or(other)
        })
    }

    /// Compares with the saved runs of the same name and workload, if there are any.
    ///
    /// A run's noise is how far its median is above its 10th percentile. The new run's is added to
    /// the largest of the saved runs' and of the gap between them.
    pub fn compare(&self, new: &Measurement) -> Option<Change> {
        let same_work = |saved: &&Saved| {
            saved.name == new.name
                && saved.fingerprint.as_ref().is_none_or(|saved| *saved == new.fingerprint)
                && saved.operations.is_none_or(|operations| operations == new.operations)
                && saved.bytes.is_none_or(|bytes| bytes == new.bytes)
        };
        let runs = Vec::from_iter(self.saved.iter().filter(same_work));
        let sorted = |time: fn(&Saved) -> f64| {
            runs.iter().copied().map(time).sorted_by(f64::total_cmp).collect_vec()
        };
        let middle = |times: &[f64]| times[times.len() / 2].midpoint(times[(times.len() - 1) / 2]);
        let (lows, Timing { median_ms, low_ms, spread, .. }) = (sorted(Saved::low_ms), new.timing);
        let between = lows.last()? / lows[0] - 1.0;
        let saved_noise =
            runs.iter().map(|run| run.noise().unwrap_or(f64::INFINITY)).fold(between, f64::max);
        let all_noise = saved_noise + spread.map_or(f64::INFINITY, |_| median_ms / low_ms - 1.0);
        let (noise, low_speedup) =
            (all_noise.clamp(LEAST_NOISE, MOST_NOISE), middle(&lows) / low_ms);

        // Noise cannot have made the new run fast, so a steady baseline is enough to clear it.
        let is_cleared = saved_noise <= MOST_NOISE && low_speedup.recip() <= 1.0 + LEAST_NOISE;
        let verdict = match low_speedup {
            _ if low_speedup > 1.0 + noise => Verdict::Faster,
            _ if low_speedup.recip() > 1.0 + noise => Verdict::Slower,
            _ if all_noise <= MOST_NOISE || is_cleared => Verdict::Noise,
            _ => Verdict::Unknown,
        };
        let baseline_ms = middle(&sorted(|run| run.median_ms));
        let is_same_for_certain = runs.iter().all(|run| run.fingerprint.is_some());
        let speedup = baseline_ms / median_ms;
        Some(Change { baseline_ms, speedup, low_speedup, noise, verdict, is_same_for_certain })
    }
}

#[cfg(test)]
mod tests {
    use super::{Verdict::*, *};

    fn verdict(saved: &str, [low_ms, median_ms]: [f64; 2]) -> Option<Verdict> {
        let change = Baseline::parse(saved).unwrap().compare(&Measurement {
            over_f32: 1.0,
            name: "w".into(),
            fingerprint: "f".into(),
            operations: 8,
            bytes: 4,
            timing: Timing {
                median_ms,
                low_ms,
                spread: Some(median_ms / low_ms - 1.0),
                samples: 9,
            },
            accuracy: Default::default(),
            ratio: None,
        });
        change.map(|change| change.verdict)
    }

    const STEADY: &str = r#"{"name": "w", "median_ms": 10, "spread": 0.01, "low_share": 1}"#;

    #[test]
    fn a_difference_counts_only_beyond_both_runs_noise() {
        assert_eq!(verdict(STEADY, [10.4, 10.4]), Some(Noise));
        assert_eq!(verdict(STEADY, [11.0, 11.2]), Some(Slower));
        assert_eq!(verdict(STEADY, [11.0, 12.5]), Some(Noise));
        assert_eq!(verdict(STEADY, [9.0, 9.1]), Some(Faster));
        let two = format!("{STEADY}\n{}", STEADY.replace("10", "12"));
        assert_eq!([13.0, 14.0].map(|ms| verdict(&two, [ms; 2])), [Some(Noise), Some(Slower)]);
    }

    #[test]
    fn no_noise_excuses_a_large_slowdown_and_a_doubtful_one_is_not_judged() {
        let noisy = r#"{"name": "w", "median_ms": 10, "spread": 20}"#;
        for saved in [STEADY, noisy] {
            assert_eq!(verdict(saved, [140.0, 3000.0]), Some(Slower));
        }
        assert_eq!(verdict(STEADY, [10.0, 200.0]), Some(Noise));
        assert_eq!(verdict(STEADY, [12.0, 200.0]), Some(Unknown));
        assert_eq!(verdict(noisy, [8.0, 8.0]), Some(Unknown));
    }

    #[test]
    fn other_work_under_the_same_name_is_not_compared() {
        for field in [r#""operations": 9"#, r#""fingerprint": "g""#] {
            let other = format!(r#"{{"name": "w", "median_ms": 10, {field}}}"#);
            assert_eq!(verdict(&other, [1.0; 2]), None);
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
