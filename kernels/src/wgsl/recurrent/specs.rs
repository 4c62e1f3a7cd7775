//! What is particular to each operator: its source, its workgroups and its arguments.

use heedful_hal::wgpu::{WgpuLimits, WgpuMemory, WgslSource};
use heedful_shaders::wgsl;

use super::launch::{Extent, INPUTS, Tensors, Written};
use crate::{
    CheckedStateBatch, ConvArgs, ConvSpec, DType, DeltaArgs, DeltaSpec, Gate, HeadMap, Operator,
    StateOrder,
    linear::items::{CONV_TILE, WHOLE_SEQUENCE},
    wgsl::{input::Input, source::Prelude},
};

/// Small workgroups are many, and the delta rule's one barrier for each token costs them little.
const THREADS: usize = 64;

/// Moving an element in and out takes about as long as this many multiply-adds.
const WORK_PER_ELEMENT: usize = 64;

pub trait Recurrent: Operator<Batch = CheckedStateBatch> {
    fn source(&self, limits: &WgpuLimits) -> WgslSource;

    fn extent(&self) -> Extent;

    fn tensors<'a>(&self, args: Self::Args<'a, WgpuMemory>) -> Tensors<'a>;
}

fn prelude(dtype: DType, extent: Extent, limits: &WgpuLimits) -> Prelude {
    let mut prelude = Prelude::new(limits);
    prelude.dtype("TYPE", dtype);
    prelude.count("THREADS", THREADS);
    prelude.count("TILE", extent.tile);
    prelude
}

fn finish(name: &str, prelude: Prelude, files: &[&str]) -> WgslSource {
    // SAFETY: every loop counts up to a constant, or through a sequence's tokens or saves. Workgroup
    // memory is filled before it is read, as the notes at the barriers say.
    unsafe { WgslSource::new(name, prelude.before(files), 1 + INPUTS, 2).trusted() }
}

/// The threads that share four columns, so that each has at most 16 of their rows.
fn lanes(spec: &DeltaSpec) -> usize {
    if spec.k_dim <= 128 { 8 } else { 16 }
}

impl Recurrent for DeltaSpec {
    fn source(&self, limits: &WgpuLimits) -> WgslSource {
        let mut prelude = prelude(self.dtype, self.extent(), limits);
        prelude.count("K_HEADS", self.k_heads);
        prelude.count("V_HEADS", self.v_heads);
        prelude.count("K_DIM", self.k_dim);
        prelude.count("V_DIM", self.v_dim);
        prelude.count("LANES", lanes(self));
        prelude.float("NORM_EPSILON", Self::NORM_EPSILON);
        prelude.switch("GATES_HEADS", self.gate == Gate::Head);
        prelude.switch("GATES_CHANNELS", self.gate == Gate::Channel);
        prelude.switch("CORRECTS", self.beta);
        prelude.switch("NORMALIZES", self.normalize_qk);
        prelude.switch("TILES_HEADS", self.head_map == HeadMap::Tiled);
        prelude.switch("IS_VALUE_MAJOR", self.state_order == StateOrder::ValueMajor);
        finish(Self::NAME, prelude, wgsl::DELTA)
    }

    fn extent(&self) -> Extent {
        let groups = self.v_heads * self.v_dim.div_ceil(4 * THREADS / lanes(self));
        let token_work = 4 * self.v_heads * self.k_dim.max(64) * self.v_dim.max(32);
        let (state_shape, state_dtype) = (self.state_shape(), DType::F32);
        Extent { tile: WHOLE_SEQUENCE, groups, token_work, state_shape, state_dtype }
    }

    fn tensors<'a>(&self, args: Self::Args<'a, WgpuMemory>) -> Tensors<'a> {
        let DeltaArgs { batch, q, k, v, g, beta, scale, initial, out, states } = args;
        let [q, k, v] = [q, k, v].map(|input| Some(Input::new(input, self.dtype)));
        let [g, beta, initial] =
            [g, beta, initial].map(|input| Some(Input::new(input?, DType::F32)));
        let out = Written { operand: out, dtype: self.dtype };
        let states = states.map(|operand| Written { operand, dtype: DType::F32 });
        let inputs = [q, k, v, g, beta];
        Tensors { batch, inputs, by_token: INPUTS, scale, initial, out, states }
    }
}

impl Recurrent for ConvSpec {
    fn source(&self, limits: &WgpuLimits) -> WgslSource {
        let mut prelude = prelude(self.dtype, self.extent(), limits);
        prelude.count("CHANNELS", self.channels);
        prelude.count("WIDTH", self.width);
        prelude.switch("HAS_BIAS", self.bias);
        prelude.switch("HAS_SILU", self.silu);
        finish(Self::NAME, prelude, wgsl::CONVOLUTION)
    }

    fn extent(&self) -> Extent {
        Extent {
            tile: CONV_TILE,
            groups: self.channels.div_ceil(4 * THREADS),
            token_work: WORK_PER_ELEMENT * self.channels,
            state_shape: [self.width - 1, self.channels, 1],
            state_dtype: self.dtype,
        }
    }

    fn tensors<'a>(&self, args: Self::Args<'a, WgpuMemory>) -> Tensors<'a> {
        let ConvArgs { batch, x, weight, bias, initial, out, states } = args;
        let [x, weight, bias, initial] = [Some(x), Some(weight), bias, initial]
            .map(|input| Some(Input::new(input?, self.dtype)));
        let written = |operand| Written { operand, dtype: self.dtype };
        let (inputs, out, states) =
            ([x, weight, bias, None, None], written(out), states.map(written));
        Tensors { batch, inputs, by_token: 1, scale: 1.0, initial, out, states }
    }
}
