//! The recipes of all operators, in the order in which a run meets them.

use heedful::Result;

use super::{
    draw::Draws,
    features,
    scope::{Choice, Scope},
    shrink,
};
use crate::{AnyCase, Recipe, linear, linear::LinearRecipe};

/// Linear attention has fewer cases than softmax, so fewer share each of its specs.
const LINEAR_SPECS_PER_SPEC: usize = 4;

/// So many draws in a row that the scope turns down show that it will take none.
const MAX_MISSES: usize = 4000;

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
    let mut attention = Draws::new(choice, &scope);
    let cases_per_spec = choice.cases_per_spec.div_ceil(LINEAR_SPECS_PER_SPEC);
    let mut linear = linear::recipes(choice.seed, cases_per_spec, choice.linear_specs.clone());
    (1..).map(move |number| {
        for _ in 0..MAX_MISSES {
            let recipe = match scope.is_linear_turn(number) {
                true => AnyRecipe::Linear(scope.relieve_linear(linear())),
                false => AnyRecipe::Attention(scope.relieve(attention.next_recipe()?)),
            };
            if scope.wants(&recipe.rows()) {
                return Ok(recipe);
            }
        }
        Err(scope.nothing_matches())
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

    /// The simplest recipe like this one that still `fails`.
    pub fn smallest(self, mut fails: impl FnMut(Self) -> bool) -> Self {
        match self {
            Self::Attention(recipe) => {
                Self::Attention(shrink::smallest(recipe, |it| fails(Self::Attention(it.clone()))))
            }
            Self::Linear(it) => Self::Linear(it.smallest(|it| fails(Self::Linear(it.clone())))),
        }
    }
}
