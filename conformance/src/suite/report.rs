//! What a run of the suite found.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
};

use heedful::Feature;
use strum::Display;

use super::{mixed::AnyRecipe, scope::Scope};
use crate::{AnyCase, Recipe};

/// What a run of the suite found. It prints as a table.
#[derive(Debug, Clone)]
#[must_use]
pub struct Report {
    /// The cases that the device got right.
    pub passes: usize,
    /// The cases that it got wrong.
    pub failures: Vec<Failure>,
    /// Each reason that it gave for a case being unsupported, and how often.
    pub refusals: BTreeMap<String, usize>,
    /// The same cases, counted by feature.
    pub features: Vec<Row>,
    /// What [`Suite::waive`](crate::Suite::waive) excused the device from.
    pub waived: Vec<String>,
    /// What the device does not claim, and so was never asked for.
    pub unclaimed: Vec<Feature>,
    /// What the device claims, but has passed no case of.
    unproven: BTreeSet<Feature>,
}

/// A case that the device got wrong, shrunk.
#[derive(Debug, Clone)]
pub struct Failure {
    /// How many cases were drawn before it.
    pub index: usize,
    /// What is wrong.
    pub message: String,
    pub(super) recipe: AnyRecipe,
    /// The case: [`write`](AnyCase::write) it, and `heedful run` replays it.
    pub case: AnyCase,
}

/// How the cases that have one trait went: a row of the table.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Row {
    /// The feature.
    pub name: String,
    /// Cases that passed.
    pub passed: usize,
    /// Failures that still have the feature after shrinking.
    pub failed: usize,
    /// Cases that the device refused, for this feature or for another of theirs.
    pub unsupported: usize,
    waived: bool,
}

/// A feature's standing.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Display)]
#[strum(serialize_all = "lowercase")]
pub enum Verdict {
    /// Some cases ran, and none failed.
    Passed,
    /// A case failed.
    Failed,
    /// The device declared every case unsupported.
    Unsupported,
    /// No case had the feature.
    #[strum(serialize = "not drawn")]
    NotDrawn,
    /// The device was excused from it.
    Waived,
}

impl Report {
    pub(super) fn new(scope: &Scope) -> Self {
        let feature = |name: String| {
            let waived = scope.waives(&name);
            Row { name, passed: 0, failed: 0, unsupported: 0, waived }
        };
        let all = Feature::ALL.iter().copied();
        Self {
            passes: 0,
            failures: Vec::new(),
            refusals: BTreeMap::new(),
            features: scope.rows().map(feature).collect(),
            waived: scope.waived.clone(),
            unclaimed: all.filter(|feature| !scope.claimed.contains(feature)).collect(),
            unproven: scope.required().collect(),
        }
    }

    /// Whether the device does all that it claims: no case failed, none was refused, and each
    /// feature that it lists has passed a case. This is the verdict for a device's own tests.
    ///
    /// A run that is kept to [some specs](crate::Suite::specs) or to
    /// [some cases](crate::Suite::only) need not meet every feature.
    pub fn conforms(&self) -> bool {
        self.failures.is_empty()
            && self.passes > 0
            && self.refusals.is_empty()
            && self.unproven.is_empty()
    }

    /// What the device claims but has passed no case of, since it refused them or none was drawn.
    pub fn unproven(&self) -> impl Iterator<Item = Feature> {
        self.unproven.iter().copied()
    }

    /// The lines that follow the table: refusals, waivers, and what is unclaimed or unproven.
    pub fn notes(&self) -> Vec<String> {
        let refusal = |(reason, cases)| format!("unsupported ({cases}): {reason}");
        let lists = [
            ("waived", self.waived.iter().map(String::as_str).collect::<Vec<_>>()),
            ("not claimed, so not drawn", self.unclaimed.iter().map(|f| f.name()).collect()),
            ("claimed, but no case has passed", self.unproven().map(|f| f.name()).collect()),
        ];
        let lists = lists.into_iter().filter(|(_, names)| !names.is_empty());
        let lists = lists.map(|(what, names)| format!("{what}: {}", names.join(", ")));
        self.refusals.iter().map(refusal).chain(lists).collect()
    }

    /// The cases that the device declared unsupported.
    pub fn unsupported(&self) -> usize {
        self.refusals.values().sum()
    }

    pub(super) fn add_pass(&mut self, recipe: &AnyRecipe) {
        self.passes += 1;
        if let AnyRecipe::Attention(recipe) = recipe {
            recipe.spec.features().for_each(|feature| _ = self.unproven.remove(&feature));
        }
        self.features_of(recipe).for_each(|feature| feature.passed += 1);
    }

    pub(super) fn add_refusal(&mut self, recipe: &AnyRecipe, reason: String) {
        *self.refusals.entry(reason).or_default() += 1;
        self.features_of(recipe).for_each(|feature| feature.unsupported += 1);
    }

    pub(super) fn add_failure(&mut self, failure: Failure) {
        self.features_of(&failure.recipe).for_each(|feature| feature.failed += 1);
        self.failures.push(failure);
    }

    fn features_of(&mut self, recipe: &AnyRecipe) -> impl Iterator<Item = &mut Row> {
        let names = recipe.rows();
        self.features.iter_mut().filter(move |feature| names.contains(&feature.name))
    }
}

impl Row {
    /// Sums up the counts.
    pub fn verdict(&self) -> Verdict {
        match self {
            Self { failed: 1.., .. } => Verdict::Failed,
            Self { passed: 1.., .. } => Verdict::Passed,
            Self { unsupported: 1.., .. } => Verdict::Unsupported,
            Self { waived: true, .. } => Verdict::Waived,
            _ => Verdict::NotDrawn,
        }
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "case {} failed: {}", self.index, self.message)?;
        writeln!(f, "  features: {}", self.recipe.rows().join(", "))?;
        let Recipe { spec, mask, sequences, .. } = match &self.recipe {
            AnyRecipe::Attention(recipe) => recipe,
            AnyRecipe::Linear(recipe) => return write!(f, "  {recipe}"),
        };
        let lens: Vec<_> = sequences.iter().map(|s| (s.query_len, s.seq_len)).collect();
        let (lens, others) = lens.split_at(lens.len().min(8));
        write!(f, "  (new tokens, keys) {lens:?}")?;
        if !others.is_empty() {
            write!(f, " and {} more", others.len())?;
        }
        write!(
            f,
            ", heads {}/{}, head sizes {}/{}",
            spec.q_heads, spec.kv_heads, spec.head_dim, spec.v_head_dim
        )?;
        for (name, size) in [
            ("page_size", spec.page_size),
            ("window_left", mask.window_left),
            ("window_right", mask.window_right),
            ("chunk", mask.chunk),
            ("ranges", spec.key_ranges),
            ("entries", spec.key_lists.map(|lists| lists.entries)),
            ("index_block", spec.key_lists.map(|lists| lists.index_block)),
        ] {
            size.map_or(Ok(()), |size| write!(f, ", {name} {size}"))?;
        }
        Ok(())
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{:30}{:13}passed  failed  unsupported", "feature", "verdict")?;
        for feature @ Row { name, passed, failed, unsupported, .. } in &self.features {
            writeln!(f, "{name:30}{:13}{passed:6}{failed:8}{unsupported:13}", feature.verdict())?;
        }
        self.notes().iter().try_for_each(|note| writeln!(f, "{note}"))?;
        self.failures.iter().try_for_each(|failure| writeln!(f, "{failure}"))?;
        let (passes, failures) = (self.passes, self.failures.len());
        write!(f, "{passes} passed, {failures} failed, {} unsupported", self.unsupported())
    }
}
