//! A step on the device: its waves' work lists, and the scratch memory that they share.

use heedful_hal::{Device, DeviceError, Memory, View, ViewMut, wgpu::WgpuMemory};

use super::{
    WRITER, WgslDevice,
    input::Stage,
    work::{self, Token, Wave},
};
use crate::{CheckedBatch, CheckedSequence, Compiled, Role, Spec};

/// The inputs of attention that may each need a stage: Q, K, V, mask, bias, slopes and sinks.
pub const STAGES: usize = 7;

pub struct Plan<D: Device> {
    pub(super) spec: Spec,
    pub(super) programs: Vec<Compiled<D>>,
    pub(super) waves: Vec<LoweredWave>,
    /// A work list for each wave, and perhaps more from an earlier batch.
    pub(super) lists: Vec<Scratch<D>>,
    pub(super) states: Scratch<D>,
    pub(super) stages: [Stage<D>; STAGES],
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
        let stages = self.stages.iter().map(|stage| &stage.memory);
        self.lists.iter().chain([&self.states]).chain(stages).map(Scratch::bytes).sum()
    }
}

/// Device memory that one binding holds, and that grows when it must.
pub struct Scratch<D: Device>(Option<D::Buffer>);

impl<D: Device> Default for Scratch<D> {
    fn default() -> Self {
        Self(None)
    }
}

impl<D: WgslDevice> Scratch<D> {
    /// Makes room for `bytes`, which hold `what`. It may lose the contents.
    pub fn reserve(&mut self, device: &D, bytes: usize, what: &str) -> Result<(), DeviceError> {
        let limit = device.limits().binding_bytes;
        if bytes > limit {
            let message = format!("{what} take {bytes} bytes, but a binding holds {limit}");
            return Err(DeviceError::Unsupported(message));
        }
        if self.0.is_none() || self.bytes() < bytes {
            self.0 = Some(device.alloc(bytes.next_power_of_two().min(limit))?);
        }
        Ok(())
    }

    pub fn view(&self) -> View<'_, WgpuMemory> {
        View::new(self.0.as_ref().expect("scratch is reserved before it is used"))
    }

    pub fn view_mut(&mut self) -> ViewMut<'_, WgpuMemory> {
        ViewMut::new(self.0.as_mut().expect("scratch is reserved before it is used"))
    }

    fn bytes(&self) -> usize {
        self.0.as_ref().map_or(0, |buffer| buffer.byte_len())
    }
}
