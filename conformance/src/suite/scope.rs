//! Which cases a run takes: those that the device claims, that are asked for, and not waived.

use heedful::{Error, Feature, KvLayout, Result, Spec};

use super::features::{self, check_row, staging_row};
use crate::{Check, Recipe, Staging};

const STRIDES: &str = "strides";
const LSE: &str = "lse";
const SAME_BITS: &str = "same bits";

/// What the user has asked a run to draw.
#[derive(Debug, Clone, Default)]
pub(super) struct Choice {
    pub seed: u64,
    pub cases_per_spec: usize,
    pub specs: Vec<Spec>,
    pub only: Vec<String>,
    pub waived: Vec<String>,
    pub large_offsets: bool,
}

/// Names are as the report spells them.
pub(super) struct Scope {
    claimed: Vec<Feature>,
    only: Vec<String>,
    waived: Vec<String>,
    has_own_specs: bool,
    large_offsets: bool,
}

impl Scope {
    pub fn new(choice: &Choice, claimed: &[Feature]) -> Result<Self> {
        choice.specs.iter().try_for_each(heedful::limits::check_spec)?;
        let rows = features::all();
        let names = || rows.iter().map(|row| row.name.as_str());
        let only = choice.only.iter().map(|name| find("only", name, names()));
        let only = only.collect::<Result<Vec<_>>>()?;
        for row in rows.iter().filter(|row| only.contains(&row.name)) {
            if let Some(feature) = row.needs.filter(|feature| !claimed.contains(feature)) {
                let message = format!("only is {:?}, but the device lacks {feature}", row.name);
                return Err(Error::Unsupported(message));
            }
        }
        let waivable = || [STRIDES, LSE, SAME_BITS].into_iter().chain(names());
        let waived = choice.waived.iter().map(|name| find("waive", name, waivable()));
        Ok(Self {
            claimed: claimed.to_vec(),
            large_offsets: choice.large_offsets || only.contains(&staging_row(Staging::FarPages)),
            only,
            waived: waived.collect::<Result<_>>()?,
            has_own_specs: !choice.specs.is_empty(),
        })
    }

    pub fn claimed(&self) -> &[Feature] {
        &self.claimed
    }

    pub fn waived(&self) -> &[String] {
        &self.waived
    }

    pub fn large_offsets(&self) -> bool {
        self.large_offsets
    }

    /// The rows that could be drawn, were nothing waived.
    pub fn rows(&self) -> impl Iterator<Item = String> {
        let is_claimed = |feature: Feature| self.has_own_specs || self.claimed.contains(&feature);
        let rows = features::all().into_iter().filter(move |row| row.needs.is_none_or(is_claimed));
        let far_pages = staging_row(Staging::FarPages);
        rows.map(|row| row.name).filter(move |name| self.large_offsets || *name != far_pages)
    }

    /// The claimed features that the run must prove. Waiving a row of one excuses it.
    pub fn required(&self) -> impl Iterator<Item = Feature> {
        let waived = features::all().into_iter().filter(|row| self.waived.contains(&row.name));
        let excused: Vec<_> = waived.filter_map(|row| row.needs).collect();
        let is_whole = self.only.is_empty() && !self.has_own_specs;
        self.claimed.iter().copied().filter(move |feature| is_whole && !excused.contains(feature))
    }

    /// Whether a row is waived, by its own name or as part of a property.
    pub fn waives(&self, row: &str) -> bool {
        let of_strides = Staging::STRIDES.iter().map(|&staging| staging_row(staging));
        let mut of_strides =
            of_strides.chain(["head-major pages".into(), check_row(Check::PageOrder)]);
        let mut of_same_bits = Check::SAME_BITS.iter().map(|&check| check_row(check));
        self.has_waiver(row)
            || self.has_waiver(STRIDES) && of_strides.any(|name| name == row)
            || self.has_waiver(SAME_BITS) && of_same_bits.any(|name| name == row)
    }

    /// The recipe without the stagings and the check that are waived, if the run then takes it.
    pub fn admit(&self, mut recipe: Recipe) -> Option<Recipe> {
        if !self.waived.is_empty() {
            recipe.staging.retain(|&staging| !self.waives(&staging_row(staging)));
            recipe.staging.extend(self.has_waiver(LSE).then_some(Staging::NoLse));
            recipe.check = recipe.check.filter(|&check| !self.waives(&check_row(check)));
            if self.has_waiver(STRIDES) {
                recipe.kv_layout = KvLayout::TokenMajor;
            }
        }
        let rows = features::of(&recipe);
        let is_wanted = self.only.iter().all(|name| rows.contains(name));
        (is_wanted && !self.excuses(&recipe)).then_some(recipe)
    }

    /// Whether a recipe asks for something that is waived.
    pub fn excuses(&self, recipe: &Recipe) -> bool {
        self.has_waiver(LSE) && !recipe.staging.contains(&Staging::NoLse)
            || !self.waived.is_empty() && features::of(recipe).iter().any(|row| self.waives(row))
    }

    pub fn nothing_matches(&self) -> Error {
        let Self { only, waived, .. } = self;
        Error::Invalid(format!("no case is drawn that has all of {only:?} and none of {waived:?}"))
    }

    fn has_waiver(&self, name: &str) -> bool {
        self.waived.iter().any(|waived| waived == name)
    }
}

fn find<'a>(
    field: &str,
    name: &str,
    known: impl Iterator<Item = &'a str> + Clone,
) -> Result<String> {
    let letters = |name: &str| name.to_lowercase().replace(|c: char| !c.is_alphanumeric(), "");
    let found = known.clone().find(|known| letters(known) == letters(name));
    found.map(str::to_owned).ok_or_else(|| {
        let known = known.collect::<Vec<_>>().join("; ");
        Error::Invalid(format!("{field} is {name:?}, but must be one of: {known}"))
    })
}
