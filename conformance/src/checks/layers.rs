//! One plan serves every layer: nothing of one layer's inputs may reach the next.

use heedful::{Backend, Result, Runtime};

use super::{found, require};
use crate::{Case, Recipe, Results, Staging, Values, run::StagedCase};

const LAYERS: usize = 3;

/// Layers of the case's shape differ in every tensor, number and address, and in their strides.
/// All are queued before any is read back, as an engine would queue them.
pub(super) fn check<D: Backend>(case: &Case, runtime: &Runtime<D>) -> Result<()> {
    let mut recipe = Recipe::new(case.spec()?, case.mask, case.sequences.clone());
    (recipe.values, recipe.staging) = (Values::Scaled, case.staging.clone());
    recipe.kv_layout = case.paged.unwrap_or(recipe.kv_layout);
    recipe.seed = case.shape().keys as u64;
    let mut cases = (0..LAYERS).map(|layer| recipe.layer(layer)).collect::<Result<Vec<_>>>()?;
    cases[LAYERS - 1].staging.retain(|staging| !Staging::STRIDES.contains(staging));

    let layers = cases.iter().map(|case| StagedCase::new(runtime, case));
    let layers = layers.collect::<Result<Vec<_>>>()?;
    let mut outputs = layers.iter().map(StagedCase::outputs).collect::<Result<Vec<_>>>()?;
    let all = layers[0].all();
    let mut plan = layers[0].plan(&all, layers[0].bucket()?)?;
    for (layer, outputs) in layers.iter().zip(&mut outputs) {
        layer.launch(&mut plan, &all, outputs, true)?;
    }
    for (index, (layer, outputs)) in layers.iter().zip(&outputs).enumerate() {
        let judge = |results: Results| require(results.named(), results.compare(&cases[index]));
        let verdict = layer.download(outputs, &all).and_then(judge);
        verdict.map_err(|error| found(format_args!("in layer {index} of one plan,"), error))?;
    }
    Ok(())
}
