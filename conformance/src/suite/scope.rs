//! Which cases a run takes: those that the device claims, that are asked for, and not waived.

use heedful::{Error, Feature, KvLayout, Result, Spec};
use strum::VariantArray;

use super::features::{self, check_row, staging_row};
use crate::{
    Check, Recipe, Staging,
    linear::{self, LinearCheck, LinearRecipe, LinearSpec, LinearStaging},
};

const STRIDES: &str = "strides";
const LSE: &str = "lse";
const SAME_BITS: &str = "same bits";

/// One case in so many is of linear attention, unless the specs are the user's.
const LINEAR_EVERY: usize = 8;

/// What the user has asked a run to draw.
#[derive(Debug, Clone, Default)]
pub(super) struct Choice {
    pub seed: u64,
    pub cases_per_spec: usize,
    pub specs: Vec<Spec>,
    pub linear_specs: Vec<LinearSpec>,
    pub only: Vec<String>,
    pub waived: Vec<String>,
    pub large_offsets: bool,
}

/// Names are as the report spells them.
#[derive(Clone)]
pub(super) struct Scope {
    pub claimed: Vec<Feature>,
    /// The rows of linear attention's operators that are drawn.
    operators: Vec<&'static str>,
    /// How often such a case comes, if at all.
    linear_every: Option<usize>,
    only: Vec<String>,
    pub waived: Vec<String>,
    /// What is waived, by its own name or as part of a property.
    excused: Vec<String>,
    has_own_specs: bool,
    pub large_offsets: bool,
}

impl Scope {
    /// `operators` are the rows of those that the device has besides attention.
    pub fn new(
        choice: &Choice,
        claimed: &[Feature],
        mut operators: Vec<&'static str>,
    ) -> Result<Self> {
        choice.linear_specs.iter().try_for_each(LinearSpec::check)?;
        choice.specs.iter().try_for_each(heedful::limits::check_spec)?;
        let (rows, linear_rows) = (features::all(), linear::all_rows());
        let names = || rows.iter().map(|row| &row.name).chain(&linear_rows).map(String::as_str);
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
        let waived = waived.collect::<Result<Vec<_>>>()?;

        let has_own_specs = !(choice.specs.is_empty() && choice.linear_specs.is_empty());
        if has_own_specs {
            operators = choice.linear_specs.iter().map(LinearSpec::row).collect();
        }
        let only_linear = only.iter().find(|name| linear_rows.contains(name));
        if let Some(name) = only_linear.filter(|_| operators.is_empty() && !has_own_specs) {
            let message = format!("only is {name:?}, but the device lacks {}", linear::ROW);
            return Err(Error::Unsupported(message));
        }
        let is_waived = |row: &&str| waived.iter().any(|name| name == row || name == linear::ROW);
        let linear_every = match only_linear {
            _ if has_own_specs && choice.specs.is_empty() => Some(1),
            Some(_) => Some(1),
            None if !only.is_empty() || operators.iter().all(is_waived) => None,
            None => Some(if has_own_specs { 2 } else { LINEAR_EVERY }),
        };
        Ok(Self {
            claimed: claimed.to_vec(),
            operators,
            linear_every,
            large_offsets: choice.large_offsets || only.contains(&staging_row(Staging::FarPages)),
            only,
            excused: waived.iter().flat_map(|name| rows_of(name)).collect(),
            waived,
            has_own_specs,
        })
    }

    /// The rows that could be drawn, were nothing waived.
    pub fn rows(&self) -> impl Iterator<Item = String> {
        let is_claimed = |feature: Feature| self.has_own_specs || self.claimed.contains(&feature);
        let rows = features::all().into_iter().filter(move |row| row.needs.is_none_or(is_claimed));
        let far_pages = staging_row(Staging::FarPages);
        let rows =
            rows.map(|row| row.name).filter(move |name| self.large_offsets || *name != far_pages);
        rows.chain(linear::all_rows().into_iter().filter(|_| !self.operators.is_empty()))
    }

    /// The claimed features that the run must prove. Waiving a row of one excuses it.
    pub fn required(&self) -> impl Iterator<Item = Feature> {
        let waived = features::all().into_iter().filter(|row| self.waived.contains(&row.name));
        let excused: Vec<_> = waived.filter_map(|row| row.needs).collect();
        let is_whole = self.only.is_empty() && !self.has_own_specs;
        self.claimed.iter().copied().filter(move |feature| is_whole && !excused.contains(feature))
    }

    pub fn waives(&self, row: &str) -> bool {
        self.excused.iter().any(|name| name == row)
    }

    /// The recipe without the stagings and the check that are waived.
    pub fn relieve(&self, mut recipe: Recipe) -> Recipe {
        recipe.staging.retain(|&staging| !self.waives(&staging_row(staging)));
        recipe.staging.extend(self.waives(LSE).then_some(Staging::NoLse));
        recipe.check = recipe.check.filter(|&check| !self.waives(&check_row(check)));
        if self.waives(STRIDES) {
            recipe.kv_layout = KvLayout::TokenMajor;
        }
        recipe
    }

    pub fn relieve_linear(&self, mut recipe: LinearRecipe) -> LinearRecipe {
        recipe.staging.retain(|&staging| !self.waives(&linear::staging_row(staging)));
        recipe.check = recipe.check.filter(|&check| !self.waives(&linear::check_row(check)));
        recipe
    }

    /// Whether the run takes a case that has these rows.
    pub fn wants(&self, rows: &[String]) -> bool {
        let has = |name: &str| rows.iter().any(|row| row == name);
        let is_drawn = !has(linear::ROW) || self.operators.iter().any(|name| has(name));
        is_drawn && self.only.iter().all(|name| has(name)) && !self.excuses(rows)
    }

    /// Whether a case that has these rows asks for something that is waived.
    pub fn excuses(&self, rows: &[String]) -> bool {
        let lacks_lse = |row: &String| row == linear::ROW || *row == staging_row(Staging::NoLse);
        self.waives(LSE) && !rows.iter().any(lacks_lse) || rows.iter().any(|row| self.waives(row))
    }

    /// Whether the case of this number, counted from 1, is of linear attention.
    pub fn is_linear_turn(&self, number: usize) -> bool {
        self.linear_every.is_some_and(|every| number.is_multiple_of(every))
    }

    pub fn nothing_matches(&self) -> Error {
        let Self { only, waived, .. } = self;
        Error::Invalid(format!("no case is drawn that has all of {only:?} and none of {waived:?}"))
    }
}

/// A waiver's own name, and the rows that it stands for if it is a property.
fn rows_of(waiver: &str) -> Vec<String> {
    let mut rows = vec![waiver.to_owned()];
    if waiver == STRIDES {
        rows.extend(Staging::STRIDES.iter().copied().map(staging_row));
        rows.extend(["head-major pages".into(), check_row(Check::PageOrder)]);
        rows.push(linear::staging_row(LinearStaging::Strided));
    } else if waiver == SAME_BITS {
        rows.extend(Check::SAME_BITS.iter().copied().map(check_row));
        rows.extend(LinearCheck::VARIANTS.iter().copied().map(linear::check_row));
    }
    rows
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
