//! What a run of the suite found.

use std::{collections::BTreeMap, fmt};

use heedful::{DType, Mask, Spec};

use super::features;
use crate::{Case, Recipe};

/// What a run of the suite found. It prints as a table.
#[derive(Debug, Clone)]
#[non_exhaustive]
#[must_use]
pub struct Report {
    /// The cases that the device got right.
    pub passes: usize,
    /// The cases that it got wrong.
    pub failures: Vec<Failure>,
    /// Each reason that it gave for a case being unsupported, and how often.
    pub refusals: BTreeMap<String, usize>,
    /// The same cases, counted by feature.
    pub features: Vec<Feature>,
}

/// A case that the device got wrong, shrunk.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Failure {
    /// How many cases were drawn before it.
    pub index: usize,
    /// What is wrong.
    pub message: String,
    /// What the case is made from.
    pub recipe: Recipe,
    /// The case: [`write`](Case::write) it, and `heedful run` replays it.
    pub case: Case,
}

/// How the cases that have one feature went.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Feature {
    /// The feature.
    pub name: String,
    /// Cases that passed.
    pub passed: usize,
    /// Failures that still have the feature after shrinking.
    pub failed: usize,
    /// Cases that the device refused, for this feature or for another of theirs.
    pub unsupported: usize,
}

/// A feature's standing.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Verdict {
    /// Some cases ran, and none failed.
    Passed,
    /// A case failed.
    Failed,
    /// The device declared every case unsupported.
    Unsupported,
    /// No case had the feature.
    NotDrawn,
}

impl Report {
    pub(super) fn new() -> Self {
        let any = Recipe::new(Spec::new(1, 1, 1, DType::F32), Mask::full(), Vec::new());
        let feature = |(name, _)| Feature { name, passed: 0, failed: 0, unsupported: 0 };
        let features = features::of(&any).into_iter().map(feature).collect();
        Self { passes: 0, failures: Vec::new(), refusals: BTreeMap::new(), features }
    }

    /// Whether no case failed and at least one passed: refusing them all is no pass.
    pub fn passed(&self) -> bool {
        self.failures.is_empty() && self.passes > 0
    }

    /// The cases that the device declared unsupported.
    pub fn unsupported(&self) -> usize {
        self.refusals.values().sum()
    }

    pub(super) fn add_pass(&mut self, recipe: &Recipe) {
        self.passes += 1;
        self.features_of(recipe).for_each(|feature| feature.passed += 1);
    }

    pub(super) fn add_refusal(&mut self, recipe: &Recipe, reason: String) {
        *self.refusals.entry(reason).or_default() += 1;
        self.features_of(recipe).for_each(|feature| feature.unsupported += 1);
    }

    pub(super) fn add_failure(&mut self, failure: Failure) {
        self.features_of(&failure.recipe).for_each(|feature| feature.failed += 1);
        self.failures.push(failure);
    }

    fn features_of(&mut self, recipe: &Recipe) -> impl Iterator<Item = &mut Feature> {
        let marked = self.features.iter_mut().zip(features::of(recipe));
        marked.filter_map(|(feature, (_, has))| has.then_some(feature))
    }
}

impl Feature {
    /// Sums up the counts.
    pub fn verdict(&self) -> Verdict {
        match self {
            Self { failed: 1.., .. } => Verdict::Failed,
            Self { passed: 1.., .. } => Verdict::Passed,
            Self { unsupported: 1.., .. } => Verdict::Unsupported,
            _ => Verdict::NotDrawn,
        }
    }
}

impl fmt::Display for Verdict {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Passed => "passed",
            Self::Failed => "failed",
            Self::Unsupported => "unsupported",
            Self::NotDrawn => "not drawn",
        })
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Recipe { spec, mask, sequences, .. } = &self.recipe;
        let lens: Vec<_> = sequences.iter().map(|s| (s.query_len, s.seq_len)).collect();
        let features = features::of(&self.recipe).into_iter().filter(|&(_, has)| has);
        let features: Vec<_> = features.map(|(name, _)| name).collect();
        writeln!(f, "case {} failed: {}", self.index, self.message)?;
        writeln!(f, "  features: {}", features.join(", "))?;
        write!(
            f,
            "  (new tokens, keys) {lens:?}, heads {}/{}, head sizes {}/{}",
            spec.q_heads, spec.kv_heads, spec.head_dim, spec.v_head_dim
        )?;
        for (name, size) in [
            ("page_size", spec.page_size),
            ("window_left", mask.window_left),
            ("window_right", mask.window_right),
            ("chunk", mask.chunk),
        ] {
            size.map_or(Ok(()), |size| write!(f, ", {name} {size}"))?;
        }
        Ok(())
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{:28}{:13}passed  failed  unsupported", "feature", "verdict")?;
        for feature @ Feature { name, passed, failed, unsupported } in &self.features {
            writeln!(f, "{name:28}{:13}{passed:6}{failed:8}{unsupported:13}", feature.verdict())?;
        }
        for (reason, cases) in &self.refusals {
            writeln!(f, "unsupported ({cases}): {reason}")?;
        }
        self.failures.iter().try_for_each(|failure| writeln!(f, "{failure}"))?;
        let (passes, failures) = (self.passes, self.failures.len());
        write!(f, "{passes} passed, {failures} failed, {} unsupported", self.unsupported())
    }
}
