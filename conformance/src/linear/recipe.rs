//! The few numbers that a drawn case is made from, and how to make a failing one smaller.

use std::{collections::BTreeSet, fmt};

use fastrand::Rng;
use heedful::{
    DType, Result,
    linear::{ConvSpec, DeltaSpec, Gate, HeadMap},
};

use super::{
    ConvTensors, DeltaTensors, LinearCase, LinearCheck, LinearSpec, LinearStaging, LinearTensors,
};
use crate::{HostTensor, descend::descend, host_tensor::unit_uniform};

/// Each try may compile, so a failure is shrunk only so far.
const MAX_TRIES: usize = 150;

#[derive(Debug, Clone, PartialEq)]
pub(crate) struct LinearRecipe {
    /// The order of its states is the staging's.
    pub spec: LinearSpec,
    pub lengths: Vec<usize>,
    /// Whether most sequences continue a state.
    pub continues: bool,
    /// Whether there are gates of 0 and -inf, betas of 2, keys of zeros, and inputs that overflow `exp`.
    pub extremes: bool,
    pub staging: BTreeSet<LinearStaging>,
    pub check: Option<LinearCheck>,
    pub seed: u64,
}

impl LinearRecipe {
    /// The case, with its expected values.
    pub fn case(&self) -> Result<LinearCase> {
        let (rng, tokens) = (&mut Rng::with_seed(self.seed), self.lengths.iter().sum());
        let layer = match &self.spec {
            LinearSpec::Delta(spec) => LinearTensors::Delta(self.delta(spec, tokens, rng)?),
            LinearSpec::Conv(spec) => LinearTensors::Conv(self.conv(spec, tokens, rng)?),
        };
        let (dtype, shape) = self.spec.states(self.lengths.len());
        let size: usize = shape[1..].iter().product();
        let value = |index: usize| if index / size % 3 == 2 { 0.0 } else { unit_uniform(rng) };
        let state =
            self.continues.then(|| HostTensor::from_fn(dtype, &shape, value)).transpose()?;
        let (staging, check) = (self.staging.clone(), self.check);
        LinearCase { state, staging, check, ..LinearCase::new(layer, self.lengths.clone()) }
            .with_expected()
    }

    fn delta(&self, spec: &DeltaSpec, tokens: usize, rng: &mut Rng) -> Result<DeltaTensors> {
        let DeltaSpec { k_heads, v_heads, k_dim, v_dim, dtype, normalize_qk, head_map, .. } = *spec;
        let q = HostTensor::random(dtype, &[tokens, k_heads, k_dim], rng.u64(..))?;
        let v = HostTensor::random(dtype, &[tokens, v_heads, v_dim], rng.u64(..))?;
        // No key is longer than 1 when it is used, or the correction would overshoot without bound.
        let size = if normalize_qk { 1.0 } else { (3.0 * k_dim as f32).sqrt().recip() };
        let k = HostTensor::from_fn(dtype, q.shape(), |index| {
            let is_zero = self.extremes && index / k_dim % 7 == 5;
            if is_zero { 0.0 } else { size * unit_uniform(rng) }
        })?;
        let gates = [tokens, v_heads, if spec.gate == Gate::Channel { k_dim } else { 1 }];
        // Most gates are near 0, so that a state remembers further back than any tile reaches.
        let gate = |_| match rng.u8(..16) {
            0 if self.extremes => f32::NEG_INFINITY,
            1..4 if self.extremes => 0.0,
            _ => -0.3 * rng.f32().powi(8),
        };
        let g = (spec.gate != Gate::None)
            .then(|| HostTensor::from_fn(DType::F32, &gates, gate))
            .transpose()?;
        let beta = |_| if self.extremes { (2.5 * rng.f32()).min(2.0) } else { rng.f32() };
        let beta =
            spec.beta.then(|| HostTensor::from_fn(DType::F32, &gates[..2], beta)).transpose()?;
        let scale = rng.bool().then(|| 0.1 + rng.f32());
        Ok(DeltaTensors { q, k, v, g, beta, scale, normalize_qk, head_map })
    }

    fn conv(&self, spec: &ConvSpec, tokens: usize, rng: &mut Rng) -> Result<ConvTensors> {
        let ConvSpec { channels, width, dtype, silu, .. } = *spec;
        let size = if self.extremes { 100.0 } else { 1.0 };
        let x = HostTensor::from_fn(dtype, &[tokens, channels], |_| size * unit_uniform(rng))?;
        let weight = HostTensor::random(dtype, &[channels, width], rng.u64(..))?;
        let bias =
            spec.bias.then(|| HostTensor::random(dtype, &[channels], rng.u64(..))).transpose()?;
        Ok(ConvTensors { x, weight, bias, silu })
    }

    /// The simplest recipe like this one that still `fails`.
    pub fn smallest(mut self, mut fails: impl FnMut(&Self) -> bool) -> Self {
        descend(&mut self, |_| EDITS, (MAX_TRIES, |_| 1), &mut fails);
        self
    }

    fn edit_delta(&mut self, edit: fn(&mut DeltaSpec)) {
        if let LinearSpec::Delta(spec) = &mut self.spec {
            edit(spec);
        }
    }

    fn edit_conv(&mut self, edit: fn(&mut ConvSpec)) {
        if let LinearSpec::Conv(spec) = &mut self.spec {
            edit(spec);
        }
    }
}

/// Those that keep the failing case's programs come first.
const EDITS: &[fn(&mut LinearRecipe)] = &[
    |r| r.check = None,
    |r| r.lengths.truncate(r.lengths.len().div_ceil(2)),
    |r| r.lengths = r.lengths.split_off(r.lengths.len() / 2),
    |r| r.lengths.iter_mut().for_each(|length| *length = length.div_ceil(2)),
    |r| r.lengths.iter_mut().for_each(|length| *length -= *length / 8),
    |r| r.extremes = false,
    |r| r.continues = false,
    |r| _ = r.staging.remove(&LinearStaging::Padded),
    |r| _ = r.staging.remove(&LinearStaging::Strided),
    |r| _ = r.staging.remove(&LinearStaging::Moved),
    |r| _ = r.staging.remove(&LinearStaging::SecondPool),
    |r| _ = r.staging.remove(&LinearStaging::Transposed),
    |r| r.edit_delta(|s| s.dtype = DType::F32),
    |r| r.edit_delta(|s| (s.k_heads, s.v_heads) = (1, s.v_heads / s.k_heads)),
    |r| r.edit_delta(|s| s.v_heads = s.k_heads),
    |r| r.edit_delta(|s| s.head_map = HeadMap::Grouped),
    |r| r.edit_delta(|s| s.gate = Gate::None),
    |r| r.edit_delta(|s| s.beta = false),
    |r| r.edit_delta(|s| s.normalize_qk = false),
    |r| r.edit_delta(|s| (s.k_dim, s.v_dim) = (s.k_dim.div_ceil(4), s.v_dim.div_ceil(4))),
    |r| r.edit_conv(|s| s.dtype = DType::F32),
    |r| r.edit_conv(|s| s.bias = false),
    |r| r.edit_conv(|s| s.silu = false),
    |r| r.edit_conv(|s| s.channels = s.channels.div_ceil(4)),
    |r| _ = r.staging.remove(&LinearStaging::RoomyBucket),
];

/// The sizes, which the rows of a report do not show.
impl fmt::Display for LinearRecipe {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "new tokens {:?}, ", self.lengths)?;
        match self.spec {
            LinearSpec::Delta(DeltaSpec { k_heads, v_heads, k_dim, v_dim, .. }) => {
                write!(f, "heads {k_heads}/{v_heads}, head sizes {k_dim}/{v_dim}")
            }
            LinearSpec::Conv(spec) => write!(f, "{} channels, width {}", spec.channels, spec.width),
        }
    }
}
