//! A case on a device, which can be run in any number of steps.
//!
//! Each sequence has a few slots of the pool, and a later sequence has earlier ones. All but those
//! that hold a state are poison, and whatever a step does not name must stay as it is.

use std::collections::BTreeSet;

use heedful::{
    Backend, Bucket, Error, Result, Runtime,
    linear::{
        CausalConv, ConvInputs, ConvPlan, DeltaInputs, DeltaPlan, DeltaRule, Recurrence,
        StateBatch, StatePlan, StateSequence, StateSpec,
    },
};

use super::{
    LinearCase, LinearSpec,
    LinearStaging::*,
    LinearTensors,
    laid::{Laid, Layout},
};
use crate::{HostTensor, staging::roomy_bucket};

pub(super) enum Plan<D: Backend> {
    Delta(DeltaPlan<D>),
    Conv(ConvPlan<D>),
}

impl<D: Backend> Plan<D> {
    pub fn refill(&mut self, batch: &StateBatch) -> Result<()> {
        match self {
            Self::Delta(plan) => plan.refill(batch),
            Self::Conv(plan) => plan.refill(batch),
        }
    }
}

pub(super) struct Staged<'a, D: Backend> {
    case: &'a LinearCase,
    runtime: &'a Runtime<D>,
    spec: LinearSpec,
    /// Q, K, V, `g` and `beta`, or `x`, `weight` and `bias`.
    inputs: Vec<Option<Laid<D>>>,
    out: Laid<D>,
    states: Laid<D>,
    initial: Option<Laid<D>>,
    places: Places,
    slots: Slots,
    /// What `states` held at first, and the slots that steps have named as targets since.
    pool: HostTensor,
    written: BTreeSet<usize>,
    is_fresh: Vec<bool>,
}

/// Where the tokens lie.
struct Places {
    /// The tensors' leading axes: tokens, or rows and tokens.
    shape: Vec<usize>,
    /// The row of each sequence, and the index of its first token there.
    starts: Vec<[usize; 2]>,
    /// The flat index of each of the case's tokens.
    tokens: Vec<usize>,
}

impl Places {
    fn of(case: &LinearCase) -> Self {
        let (lengths, mut packed) = (&case.lengths, 0);
        let width = lengths.iter().max().map_or(0, |longest| longest + 1);
        let is_padded = case.staging.contains(&Padded);
        let starts = Vec::from_iter(lengths.iter().enumerate().map(|(seq, &length)| {
            packed += length;
            if is_padded { [seq, width - length] } else { [0, packed - length] }
        }));
        let tokens = starts.iter().zip(lengths);
        let tokens =
            tokens.flat_map(|(&[row, start], &length)| (row * width + start..).take(length));
        let shape = if is_padded { vec![lengths.len(), width] } else { vec![packed] };
        Self { shape, tokens: tokens.collect(), starts }
    }
}

/// Which slots each sequence has.
#[derive(Clone, Copy)]
pub(super) struct Slots {
    seqs: usize,
    saves: usize,
    is_moved: bool,
}

impl Slots {
    fn count(self) -> usize {
        self.seqs * (2 + self.saves)
    }

    pub fn start(self, seq: usize) -> usize {
        (self.seqs - 1 - seq) * (2 + self.saves)
    }

    pub fn end(self, seq: usize) -> usize {
        self.start(seq) + usize::from(self.is_moved)
    }

    pub fn save(self, seq: usize, save: usize) -> usize {
        self.start(seq) + 2 + save
    }
}

impl<'a, D: Backend> Staged<'a, D> {
    /// The pool has room for each sequence to save `saves` states on its way.
    pub fn new(runtime: &'a Runtime<D>, case: &'a LinearCase, saves: usize) -> Result<Self> {
        let (spec, device, seqs) = (case.spec()?, runtime.device(), case.lengths.len());
        let (places, has) = (Places::of(case), |staging| case.staging.contains(&staging));
        let plain = Layout { transposed: false, strided: has(Strided) };
        let transposable = Layout { transposed: has(Transposed), ..plain };
        let by_token = |tensor: &HostTensor, layout| {
            Laid::new(
                device,
                &scatter(tensor, &places.shape, places.tokens.iter().copied().enumerate())?,
                layout,
            )
        };
        let inputs = match &case.layer {
            LinearTensors::Delta(it) => {
                [Some(&it.q), Some(&it.k), Some(&it.v), it.g.as_ref(), it.beta.as_ref()]
                    .map(|tensor| tensor.map(|tensor| by_token(tensor, plain)))
                    .into()
            }
            LinearTensors::Conv(it) => vec![
                Some(by_token(&it.x, transposable)),
                Some(Laid::new(device, &it.weight, plain)),
                it.bias.as_ref().map(|bias| Laid::new(device, bias, plain)),
            ],
        };
        let inputs = inputs.into_iter().map(Option::transpose).collect::<Result<_>>()?;
        let out = Laid::new(device, &scatter(case.like_out(), &places.shape, [])?, plain)?;

        let slots = Slots { seqs, saves, is_moved: has(Moved) };
        let is_fresh = |seq| {
            case.state.as_ref().is_none_or(|state| entry(state, seq).iter().all(|&byte| byte == 0))
        };
        let is_fresh = Vec::from_iter((0..seqs).map(is_fresh));
        let (dtype, shape) = spec.states(slots.count());
        let blank = HostTensor::poison(dtype, &shape)?;
        let starts = (0..seqs).filter(|&seq| !is_fresh[seq]).map(|seq| (seq, slots.start(seq)));
        let filled = scatter(case.state.as_ref().unwrap_or(&blank), &shape[..1], starts)?;
        let (pool, initial) = if has(SecondPool) { (blank, Some(filled)) } else { (filled, None) };
        let initial =
            initial.map(|initial| Laid::new(device, &initial, transposable)).transpose()?;
        let (states, written) = (Laid::new(device, &pool, transposable)?, BTreeSet::new());
        Ok(Self {
            case,
            runtime,
            spec,
            inputs,
            out,
            states,
            initial,
            places,
            slots,
            pool,
            written,
            is_fresh,
        })
    }

    pub fn slots(&self) -> Slots {
        self.slots
    }

    /// Some of a sequence's tokens. Unless they are its first, they continue where it was left.
    pub fn part(&self, seq: usize, first: usize, tokens: usize) -> StateSequence {
        let ([row, start], end) = (self.places.starts[seq], self.slots.end(seq));
        let from = match first {
            0 => (!self.is_fresh[seq]).then_some(self.slots.start(seq)),
            _ => Some(end),
        };
        StateSequence { tokens, from, to: Some(end), place: Some([row, start + first]) }
    }

    /// Each sequence, with all of its tokens.
    pub fn sequences(&self) -> impl Iterator<Item = StateSequence> {
        self.case.lengths.iter().enumerate().map(|(seq, &length)| self.part(seq, 0, length))
    }

    pub fn plan(&self, batch: &StateBatch) -> Result<Plan<D>> {
        let roomy = self.case.staging.contains(&RoomyBucket).then(|| roomy_bucket(&batch.shape()));
        Ok(match self.spec {
            LinearSpec::Delta(spec) => {
                Plan::Delta(plan(DeltaRule::new(self.runtime, spec)?, roomy, batch)?)
            }
            LinearSpec::Conv(spec) => {
                Plan::Conv(plan(CausalConv::new(self.runtime, spec)?, roomy, batch)?)
            }
        })
    }

    /// Runs `plan`, which holds `batch`.
    pub fn run(&mut self, plan: &mut Plan<D>, batch: &StateBatch) -> Result<()> {
        for (sequence, saves) in batch.sequences() {
            self.written.extend(saves.iter().map(|&(_, slot)| slot).chain(sequence.to));
        }
        let views = self.inputs.iter().map(|input| input.as_ref().map(Laid::view).transpose());
        let views = views.collect::<Result<Vec<_>>>()?;
        let mut initial = self.initial.as_ref().map(Laid::view).transpose()?;
        let (out, mut states) = (self.out.view_mut()?, self.states.view_mut()?);
        match (plan, &self.case.layer, &views[..]) {
            (
                Plan::Delta(plan),
                LinearTensors::Delta(tensors),
                &[Some(q), Some(k), Some(v), g, beta],
            ) => {
                if self.case.staging.contains(&Transposed) {
                    initial = initial.map(|initial| initial.transpose(2, 3)).transpose()?;
                    states = states.transpose(2, 3)?;
                }
                plan.run(
                    DeltaInputs { q, k, v, g, beta, scale: tensors.scale, initial },
                    out,
                    states,
                )
            }
            (Plan::Conv(plan), _, &[Some(x), Some(weight), bias]) => {
                plan.run(ConvInputs { x, weight, bias, initial }, out, states)
            }
            _ => unreachable!("the plan and the inputs are the layer's"),
        }
    }

    /// Plans `batch`, and runs it.
    pub fn step(&mut self, batch: &StateBatch) -> Result<()> {
        self.run(&mut self.plan(batch)?, batch)
    }

    /// Later steps start from the pool that they write.
    pub fn drop_second_pool(&mut self) {
        self.initial = None;
    }

    /// What these slots now hold.
    pub fn states(&self, slots: impl IntoIterator<Item = usize>) -> Result<HostTensor> {
        let pool = self.states.download(self.runtime.device(), "states")?;
        let mut others = (0..self.slots.count()).filter(|slot| !self.written.contains(slot));
        match others.find(|&slot| entry(&pool, slot) != entry(&self.pool, slot)) {
            None => pool.gather(&Vec::from_iter(slots)),
            Some(slot) => Err(Error::SelfCheck(format!(
                "state slot {slot} was written, but no sequence saves to it, so it must be left alone"
            ))),
        }
    }

    /// The packed output, and the sequences' latest states.
    pub fn results(&self) -> Result<[HostTensor; 2]> {
        let (out, like) = (self.out.download(self.runtime.device(), "out")?, self.case.like_out());
        let flat = [&[self.places.shape.iter().product()], &like.shape()[1..]].concat();
        let packed = HostTensor::from_bytes(out.dtype(), &flat, out.bytes().to_vec())?
            .gather(&self.places.tokens)?;
        if scatter(&packed, &self.places.shape, self.places.tokens.iter().copied().enumerate())?
            != out
        {
            let why =
                "a token of out that belongs to no sequence was written, but must be left alone";
            return Err(Error::SelfCheck(why.into()));
        }
        Ok([packed, self.states((0..self.slots.seqs).map(|seq| self.slots.end(seq)))?])
    }
}

fn plan<D: Backend, S: StateSpec>(
    layer: Recurrence<D, S>,
    bucket: Option<Bucket>,
    batch: &StateBatch,
) -> Result<StatePlan<D, S>> {
    bucket.map_or_else(|| layer.plan(batch), |bucket| layer.plan_in(bucket, batch))
}

/// The bytes at one index of the first axis.
fn entry(tensor: &HostTensor, index: usize) -> &[u8] {
    let bytes = tensor.bytes().len() / tensor.shape()[0];
    &tensor.bytes()[index * bytes..][..bytes]
}

/// A tensor with `leading` in place of the first axis. It is poison, but for the entries that are
/// moved there `(from, to)`.
fn scatter(
    tensor: &HostTensor,
    leading: &[usize],
    moves: impl IntoIterator<Item = (usize, usize)>,
) -> Result<HostTensor> {
    let shape = [leading, &tensor.shape()[1..]].concat();
    let mut bytes = HostTensor::poison(tensor.dtype(), &shape)?.bytes().to_vec();
    for (from, to) in moves {
        let entry = entry(tensor, from);
        bytes[to * entry.len()..][..entry.len()].copy_from_slice(entry);
    }
    HostTensor::from_bytes(tensor.dtype(), &shape, bytes)
}
