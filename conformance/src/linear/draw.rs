//! The order in which a run meets its cases of linear attention.

use fastrand::Rng;
use heedful::{
    DType::{self, *},
    linear::{ConvSpec, DeltaSpec, Gate, HeadMap, StateOrder},
};
use strum::VariantArray;

use super::{LinearCheck, LinearRecipe, LinearSpec, LinearStaging};

/// A case's tokens times the elements that each one touches. An emulated GPU takes about a second.
const WORK: usize = 1 << 20;

/// Reading, writing and comparing a sequence's slots costs as much as this many tokens.
const TOKENS_PER_STATE: usize = 4;

/// Gives one recipe after another. The user's `own_specs`, if there are any, replace ours.
pub(crate) fn recipes(
    seed: u64,
    cases_per_spec: usize,
    own_specs: Vec<LinearSpec>,
) -> impl FnMut() -> LinearRecipe {
    let (mut rng, mut spec, mut drawn) = (Rng::with_seed(seed), opening_specs()[0], 0usize);
    move || {
        let (index, turn) = (drawn, drawn / cases_per_spec);
        drawn += 1;
        if index.is_multiple_of(cases_per_spec) {
            spec = match turn.checked_rem(own_specs.len()) {
                Some(own) => own_specs[own],
                None => opening_specs().get(turn).copied().unwrap_or_else(|| any_spec(&mut rng)),
            };
        }
        let lengths = lengths(&mut rng, &spec);
        let staging =
            LinearStaging::VARIANTS.iter().copied().filter(|staging| match (staging, spec) {
                (LinearStaging::Transposed, LinearSpec::Delta(spec)) => {
                    spec.state_order == StateOrder::ValueMajor
                }
                (LinearStaging::RoomyBucket, _) => rng.u8(..4) > 0,
                _ => rng.u8(..5) < 2,
            });
        LinearRecipe {
            spec,
            lengths,
            staging: staging.collect(),
            continues: rng.u8(..8) > 0,
            extremes: rng.u8(..3) == 0,
            check: Some(LinearCheck::VARIANTS[index % LinearCheck::VARIANTS.len()]),
            seed: rng.u64(..),
        }
    }
}

fn any_spec(rng: &mut Rng) -> LinearSpec {
    let dtype: DType = among(rng, &[F32, F16, BF16]);
    if rng.u8(..3) == 0 {
        let channels = size(rng, &[64, 256, 1536], 600);
        let (width, bias, silu) = (size(rng, &[4], 16), rng.bool(), rng.u8(..4) > 0);
        return LinearSpec::Conv(ConvSpec { channels, width, dtype, bias, silu });
    }
    let [k_dim, v_dim] = [(); 2].map(|()| size(rng, &[16, 32, 64, 96, 128, 256], 200));
    let most = if k_dim * v_dim > 1 << 13 { 2 } else { 3 };
    let k_heads = rng.usize(1..=most);
    LinearSpec::Delta(DeltaSpec {
        k_heads,
        v_heads: k_heads * rng.usize(1..=most),
        k_dim,
        v_dim,
        dtype,
        gate: among(rng, Gate::VARIANTS),
        beta: rng.u8(..4) > 0,
        normalize_qk: rng.bool(),
        head_map: among(rng, HeadMap::VARIANTS),
        state_order: among(rng, StateOrder::VARIANTS),
    })
}

fn lengths(rng: &mut Rng, spec: &LinearSpec) -> Vec<usize> {
    let per_token = match spec {
        LinearSpec::Delta(spec) => spec.v_heads * spec.k_dim * spec.v_dim,
        LinearSpec::Conv(spec) => 4 * spec.channels * spec.width,
    };
    let tokens = (WORK / per_token).clamp(12, 600);
    match rng.u8(..5) {
        0 => vec![rng.usize(tokens / 2..=tokens)],
        1 => vec![1; (tokens / TOKENS_PER_STATE).min(70)],
        _ => {
            let seqs = rng.usize(2..=(tokens / TOKENS_PER_STATE).min(6));
            let length = |_| match rng.u8(..8) {
                0 => 0,
                1 | 2 => 1,
                3 => rng.usize(2..6),
                _ => rng.usize(2..=2 * tokens / seqs),
            };
            (0..seqs).map(length).collect()
        }
    }
}

/// A usual size, or as often any up to `most`.
fn size(rng: &mut Rng, usual: &[usize], most: usize) -> usize {
    if rng.bool() { among(rng, usual) } else { rng.usize(1..=most) }
}

fn among<T: Copy>(rng: &mut Rng, choices: &[T]) -> T {
    choices[rng.usize(..choices.len())]
}

/// The specs that every run starts with, so that even a short one meets each option.
fn opening_specs() -> [LinearSpec; 9] {
    use LinearSpec::{Conv, Delta};
    let (head_map, state_order) = (HeadMap::Tiled, StateOrder::ValueMajor);
    [
        Delta(DeltaSpec { normalize_qk: true, ..DeltaSpec::new(2, 4, 32, 16, F32) }),
        Conv(ConvSpec::new(96, 4, F32)),
        Delta(DeltaSpec { head_map, state_order, ..DeltaSpec::new(2, 6, 19, 21, F16) }),
        Delta(DeltaSpec {
            gate: Gate::Channel,
            normalize_qk: true,
            ..DeltaSpec::new(2, 2, 24, 40, F32)
        }),
        Conv(ConvSpec { bias: true, ..ConvSpec::new(301, 4, BF16) }),
        Delta(DeltaSpec { normalize_qk: true, ..DeltaSpec::new(1, 2, 128, 128, BF16) }),
        Delta(DeltaSpec { gate: Gate::None, beta: false, ..DeltaSpec::new(1, 1, 7, 70, F32) }),
        Conv(ConvSpec { silu: false, ..ConvSpec::new(33, 7, F16) }),
        Delta(DeltaSpec { state_order, ..DeltaSpec::new(1, 1, 256, 256, F32) }),
    ]
}
