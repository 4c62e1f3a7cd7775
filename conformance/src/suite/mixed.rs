//! The recipes of all operators, in the order in which a run meets them.

use heedful::Result;

use super::{
    draw::{Draws, MAX_MISSES},
    features,
    scope::{Choice, Scope},
    shrink,
};
use crate::{AnyCase, Recipe, linear, linear::LinearRecipe};

/// Linear attention has fewer cases than softmax, so fewer share each of its specs.
const LINEAR_SPECS_PER_SPEC: usize = 4;

#[derive(Debug, Clone)]
pub(super) enum AnyRecipe {
    Attention(Recipe),
    Linear(LinearRecipe),
}

/// An endless stream of the recipes that `scope` admits.
pub(super) fn recipes(
    choice: &Choice,
    scope: Scope,
) -> impl Iterator<Item = Result<AnyRecipe>> + use<> {
    let mut attention = Draws::new(choice, scope.clone());
    let cases_per_spec = choice.cases_per_spec.div_ceil(LINEAR_SPECS_PER_SPEC);
    let mut linear = linear::Draws::new(choice.seed, cases_per_spec, choice.linear_specs.clone());
    (1..).map_while(move |number| {
        if !scope.is_linear_turn(number) {
            return Some(attention.next()?.map(AnyRecipe::Attention));
        }
        let found = (0..MAX_MISSES).find_map(|_| scope.admit_linear(linear.next_recipe()));
        Some(found.map(AnyRecipe::Linear).ok_or_else(|| scope.nothing_matches()))
    })
}

impl AnyRecipe {
    pub fn case(&self) -> Result<AnyCase> {
        match self {
            Self::Attention(recipe) => recipe.case().map(AnyCase::Attention),
            Self::Linear(recipe) => recipe.case().map(AnyCase::Linear),
        }
    }

    /// The rows of the report that it has.
    pub fn rows(&self) -> Vec<String> {
        match self {
            Self::Attention(recipe) => features::of(recipe),
            Self::Linear(recipe) => recipe.rows(),
        }
    }

    /// The simplest recipe like this one that still `fails`, and asks for nothing that is waived.
    pub fn smallest(self, scope: &Scope, mut fails: impl FnMut(Self) -> bool) -> Self {
        match self {
            Self::Attention(recipe) => Self::Attention(shrink::smallest(recipe, |smaller| {
                !scope.excuses(smaller) && fails(Self::Attention(smaller.clone()))
            })),
            Self::Linear(recipe) => Self::Linear(recipe.smallest(|smaller| {
                !scope.waives_any(&smaller.rows()) && fails(Self::Linear(smaller.clone()))
            })),
        }
    }
}
