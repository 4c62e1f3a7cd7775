//! Timing a device's candidate tiles against its default. Nothing here knows any one device.

use std::time::Duration;

use heedful::{
    Attention, Backend, Error, Mask, Result, Runtime, Spec,
    backend::{Kernels, Role, Tile, Tiles},
    hal::DeviceError,
    tuning::Tuning,
};

use super::{
    LoadedWorkload, Workload,
    attention::{AttentionWork, LoadedAttention},
    workload::Work,
};
use crate::time;

/// Candidates take turns, so that a change in the machine's load falls on all alike.
const ROUNDS: usize = 9;
/// A candidate replaces the default only if it wins nearly every round, and by this margin.
const ROUNDS_TO_WIN: usize = 8;
const LEAST_SPEEDUP: f64 = 1.03;

/// The probe grows until a step takes this long, so it suits both a GPU and its emulator.
const PROBE_TIME: Duration = Duration::from_millis(25);
const PROBE_LENGTHS: [usize; 9] = [32, 64, 128, 256, 512, 1024, 2048, 4096, 8192];
const MAX_PROBE_BYTES: u128 = 1 << 30;

/// The outcome of tuning one spec in one role.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Choice {
    /// The role.
    pub role: Role,
    /// How many tiles were timed.
    pub candidates: usize,
    /// The back end's default.
    pub default: Tile,
    /// The tile to use, which is the default unless another was clearly faster.
    pub tile: Tile,
    /// The default's time over the chosen tile's.
    pub speedup: f64,
}

/// Times each tile that the device offers for `spec`, and records the best in `tuning`.
///
/// There is a choice for each role that has candidates. Every candidate is checked against the
/// reference first, and a wrong one is an [`Error::SelfCheck`].
pub fn tune<D: Backend>(
    runtime: &Runtime<D>,
    spec: Spec,
    tuning: &mut Tuning,
) -> Result<Vec<Choice>> {
    // Each tile is checked here, and the self-check would put another in place of one that failed.
    let untuned = runtime.with_tuning(Tuning::default()).with_self_check(false);
    Attention::new(&untuned, spec)?;
    let prefill = tune_role(&untuned, spec, Role::Prefill)?;
    let decode = tune_role(&untuned, spec, Role::Decode)?;
    let tile = |choice: Option<Choice>| Some(choice?.tile);
    tuning.set(spec, Tiles { prefill: tile(prefill), decode: tile(decode) });
    Ok(prefill.into_iter().chain(decode).collect())
}

fn tune_role<D: Backend>(runtime: &Runtime<D>, spec: Spec, role: Role) -> Result<Option<Choice>> {
    let offered = D::Source::tile_candidates(runtime.device(), &spec, role);
    let Some(&default) = offered.first() else { return Ok(None) };
    if offered.len() == 1 {
        return Ok(Some(Choice { role, candidates: 1, default, tile: default, speedup: 1.0 }));
    }
    let mut step = probe(runtime, spec, role)?;
    let mut candidates = Vec::new();
    for tile in offered {
        match try_tile(&mut step, runtime, role, tile) {
            Ok(attention) => candidates.push((tile, attention)),
            // A driver may refuse a large tile, which is no reason to give up on the others.
            Err(Error::Unsupported(_) | Error::Device(DeviceError::Compile(_)))
                if tile != default => {}
            Err(Error::SelfCheck(why)) => {
                let Tile { rows, keys, .. } = tile;
                return Err(Error::SelfCheck(format!("{role:?} tile {rows} x {keys}: {why}")));
            }
            Err(error) => return Err(error),
        }
    }

    let mut times = vec![[0.0; ROUNDS]; candidates.len()];
    for round in 0..ROUNDS {
        for ((_, attention), times) in candidates.iter().zip(&mut times) {
            step.attention = attention.clone();
            times[round] = time(|| step.run())?.as_secs_f64();
        }
    }
    let (winner, speedup) = winner(&times);
    let tile = candidates[winner].0;
    Ok(Some(Choice { role, candidates: candidates.len(), default, tile, speedup }))
}

/// The smallest step in this role that is long enough to time.
fn probe<D: Backend>(runtime: &Runtime<D>, spec: Spec, role: Role) -> Result<LoadedAttention<D>> {
    let work = |n: usize| {
        let (layers, seqs) = match role {
            Role::Decode => (4, vec![[1, n / 4], [1, n], [1, n + n / 3], [1, 4 * n]]),
            _ => (1, vec![[n, n], [n / 3, 2 * n]]),
        };
        AttentionWork::new(spec, Mask::causal(), layers, &seqs)?.completed()
    };
    let warm = |work: &AttentionWork| {
        Workload::named("probe", Work::Attention(work.clone().into())).admit(runtime)?;
        let mut step = LoadedAttention::new(runtime, work)?;
        step.run().map(|()| step)
    };
    let mut step = warm(&work(PROBE_LENGTHS[0])?)?;
    for length in &PROBE_LENGTHS[1..] {
        let larger = work(*length)?;
        if time(|| step.run())? >= PROBE_TIME || larger.tensor_bytes() > MAX_PROBE_BYTES {
            break;
        }
        // A device that cannot hold a larger probe is tuned on this one.
        let Ok(larger) = warm(&larger) else { break };
        step = larger;
    }
    Ok(step)
}

/// Compiles the tile's programs, and checks what they compute.
fn try_tile<D: Backend>(
    step: &mut LoadedAttention<D>,
    runtime: &Runtime<D>,
    role: Role,
    tile: Tile,
) -> Result<Attention<D>> {
    let (mut tuning, of) = (Tuning::default(), |own| (role == own).then_some(tile));
    tuning.set(step.work.spec(), Tiles { prefill: of(Role::Prefill), decode: of(Role::Decode) });
    step.attention = Attention::new(&runtime.with_tuning(tuning), step.work.spec())?;
    step.clear_outputs()?;
    step.run()?;
    step.verify()?;
    Ok(step.attention.clone())
}

/// The index of the candidate to use and its speedup, given each one's times. The default is first.
fn winner(times: &[[f64; ROUNDS]]) -> (usize, f64) {
    let clear_speedup = |candidate: &[f64; ROUNDS]| {
        let mut ratios: [f64; ROUNDS] = std::array::from_fn(|i| times[0][i] / candidate[i]);
        ratios.sort_by(f64::total_cmp);
        let (wins, median) =
            (ratios.iter().filter(|&&ratio| ratio > 1.0).count(), ratios[ROUNDS / 2]);
        (wins >= ROUNDS_TO_WIN && median >= LEAST_SPEEDUP).then_some(median)
    };
    let clear = times.iter().enumerate().filter_map(|(i, times)| Some((i, clear_speedup(times)?)));
    clear.max_by(|a, b| a.1.total_cmp(&b.1)).unwrap_or((0, 1.0))
}

#[cfg(test)]
mod tests {
    use super::*;

    const DEFAULT: [f64; ROUNDS] = [10.0; ROUNDS];

    #[test]
    fn the_default_stays_against_a_small_or_an_unsteady_gain() {
        let unsteady = [5.0, 5.0, 11.0, 5.0, 5.0, 5.0, 11.0, 5.0, 5.0];
        assert_eq!(winner(&[DEFAULT, [9.9; ROUNDS], unsteady]), (0, 1.0));
    }

    #[test]
    fn the_fastest_clear_winner_is_chosen_despite_one_stall() {
        let stalled = [8.0, 8.0, 8.0, 90.0, 8.0, 8.0, 8.0, 8.0, 8.0];
        assert_eq!(winner(&[DEFAULT, [9.0; ROUNDS], stalled, [20.0; ROUNDS]]), (2, 1.25));
    }
}
