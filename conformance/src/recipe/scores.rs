//! Fills the inputs that change scores: softcap, sinks, slopes, the mask tensor and the bias.
//!
//! Each stays where f32 arithmetic can meet the tolerance, so that a failure is the device's fault.

use fastrand::Rng;
use heedful::{DType, Result, Spec};

use super::{Recipe, Values, far_score};
use crate::{
    Case, HostTensor, Staging,
    host_tensor::unit_uniform,
    visibility::{first_query, own_key},
};

pub(super) fn fill(recipe: &Recipe, case: &mut Case, rng: &mut Rng) -> Result<()> {
    let (spec, probe) = (&recipe.spec, recipe.values == Values::Probe);
    let heads = [spec.q_heads];
    case.softcap = spec.softcap.then(|| [0.5, 2.0, 5.0][rng.usize(..3)]);
    if spec.softcap && recipe.values != Values::FarScores && rng.bool() {
        case.softcap = Some(50.0);
    }
    if spec.sinks {
        let far = recipe.values == Values::FarScores && !spec.softcap;
        let lowest =
            if recipe.values == Values::FarScores { -case.softcap.unwrap_or(0.0) } else { 0.0 };
        let sink = |head| match rng.u8(..8) {
            0 => f32::NEG_INFINITY,
            _ if probe => 0.0,
            _ => (if far { far_score(head) } else { lowest }) + unit_uniform(rng),
        };
        case.sinks = Some(HostTensor::from_fn(DType::F32, &heads, sink)?);
    }
    if spec.alibi {
        let steepest = if probe { 0.0 } else { steepest_slope(recipe) };
        let slope = |head| steepest * (-7.0 * head as f32 / spec.q_heads as f32).exp2();
        case.alibi_slopes = Some(HostTensor::from_fn(DType::F32, &heads, slope)?);
    }
    if spec.mask {
        let shows = |hidden: bool, _, _: &mut Rng| f32::from(!hidden);
        case.mask_tensor = Some(per_score(recipe, case, DType::Bool, rng, shows)?);
    }
    if spec.bias {
        // Frameworks hide keys with the lowest finite number too. It swallows a score in f32, so
        // it is used only in rows that keep a key with an ordinary bias.
        let finite = !spec.mask
            && !is_sparse(spec)
            && !recipe.staging.contains(&Staging::Broadcast)
            && rng.bool();
        let bias = |hidden, nearest: bool, rng: &mut Rng| match (hidden, finite) {
            (true, false) => f32::NEG_INFINITY,
            (true, true) if !nearest => f32::MIN,
            _ if probe => 0.0,
            _ => unit_uniform(rng),
        };
        case.bias = Some(per_score(recipe, case, DType::F32, rng, bias)?);
    }
    Ok(())
}

fn is_sparse(spec: &Spec) -> bool {
    spec.key_ranges.is_some() || spec.key_lists.is_some()
}

/// Beside a sink, distant keys would all underflow. With near keys hidden, the penalty on those
/// that are left would use up f32's digits.
fn steepest_slope(Recipe { spec, sequences, .. }: &Recipe) -> f32 {
    let reach = sequences.iter().map(|sequence| {
        let apart = (first_query(sequence) - i128::from(sequence.k_offset)).abs();
        apart as f32 + (sequence.query_len + sequence.seq_len) as f32
    });
    let reach = reach.fold(1.0, f32::max);
    match (spec.sinks, spec.mask || spec.bias || is_sparse(spec)) {
        (true, _) => (2.0 / reach).min(0.5),
        (_, true) => (16.0 / reach).min(0.5),
        _ => 0.5,
    }
}

/// A tensor of `value(hidden, is the key nearest to the query, rng)`, with poison after each
/// sequence's keys. Rows hide nothing, everything, single keys or whole runs, or else whole
/// tiles together, which a rare row then shows one key of.
fn per_score(
    recipe: &Recipe,
    case: &Case,
    dtype: DType,
    rng: &mut Rng,
    value: impl Fn(bool, bool, &mut Rng) -> f32,
) -> Result<HostTensor> {
    let heads = if rng.bool() { recipe.spec.q_heads } else { 1 };
    let keys = case.longest_seq_len() + rng.usize(..3);
    let broadcast = recipe.staging.contains(&Staging::Broadcast);
    let mut tensor = HostTensor::poison(dtype, &[case.q.shape()[0], heads, keys])?;
    let (mut row, first_seed) = (0, rng.u64(..));
    let tile = [[16, 64, usize::MAX][rng.usize(..3)], 32 << rng.usize(..3)];
    let tiled_heads = if rng.bool() { heads } else { 1 };
    for (seq, sequence) in case.sequences.iter().enumerate() {
        let filled = if broadcast { keys } else { sequence.seq_len };
        for index in 0..sequence.query_len * heads {
            let stream = if broadcast { row % heads } else { row };
            let rng = &mut Rng::with_seed(first_seed ^ stream as u64).fork();
            let nearest = own_key(sequence, index / heads);
            let (pattern, edge) = (rng.u8(..8), rng.usize(..=filled));
            let band = if broadcast { 0 } else { seq << 16 | (index / heads / tile[0]) };
            let mut tiles =
                Rng::with_seed(!first_seed ^ (band << 10 | (row % tiled_heads)) as u64).fork();
            let hidden_tiles: Vec<_> = (0..=filled / tile[1]).map(|_| tiles.u8(..3) > 0).collect();
            let exception =
                (rng.usize(..(sequence.query_len * heads).clamp(2, 32)) == 0).then_some(edge);
            for key in 0..filled {
                let hidden = match pattern {
                    _ if recipe.hides_tiles => {
                        hidden_tiles[key / tile[1]] && Some(key) != exception
                    }
                    0 => false,
                    1 => true,
                    2 => key < edge,
                    3 => key >= edge,
                    _ => rng.u8(..4) == 0,
                };
                tensor.set(row, key, value(hidden, key == nearest, rng));
                // Any byte but zero is true.
                if dtype == DType::Bool && !hidden && key % 3 == 1 {
                    tensor.row_mut(row)[key] = 0xFE;
                }
            }
            row += 1;
        }
    }
    Ok(tensor)
}
