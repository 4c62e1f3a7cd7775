//! The CPU's linear attention, with one thing wrong.

use heedful::{
    Bucket, Cpu,
    backend::{
        CheckedStateBatch, Compiled, ConvArgs, DeltaArgs, KernelKey, Kernels, Operator,
        OperatorKernels, OperatorPlan, Operators, Save,
    },
    hal::cpu::CpuSource,
    linear::{ConvSpec, DeltaSpec, Gate, HeadMap},
};

use super::{Faulty, FaultySource, Result, on_cpu};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum LinearFault {
    None,
    HeadsAreAlwaysGrouped,
    NeverNormalizes,
    OneGateForAllChannels,
    BitsDependOnBatchMates,
    DecodeChangesBits,
    KeepsTheFirstLayersScale,
    DropsTheBias,
    AlwaysAppliesSilu,
    FreshStartsFromItsSlot,
    ForkWritesItsSource,
    SavesATokenEarly,
    SkipsAnEmptySequence,
    IgnoresTheRow,
    Holds256Tokens,
}

pub fn operators(fault: LinearFault) -> Operators<Faulty> {
    Operators::new().with::<DeltaSpec>(fault).with::<ConvSpec>(fault)
}

/// The faults of one operator. None makes an access reach further.
trait Spoil: Operator<Batch = CheckedStateBatch> {
    fn spoilt(self, fault: LinearFault) -> Self;

    fn spoilt_args<'a, 'm: 'a>(
        args: Self::Args<'m, [u8]>,
        batch: &'a CheckedStateBatch,
        fault: LinearFault,
        first_scale: &mut Option<f32>,
    ) -> Self::Args<'a, [u8]>;
}

impl Spoil for DeltaSpec {
    fn spoilt(self, fault: LinearFault) -> Self {
        match fault {
            LinearFault::HeadsAreAlwaysGrouped => Self { head_map: HeadMap::Grouped, ..self },
            LinearFault::NeverNormalizes => Self { normalize_qk: false, ..self },
            LinearFault::OneGateForAllChannels => Self { gate: self.gate.min(Gate::Head), ..self },
            _ => self,
        }
    }

    fn spoilt_args<'a, 'm: 'a>(
        args: Self::Args<'m, [u8]>,
        batch: &'a CheckedStateBatch,
        fault: LinearFault,
        first_scale: &mut Option<f32>,
    ) -> Self::Args<'a, [u8]> {
        let (sequences, nudged) = (&batch.sequences, args.scale * (1.0 + 1e-6));
        let scale = match fault {
            LinearFault::BitsDependOnBatchMates if sequences.len() > 1 => nudged,
            LinearFault::DecodeChangesBits if sequences.iter().all(|it| it.tokens <= 1) => nudged,
            LinearFault::KeepsTheFirstLayersScale => *first_scale.get_or_insert(args.scale),
            _ => args.scale,
        };
        DeltaArgs { batch, scale, ..args }
    }
}

impl Spoil for ConvSpec {
    fn spoilt(self, fault: LinearFault) -> Self {
        let bias = self.bias && fault != LinearFault::DropsTheBias;
        Self { bias, silu: self.silu || fault == LinearFault::AlwaysAppliesSilu, ..self }
    }

    fn spoilt_args<'a, 'm: 'a>(
        args: Self::Args<'m, [u8]>,
        batch: &'a CheckedStateBatch,
        fault: LinearFault,
        _: &mut Option<f32>,
    ) -> Self::Args<'a, [u8]> {
        ConvArgs { batch, bias: args.bias.filter(|_| fault != LinearFault::DropsTheBias), ..args }
    }
}

fn spoilt_batch(batch: &CheckedStateBatch, fault: LinearFault) -> CheckedStateBatch {
    let mut spoilt = CheckedStateBatch::default();
    for mut sequence in batch.sequences.iter().copied() {
        let mut saves = sequence.saves(batch).to_vec();
        let (last, tokens) = (saves.last().copied(), sequence.tokens);
        match (fault, sequence.start()) {
            (LinearFault::FreshStartsFromItsSlot, None) => {
                sequence.from = last.map_or(-1, |save| save.slot as i32);
            }
            (LinearFault::ForkWritesItsSource, Some(slot)) => {
                saves.push(Save { after: tokens, slot: slot as u32 });
            }
            (LinearFault::SavesATokenEarly, _) => {
                let on_the_way = saves.iter_mut().filter(|save| (2..tokens).contains(&save.after));
                on_the_way.for_each(|save| save.after -= 1);
            }
            (LinearFault::SkipsAnEmptySequence, _) if tokens == 0 => continue,
            (LinearFault::IgnoresTheRow, _) => sequence.row = 0,
            (LinearFault::Holds256Tokens, _) => {
                sequence.tokens = tokens.min(256);
                saves.iter_mut().for_each(|save| save.after = save.after.min(256));
            }
            _ => {}
        }
        (sequence.first_save, sequence.saves) = (spoilt.saves.len() as u32, saves.len() as u32);
        spoilt.sequences.push(sequence);
        spoilt.saves.extend(saves);
    }
    spoilt
}

struct Plan<O> {
    fault: LinearFault,
    batch: CheckedStateBatch,
    first_scale: Option<f32>,
    on_cpu: Box<dyn OperatorPlan<Cpu, O>>,
}

impl<O: Spoil> OperatorKernels<Faulty, O> for LinearFault {
    fn keys(
        &self,
        Faulty { cpu, .. }: &Faulty,
        spec: &O,
        bucket: &Bucket,
    ) -> Result<Vec<KernelKey<O>>> {
        CpuSource::operators(cpu).require(cpu)?.keys(cpu, spec, bucket)
    }

    fn source(&self, Faulty { cpu, .. }: &Faulty, key: &KernelKey<O>) -> Result<FaultySource> {
        CpuSource::operators(cpu).require(cpu)?.source(cpu, key).map(FaultySource)
    }

    fn new_plan(
        &self,
        Faulty { cpu, .. }: &Faulty,
        spec: &O,
        bucket: &Bucket,
        programs: Vec<Compiled<Faulty, O>>,
    ) -> Result<Box<dyn OperatorPlan<Faulty, O>>> {
        let (operators, spec) = (CpuSource::operators(cpu), spec.spoilt(*self));
        let on_cpu = operators.require(cpu)?.new_plan(cpu, &spec, bucket, on_cpu(&programs))?;
        Ok(Box::new(Plan { fault: *self, batch: Default::default(), first_scale: None, on_cpu }))
    }
}

impl<O: Spoil> OperatorPlan<Faulty, O> for Plan<O> {
    fn lower(&mut self, device: &Faulty, batch: &CheckedStateBatch) -> Result {
        self.batch = spoilt_batch(batch, self.fault);
        self.on_cpu.lower(&device.cpu, &self.batch)
    }

    fn bytes(&self) -> usize {
        0
    }

    unsafe fn run(&mut self, device: &Faulty, args: O::Args<'_, [u8]>) -> Result {
        let args = O::spoilt_args(args, &self.batch, self.fault, &mut self.first_scale);
        // SAFETY: the caller vouches for the originals. A fault names only slots and tokens that the
        // suite's tensors have, and this CPU has one thread, so sequences that share one take turns.
        unsafe { self.on_cpu.run(&device.cpu, args) }
    }
}
