//! A step on the device: its waves' work lists, and the scratch memory that they share.

use heedful_hal::{Device, DeviceError};

use super::{
    bindings::{INPUTS, spilled_bytes},
    launch::WgslDevice,
    policy::policy,
    program::{most_tokens, static_tokens},
    records::Wave,
    scratch::{Scratch, scratch_budget},
    tiling::slot_bytes,
    waves::{Dealer, Room},
};
use crate::{CheckedBatch, Compiled, Phase, Role, Spec, work::Work};

pub struct Plan<D: Device> {
    pub(super) spec: Spec,
    pub(super) programs: Vec<Compiled<D>>,
    work: Work,
    /// Each wave, after the index of the program that attends for it.
    pub(super) waves: Vec<(usize, Wave)>,
    /// A work list for each wave, and perhaps more from an earlier batch.
    pub(super) lists: Vec<Scratch<D>>,
    /// The softmax states, and then any spilled inputs.
    pub(super) states: Scratch<D>,
    /// One for each input, and one for the sinks.
    pub(super) stages: [Scratch<D>; INPUTS + 1],
}

impl<D: WgslDevice> Plan<D> {
    pub(super) fn new(spec: Spec, programs: Vec<Compiled<D>>) -> Self {
        let (waves, lists, states, stages) = Default::default();
        Self { spec, programs, work: Work::new(spec), waves, lists, states, stages }
    }

    pub(super) fn lower(&mut self, device: &D, batch: &CheckedBatch) -> Result<(), DeviceError> {
        let Self { spec, programs, work, waves, lists, states, .. } = self;
        let limits = device.limits();
        let kernels = [Role::Prefill, Role::Decode]
            .map(|role| programs.iter().position(|program| program.key.role == role));
        let policy = policy(spec, kernels.map(|index| Some(&programs[index?].key)), limits);
        work.refill(batch, &policy)?;

        let (token_bytes, wave_bytes) = spilled_bytes(spec);
        waves.clear();
        for (phase, program) in [Phase::Prefill, Phase::Decode].into_iter().zip(kernels) {
            let Some(program) = program else { continue };
            let room = Room {
                tokens: static_tokens(&programs[program].key, limits)
                    .unwrap_or(most_tokens(limits)),
                is_static: limits.static_shapes,
                table_words: limits.binding_bytes / 8 / size_of::<u32>(),
                scratch_bytes: scratch_budget(limits),
                slot_bytes: slot_bytes(spec),
                token_bytes,
            };
            let dealer = Dealer::new(spec, batch, work, phase, policy.kernel(phase).shared_rows);
            waves.extend(dealer.waves(room).into_iter().map(|wave| (program, wave)));
        }

        let scratch = |wave: &Wave| wave.slots * slot_bytes(spec) + wave.tokens.len() * token_bytes;
        let most = waves.iter().map(|(_, wave)| scratch(wave)).max().unwrap_or(0);
        states.reserve(device, most + wave_bytes, "the softmax states of one token")?;
        lists.resize_with(lists.len().max(waves.len()), Scratch::default);
        for ((_, wave), list) in waves.iter().zip(lists) {
            let words = wave.words(spec.page_size.is_some());
            let bytes = bytemuck::cast_slice(&words);
            list.reserve(device, bytes.len(), "the page table and work list of one sequence")?;
            device.write(list.view_mut().slice(0..bytes.len())?, bytes)?;
        }
        Ok(())
    }

    pub(super) fn bytes(&self) -> usize {
        self.lists.iter().chain([&self.states]).chain(&self.stages).map(Scratch::bytes).sum()
    }
}
