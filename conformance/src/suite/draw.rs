//! The order in which a run meets its cases.

use std::vec;

use heedful::{DType, Error, Feature, KvFormat, Result, Spec};
use proptest::{
    prelude::any,
    strategy::{BoxedStrategy, Strategy, ValueTree},
    test_runner::{Config, RngSeed, TestRunner},
};

use super::{
    real_sizes,
    scope::{Choice, Scope},
};
use crate::{Check, Recipe, strategies};

/// One case in so many has a real model's size until each size has come once, and then fewer do.
const FIRST_SIZES_EVERY: usize = 7;
const LATER_SIZES_EVERY: usize = 32;

/// An endless stream of the recipes that have only what a device claims.
pub(super) struct Draws {
    claimed: Vec<Feature>,
    runner: TestRunner,
    cases_per_spec: usize,
    /// The user's specs, if they replace ours.
    own_specs: Vec<Spec>,
    opening_specs: vec::IntoIter<Spec>,
    /// Which run of cases is being drawn, and from what.
    run: Option<(usize, BoxedStrategy<Recipe>)>,
    sizes: Vec<Recipe>,
    drawn: usize,
    sizes_drawn: usize,
}

impl Draws {
    pub fn new(choice: &Choice, scope: &Scope) -> Self {
        let config = Config { rng_seed: RngSeed::Fixed(choice.seed), ..Config::default() };
        let mut sizes = real_sizes::all(scope.large_offsets);
        sizes.retain(|recipe| recipe.spec.features().all(|it| scope.claimed.contains(&it)));
        Self {
            claimed: scope.claimed.clone(),
            runner: TestRunner::new(config),
            cases_per_spec: choice.cases_per_spec,
            own_specs: choice.specs.clone(),
            opening_specs: opening_specs().into_iter(),
            run: None,
            sizes,
            drawn: 0,
            sizes_drawn: 0,
        }
    }

    pub fn next_recipe(&mut self) -> Result<Recipe> {
        let turn = self.drawn / self.cases_per_spec;
        self.drawn += 1;
        if let Some(recipe) = self.real_size(turn)? {
            return Ok(recipe);
        }
        if let Some((_, recipes)) = self.run.as_ref().filter(|&&(of_turn, _)| of_turn == turn) {
            return draw(recipes, &mut self.runner);
        }
        let recipes = strategies::recipes(self.next_spec(turn)?).boxed();
        let mut first = draw(&recipes, &mut self.runner)?;
        // Any input of any spec might be kept from one layer to the next, so each run tries it.
        if self.cases_per_spec >= 4 {
            first.check = Some(Check::Layers);
        }
        self.run = Some((turn, recipes));
        Ok(first)
    }

    /// A case of a real model's size, if one is due.
    fn real_size(&mut self, turn: usize) -> Result<Option<Recipe>> {
        let is_first_round = self.sizes_drawn < self.sizes.len();
        let every = if is_first_round { FIRST_SIZES_EVERY } else { LATER_SIZES_EVERY };
        if !self.drawn.is_multiple_of(every) {
            return Ok(None);
        }
        let size = &self.sizes[self.sizes_drawn % self.sizes.len()];
        self.sizes_drawn += 1;
        let recipe = real_sizes::varied(size, draw(&any::<u64>(), &mut self.runner)?);
        Ok(match self.own_spec(turn) {
            Some(spec) => real_sizes::for_spec(recipe, spec),
            None => Some(recipe),
        })
    }

    fn own_spec(&self, turn: usize) -> Option<Spec> {
        turn.checked_rem(self.own_specs.len()).map(|index| self.own_specs[index])
    }

    fn next_spec(&mut self, turn: usize) -> Result<Spec> {
        if let Some(spec) = self.own_spec(turn) {
            return Ok(spec);
        }
        let specs = strategies::specs_with(&self.claimed);
        loop {
            let spec =
                self.opening_specs.next().map_or_else(|| draw(&specs, &mut self.runner), Ok)?;
            if spec.features().all(|feature| self.claimed.contains(&feature)) {
                return Ok(spec);
            }
        }
    }
}

/// The specs that every run starts with, so that even a short one meets each feature.
fn opening_specs() -> Vec<Spec> {
    use DType::*;
    let mixed = Spec { v_head_dim: 3, k_dtype: F8E5M2, v_dtype: BF16, ..Spec::new(3, 1, 5, F32) };
    let scaled = |groups| KvFormat::Scaled { groups };
    // Each of the other block formats is K's once, and V's once.
    let others = &KvFormat::BLOCKS[2..];
    let of_others = others.iter().zip(others.iter().cycle().skip(1));
    let of_others = of_others
        .map(|(&k, &v)| Spec::new(2, 1, 64, F32).paged(8).with_k_format(k).with_v_format(v));
    let specs = [
        Spec::new(4, 2, 64, F16).paged(16),
        Spec::new(2, 2, 32, F32),
        Spec::new(4, 1, 32, BF16).paged(7).with_sinks(),
        Spec::new(2, 1, 16, F32).with_softcap().with_alibi(),
        Spec::new(2, 2, 24, F16).with_mask().with_bias(),
        Spec::new(4, 2, 32, F16).with_kv_dtype(F8E4M3).paged(32),
        mixed.paged(3),
        Spec::new(4, 1, 576, BF16).with_v_head_dim(512).paged(16),
        Spec::new(4, 2, 32, F16).paged(16).with_key_ranges(3),
        Spec::new(4, 2, 32, BF16).paged(16).with_key_lists(6, 24),
        Spec::new(4, 2, 64, F16).paged(16).with_kv_format(KvFormat::Q8_0),
        Spec::new(2, 1, 96, F32).paged(5).with_kv_format(KvFormat::Q4_0),
        Spec::new(4, 2, 32, BF16).paged(16).with_kv_dtype(I8).with_kv_format(scaled(1)),
        Spec::new(2, 2, 64, F32).paged(8).with_kv_dtype(F8E4M3).with_kv_format(scaled(4)),
        Spec::new(8, 1, 48, F32).with_v_head_dim(32).with_key_lists(70, 1),
    ];
    let later = strategies::SWITCHES.into_iter().filter(|it| !Feature::BASELINE.contains(&it.1));
    let of_later = later.map(|(.., switch)| {
        let mut spec = Spec::new(4, 1, 32, F16).paged(16);
        *switch(&mut spec) = true;
        spec
    });
    specs.into_iter().chain(of_later).chain(of_others).collect()
}

fn draw<S: Strategy>(strategy: &S, runner: &mut TestRunner) -> Result<S::Value> {
    let tree = strategy.new_tree(runner).map_err(|reason| Error::Invalid(reason.to_string()))?;
    Ok(tree.current())
}
