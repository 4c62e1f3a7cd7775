//! A step on the device: its waves' work lists, and the scratch memory that they share.

use heedful_hal::{Device, DeviceError};

use super::{
    WRITER, WgslDevice,
    scratch::Scratch,
    work::{self, Token, Wave},
};
use crate::{CheckedBatch, CheckedSequence, Compiled, Role, Spec};

/// The inputs of attention that may each need a stage: Q, K, V, mask, bias, slopes and sinks.
const STAGES: usize = 7;

pub struct Plan<D: Device> {
    pub(super) spec: Spec,
    pub(super) programs: Vec<Compiled<D>>,
    pub(super) waves: Vec<LoweredWave>,
    /// A work list for each wave, and perhaps more from an earlier batch.
    pub(super) lists: Vec<Scratch<D>>,
    pub(super) states: Scratch<D>,
    pub(super) stages: [Scratch<D>; STAGES],
}

pub struct LoweredWave {
    /// Which of the plan's programs attends.
    pub program: usize,
    /// Where the page tables are in the work list, in words.
    pub tables_at: usize,
    pub work: Wave,
}

impl<D: WgslDevice> Plan<D> {
    pub(super) fn new(spec: Spec, programs: Vec<Compiled<D>>) -> Self {
        let (waves, lists, states, stages) = Default::default();
        Self { spec, programs, waves, lists, states, stages }
    }

    pub(super) fn lower(&mut self, device: &D, batch: &CheckedBatch) -> Result<(), DeviceError> {
        let limits = device.limits();
        let has_decode = self.programs.iter().any(|program| program.key.role == Role::Decode);
        let role_of = |sequence: &CheckedSequence| match sequence.queries.len {
            1 if has_decode => Role::Decode,
            _ => Role::Prefill,
        };
        self.waves.clear();
        for (program, Compiled { key, .. }) in self.programs.iter().enumerate().skip(WRITER + 1) {
            let sequences = batch.sequences.iter().filter(|sequence| role_of(sequence) == key.role);
            let tables_at =
                work::token_capacity(key, limits) * size_of::<Token>() / size_of::<u32>();
            let waves = work::waves(key, limits, batch, sequences).into_iter();
            self.waves.extend(waves.map(|work| LoweredWave { program, tables_at, work }));
        }

        let slots = self.waves.iter().map(|wave| wave.work.slots).max().unwrap_or(0);
        let state_bytes = slots * work::slot_bytes(&self.spec);
        self.states.reserve(device, state_bytes, "the softmax states of one token")?;
        self.lists.resize_with(self.lists.len().max(self.waves.len()), Scratch::default);
        for (wave, list) in self.waves.iter().zip(&mut self.lists) {
            let mut words: Vec<u32> = bytemuck::cast_slice(&wave.work.tokens).to_vec();
            words.resize(wave.tables_at, 0);
            words.extend(&wave.work.pages);
            words.extend(bytemuck::cast_slice::<_, u32>(&wave.work.items));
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
