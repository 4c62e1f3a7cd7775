//! A case on a device, which can be run in any number of steps.
//!
//! Each sequence has a few slots of the pool, and a later sequence has earlier ones. All but those
//! that hold a state are poison, and whatever a step does not name must stay as it is.

use std::collections::BTreeSet;

use heedful::{
    Backend, Result, Runtime,
    backend::Span,
    linear::{ConvInputs, DeltaInputs, StateBatch, StateSequence},
};

use super::{LinearCase, LinearPlan, LinearSpec, LinearStaging::*, LinearTensors};
use crate::{
    HostTensor, Staging,
    staging::{Guarded, Place, TokenMap, roomy_bucket, stage_in_order, stage_tokens},
};

pub(super) struct Staged<'a, D: Backend> {
    case: &'a LinearCase,
    runtime: &'a Runtime<D>,
    spec: LinearSpec,
    /// Q, K, V, `g` and `beta`, or `x`, `weight` and `bias`.
    inputs: Vec<Option<Guarded<D>>>,
    out: Guarded<D>,
    states: Guarded<D>,
    initial: Option<Guarded<D>>,
    tokens: TokenMap,
    slots: Slots,
    /// The slots that steps have named as targets.
    written: BTreeSet<usize>,
    /// The sequences that start from a state, in order.
    continued: Vec<usize>,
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
        let has = |staging| case.staging.contains(&staging);
        let ways = [
            (Padded, Staging::PaddedLeft),
            (Strided, Staging::OddStrides),
            (Strided, Staging::Misaligned),
        ];
        let staging =
            &ways.into_iter().filter_map(|(ours, way)| has(ours).then_some(way)).collect();
        let tokens = TokenMap::new(case.lengths.clone(), staging);
        let stage = |name, tensor: &HostTensor| match name {
            "weight" | "bias" => stage_in_order(tensor, [1, 1, tensor.rows()], staging),
            "x" if has(Transposed) => {
                let channels = tensor.row_len();
                let place = Place::new(tensor.dtype(), tokens.shape(channels, 1), true, staging);
                place.holding(tensor, tokens.all_indices(channels), staging)
            }
            _ => stage_tokens(tensor, &tokens, staging),
        };
        let inputs = case.layer.named().into_iter().map(|(name, tensor)| {
            tensor.map(|tensor| Guarded::new(device, stage(name, tensor)?)).transpose()
        });
        let (inputs, like) = (inputs.collect::<Result<_>>()?, case.like_out());
        let out =
            Guarded::new(device, stage("out", &HostTensor::poison(like.dtype(), like.shape())?)?)?;

        let slots = Slots { seqs, saves, is_moved: has(Moved) };
        let (dtype, shape) = spec.states(0);
        let none = HostTensor::poison(dtype, &shape)?;
        let state = case.state.as_ref().unwrap_or(&none);
        let is_set = |state: HostTensor| state.bytes().iter().any(|&byte| byte != 0);
        let is_continued = |&seq: &usize| state.gather(&[seq]).is_ok_and(is_set);
        let continued = Vec::from_iter((0..state.shape()[0]).filter(is_continued));
        let pool = |seqs: &[usize]| {
            let states = as_stored(case, state.gather(seqs)?)?;
            let [.., heads, rows, len] = [&[1], &states.shape()[1..]].concat()[..] else {
                unreachable!("a state is a matrix")
            };
            let place = Place::new(dtype, [slots.count(), heads, rows, len], false, staging);
            let rows = rows_of(place, seqs.iter().map(|&seq| slots.start(seq)));
            Guarded::new(device, place.holding(&states, rows, staging)?)
        };
        let initial = has(SecondPool).then(|| pool(&continued)).transpose()?;
        let states = pool(if has(SecondPool) { &[] } else { &continued })?;
        let written = BTreeSet::new();
        Ok(Self {
            case,
            runtime,
            spec,
            inputs,
            out,
            states,
            initial,
            tokens,
            slots,
            written,
            continued,
        })
    }

    pub fn slots(&self) -> Slots {
        self.slots
    }

    /// Some of a sequence's tokens. Unless they are its first, they continue where it was left.
    pub fn part(&self, seq: usize, first: usize, tokens: usize) -> StateSequence {
        let (Span { row, start, .. }, end) = (self.tokens.spans[seq], self.slots.end(seq));
        let from = match first {
            0 => self.continued.binary_search(&seq).is_ok().then_some(self.slots.start(seq)),
            _ => Some(end),
        };
        StateSequence { tokens, from, to: Some(end), place: Some([row, start + first]) }
    }

    /// Each sequence, with all of its tokens.
    pub fn sequences(&self) -> impl Iterator<Item = StateSequence> {
        self.case.lengths.iter().enumerate().map(|(seq, &length)| self.part(seq, 0, length))
    }

    pub fn plan(&self, batch: &StateBatch) -> Result<LinearPlan<D>> {
        let roomy = self.case.staging.contains(&RoomyBucket).then(|| roomy_bucket(&batch.shape()));
        self.spec.plan(self.runtime, roomy, batch)
    }

    /// Runs `plan`, which holds `batch`.
    pub fn run(&mut self, plan: &mut LinearPlan<D>, batch: &StateBatch) -> Result<()> {
        for (sequence, saves) in batch.sequences() {
            self.written.extend(saves.iter().map(|&(_, slot)| slot).chain(sequence.to));
        }
        let views = self.inputs.iter().map(|input| input.as_ref().map(Guarded::view).transpose());
        let views = views.collect::<Result<Vec<_>>>()?;
        let initial = self.initial.as_ref().map(Guarded::view).transpose()?;
        let (out, states) = (self.out.view_mut()?, self.states.view_mut()?);
        match (plan, &self.case.layer, &views[..]) {
            (
                LinearPlan::Delta(plan),
                LinearTensors::Delta(it),
                &[Some(q), Some(k), Some(v), g, beta],
            ) => {
                let beta = beta.map(|beta| beta.select(2, 0)).transpose()?;
                plan.run(DeltaInputs { q, k, v, g, beta, scale: it.scale, initial }, out, states)
            }
            (LinearPlan::Conv(plan), _, &[Some(x), Some(weight), bias]) => {
                // Each tensor is staged with four axes, and loses those that only make up the number.
                let is_transposed = self.case.staging.contains(&Transposed);
                let (spare, last) = if is_transposed { (3, 1) } else { (2, 2) };
                let (x, weight) = (x.select(spare, 0)?, weight.select(0, 0)?.select(0, 0)?);
                let bias =
                    bias.map(|it| it.select(0, 0)?.select(0, 0)?.select(0, 0)).transpose()?;
                let initial = initial.map(|it| it.select(1, 0)?.transpose(last, 2)).transpose()?;
                let states = states.select(1, 0)?.transpose(last, 2)?;
                plan.run(ConvInputs { x, weight, bias, initial }, out.select(2, 0)?, states)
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

    /// What these slots, which steps have written, now hold.
    pub fn states(&self, slots: impl IntoIterator<Item = usize>) -> Result<HostTensor> {
        let written = Vec::from_iter(self.written.iter().copied());
        let (place, (_, shape)) = (self.states.place, self.spec.states(written.len()));
        let stored = [&shape[..shape.len() - 2], &place.shape[2..]].concat();
        let rows = rows_of(place, written.iter().copied());
        let pool = self.states.download(self.runtime.device(), "states", rows, &stored)?;
        let index = |slot| written.partition_point(|&other| other < slot);
        as_stored(self.case, pool.gather(&Vec::from_iter(slots.into_iter().map(index)))?)
    }

    /// The packed output, and the sequences' latest states.
    pub fn results(&self) -> Result<[HostTensor; 2]> {
        let rows = self.tokens.all_indices(self.out.place.shape[2]);
        let out =
            self.out.download(self.runtime.device(), "out", rows, self.case.like_out().shape())?;
        Ok([out, self.states((0..self.slots.seqs).map(|seq| self.slots.end(seq)))?])
    }
}

/// States as the pool holds them, from those of a case, or the other way round.
fn as_stored(case: &LinearCase, states: HostTensor) -> Result<HostTensor> {
    if case.staging.contains(&Transposed) { states.transposed() } else { Ok(states) }
}

/// The rows of these slots of a pool.
fn rows_of(pool: Place, slots: impl Iterator<Item = usize>) -> impl Iterator<Item = [usize; 3]> {
    let [_, heads, rows, _] = pool.shape;
    slots.flat_map(move |slot| (0..heads * rows).map(move |row| [slot, row / rows, row % rows]))
}
