//! The delta rule, in its recurrent form.
//!
//! A head's state is kept key-major, in *panels* of a few vectors' worth of columns. A panel stays
//! in L1 through a chunk of tokens, and is passed over once for each. That pass ends one token and
//! begins the next, so each vector is loaded and stored once for four operations:
//!
//! ```text
//! S += k u;   out += q S;   S *= next decay;   next prediction += next k S
//! ```
//!
//! A pass holds `u`, `out` and the prediction for each of the panel's vectors, and four broadcasts.
//! So a panel is four vectors wide with 32 registers, and two with 16.

use std::ops::Range;

use heedful_hal::{
    DeviceError,
    cpu::{Block, CpuLimits, CpuSource},
};

use super::{
    matrix::{Input, Matrix, Part},
    plan::{Extent, Kernel, Share, Shared, run_block},
};
use crate::{
    DType, DeltaArgs, DeltaSpec, Gate, StateOrder,
    cpu::{
        math::exp,
        simd::{Simd, lacks, lanes, with_simd},
        workspace::Workspace,
    },
};

/// Tokens that are widened at a time. Each chunk costs a panel half a pass more.
const CHUNK: usize = 32;

const fn panel_vectors<S: Simd>() -> usize {
    S::REGISTERS / 8
}

pub struct Inputs<'a> {
    q: Input<'a>,
    k: Input<'a>,
    v: Input<'a>,
    g: Option<Input<'a>>,
    beta: Option<Input<'a>>,
    scale: f32,
}

impl Kernel for DeltaSpec {
    type Inputs<'a> = Inputs<'a>;

    #[inline(never)]
    fn source(&self, limits: &CpuLimits) -> Result<CpuSource, DeviceError> {
        let source = with_simd!(limits.simd, S => S::detect().map(|_| {
            source::<S, { panel_vectors::<S>() }>(self)
        }));
        source.flatten().ok_or_else(|| lacks(limits.simd))
    }

    fn extent(&self, limits: &CpuLimits) -> Extent {
        let column_step = with_simd!(limits.simd, S => panel_vectors::<S>() * S::LANES);
        let (heads, columns, work) = (self.v_heads, self.v_dim, 4 * self.k_dim);
        Extent { heads, columns, column_step: column_step.unwrap_or(columns), work }
    }

    fn split<'a>(&self, args: Self::Args<'a, [u8]>) -> (Inputs<'a>, Shared<'a>) {
        let DeltaArgs { batch, q, k, v, g, beta, scale, initial, out, states } = args;
        let [q, k, v] = [q, k, v].map(|operand| Input::of(operand, self.dtype));
        let [g, beta] = [g, beta].map(|operand| Some(Input::of(operand?, DType::F32)));
        let (out_dtype, state_dtype) = (self.dtype, DType::F32);
        let shared = Shared { batch, out, out_dtype, initial, states, state_dtype };
        (Inputs { q, k, v, g, beta, scale }, shared)
    }
}

fn source<S: Simd, const W: usize>(spec: &DeltaSpec) -> CpuSource {
    let bytes = Workspace::measure(|workspace| _ = buffers::<S, W>(workspace, spec, spec.v_dim));
    CpuSource::new(run::<S, W>, bytes)
}

/// # Safety
///
/// The block is one of a launch that the delta rule's plan made.
unsafe fn run<S: Simd, const W: usize>(block: Block<'_>) {
    // SAFETY: `recur` makes every part from its share's head, columns, tokens and slots.
    unsafe { run_block::<DeltaSpec>(block, recur::<S, W>) }
}

/// A chunk's tokens in f32, a row for each.
struct Staged<'a, S: Simd, const W: usize> {
    /// Vectors in a row of `q`, `k` and `decay`.
    k_pitch: usize,
    /// With the scale folded in.
    q: &'a mut [S::Vector],
    /// It has a spare row, whose prediction is dropped.
    k: &'a mut [S::Vector],
    /// The row after the last token's is all ones, so that the last pass leaves the state as it is.
    decay: &'a mut [S::Vector],
    /// A lane for each token.
    beta: &'a mut [S::Vector],
    /// Likewise, where a head has one gate.
    gates: &'a mut [S::Vector],
    /// Panels in a row of `values`.
    panels: usize,
    /// V, which each pass replaces with the output.
    values: &'a mut [[S::Vector; W]],
}

/// The tokens' buffers, and the panels one after another.
fn buffers<'a, S: Simd, const W: usize>(
    workspace: &mut Workspace<'a>,
    spec: &DeltaSpec,
    columns: usize,
) -> (Staged<'a, S, W>, &'a mut [[S::Vector; W]]) {
    let (k_pitch, panels) = (spec.k_dim.div_ceil(S::LANES), columns.div_ceil(W * S::LANES));
    let [q, k, decay] = [(); 3].map(|()| workspace.take((CHUNK + 1) * k_pitch));
    let [beta, gates] = [(); 2].map(|()| workspace.take(CHUNK.div_ceil(S::LANES)));
    let [values, state] =
        [CHUNK, spec.k_dim].map(|rows| workspace.take(rows * panels * W).as_chunks_mut().0);
    (Staged { k_pitch, q, k, decay, beta, gates, panels, values }, state)
}

/// Where a block's share lies in the tensors.
struct Place<'a> {
    spec: &'a DeltaSpec,
    row: usize,
    head: usize,
    columns: Range<usize>,
}

impl Place<'_> {
    fn rows(&self, tokens: &Range<usize>, head: usize, columns: &Range<usize>) -> Part {
        let origin = [self.row, tokens.start, head, columns.start];
        Part { origin, axes: [1, 3], shape: [tokens.len(), columns.len()] }
    }

    fn keys(&self, tokens: &Range<usize>) -> Part {
        self.rows(tokens, self.spec.key_head(self.head), &(0..self.spec.k_dim))
    }

    fn values(&self, tokens: &Range<usize>) -> Part {
        self.rows(tokens, self.head, &self.columns)
    }

    /// One row, with a number for each token.
    fn numbers(&self, tokens: &Range<usize>) -> Part {
        let origin = [self.row, tokens.start, self.head, 0];
        Part { origin, axes: [3, 1], shape: [1, tokens.len()] }
    }

    fn gates(&self, tokens: &Range<usize>) -> Part {
        match self.spec.gate {
            Gate::Channel => self.rows(tokens, self.head, &(0..self.spec.k_dim)),
            Gate::Head | Gate::None => self.numbers(tokens),
        }
    }

    /// A slot's `panel`th panel of `width` columns, with a row for each key channel.
    fn state(&self, slot: usize, panel: usize, width: usize) -> Part {
        let start = self.columns.start + panel * width;
        let shape = [self.spec.k_dim, width.min(self.columns.end - start)];
        match self.spec.state_order {
            StateOrder::KeyMajor => {
                Part { origin: [slot, self.head, 0, start], axes: [2, 3], shape }
            }
            StateOrder::ValueMajor => {
                Part { origin: [slot, self.head, start, 0], axes: [3, 2], shape }
            }
        }
    }
}

fn recur<S: Simd, const W: usize>(
    spec: &DeltaSpec,
    inputs: &Inputs<'_>,
    share: &mut Share<'_>,
    workspace: &mut [u8],
) {
    let (simd, width) = (S::token(), W * S::LANES);
    let (row, columns) = (share.sequence.row as usize, share.columns.clone());
    let (mut staged, state) = buffers::<S, W>(&mut Workspace::new(workspace), spec, columns.len());
    let place = Place { spec, row, head: share.head, columns };

    let (mut chunks, mut is_first) = (share.chunks(CHUNK).peekable(), true);
    while let Some(chunk) = chunks.next() {
        let next = chunks.peek().map_or(0..0, |next| next.tokens.clone());
        staged.fill(simd, inputs, &place, &chunk.tokens);
        for index in 0..staged.panels {
            // With one chunk, no panel is needed again, so all take the place that is in L1.
            let home = if is_first && next.is_empty() { 0 } else { index };
            let panel = &mut state[home * spec.k_dim..][..spec.k_dim];
            if is_first {
                match share.start(|slot| place.state(slot, index, width)) {
                    Some(start) => start.read(simd, panel.as_flattened_mut(), W),
                    None => bytemuck::fill_zeroes(panel.as_flattened_mut()),
                }
            }
            let (keys, values) = (place.keys(&next), place.values(&next));
            let ahead = [
                inputs.q.part(keys),
                inputs.k.part(keys),
                inputs.v.part(values),
                share.out.part(place.values(&chunk.tokens)),
            ];
            staged.advance(simd, panel, index, chunk.tokens.len(), spec.beta, &ahead);
            for save in chunk.saves {
                let part = place.state(save.slot as usize, index, width);
                share.states.write(simd, part, panel.as_flattened(), W);
            }
        }
        let outs = staged.values.as_flattened();
        share.out.write(simd, place.values(&chunk.tokens), outs, staged.panels * W);
        is_first = false;
    }
}

impl<S: Simd, const W: usize> Staged<'_, S, W> {
    fn fill(&mut self, simd: S, inputs: &Inputs<'_>, place: &Place<'_>, tokens: &Range<usize>) {
        let (spec, pitch, count) = (place.spec, self.k_pitch, tokens.len());
        inputs.q.part(place.keys(tokens)).read(simd, self.q, pitch);
        inputs.k.part(place.keys(tokens)).read(simd, self.k, pitch);
        let values = self.values.as_flattened_mut();
        inputs.v.part(place.values(tokens)).read(simd, values, self.panels * W);
        if let Some(beta) = inputs.beta {
            beta.part(place.numbers(tokens)).read(simd, self.beta, 0);
        }
        if let Some(g) = inputs.g {
            let gates =
                if spec.gate == Gate::Channel { &mut *self.decay } else { &mut *self.gates };
            g.part(place.gates(tokens)).read(simd, gates, pitch);
        }
        simd.enter(
            #[inline(always)]
            || {
                let rows = self.q.chunks_exact_mut(pitch).zip(self.k.chunks_exact_mut(pitch));
                for (q, k) in rows.take(count) {
                    let [q_factor, k_factor] =
                        if spec.normalize_qk { inverse_lengths(simd, q, k) } else { [1.0; 2] };
                    for (row, factor) in [(q, q_factor * inputs.scale), (k, k_factor)] {
                        for x in row {
                            *x = simd.mul(*x, simd.splat(factor));
                        }
                    }
                }
                let (decay, after) = self.decay.split_at_mut(count * pitch);
                after[..pitch].fill(simd.splat(1.0));
                match spec.gate {
                    Gate::None => decay.fill(simd.splat(1.0)),
                    Gate::Head => {
                        for (row, &g) in decay.chunks_exact_mut(pitch).zip(lanes(self.gates)) {
                            row.fill(exp(simd, simd.splat(g)));
                        }
                    }
                    Gate::Channel => {
                        for g in decay {
                            *g = exp(simd, *g);
                        }
                    }
                }
            },
        );
    }

    /// Takes the `index`th panel through `tokens` tokens, and fetches its share of what is `ahead`.
    fn advance(
        &mut self,
        simd: S,
        panel: &mut [[S::Vector; W]],
        index: usize,
        tokens: usize,
        corrects: bool,
        ahead: &[Matrix<'_>],
    ) {
        if tokens == 0 {
            return;
        }
        let (k_dim, pitch) = (panel.len(), self.k_pitch * S::LANES);
        let [q, k, decay] = [&*self.q, &*self.k, &*self.decay].map(lanes);
        let row = |token: usize| token * pitch..token * pitch + k_dim;
        simd.enter(
            #[inline(always)]
            || {
                let mut predicted = begin(simd, panel, &decay[row(0)], &k[row(0)]);
                for token in 0..tokens {
                    for matrix in ahead {
                        matrix.prefetch(index * tokens + token, self.panels * tokens);
                    }
                    let value = &mut self.values[token * self.panels + index];
                    let mut u = *value;
                    if corrects {
                        let beta = simd.splat(lanes(self.beta)[token]);
                        for i in 0..W {
                            u[i] = simd.mul(beta, simd.sub(u[i], predicted[i]));
                        }
                    }
                    let (this, next) = (row(token), row(token + 1));
                    let factors = [&k[this.clone()], &q[this], &decay[next.clone()], &k[next]];
                    [*value, predicted] = pass(simd, panel, u, factors);
                }
            },
        );
    }
}

#[inline(always)]
fn inverse_lengths<S: Simd>(simd: S, q: &[S::Vector], k: &[S::Vector]) -> [f32; 2] {
    let (mut qq, mut kk) = (simd.zero(), simd.zero());
    for (&q, &k) in q.iter().zip(k) {
        (qq, kk) = (simd.mul_add(q, q, qq), simd.mul_add(k, k, kk));
    }
    let [qq, kk, ..] = simd.sum4([qq, kk, qq, kk]);
    [qq, kk].map(|squares| (squares + DeltaSpec::NORM_EPSILON).sqrt().recip())
}

/// The second half of a [`pass`], for a chunk's first token.
#[inline(always)]
fn begin<S: Simd, const W: usize>(
    simd: S,
    panel: &mut [[S::Vector; W]],
    decay: &[f32],
    k: &[f32],
) -> [S::Vector; W] {
    let mut predicted = [simd.zero(); W];
    for ((row, &decay), &k) in panel.iter_mut().zip(decay).zip(k) {
        for i in 0..W {
            row[i] = simd.mul(simd.splat(decay), row[i]);
            predicted[i] = simd.mul_add(simd.splat(k), row[i], predicted[i]);
        }
    }
    predicted
}

/// Gives this token's output and the next one's prediction.
#[inline(always)]
fn pass<S: Simd, const W: usize>(
    simd: S,
    panel: &mut [[S::Vector; W]],
    u: [S::Vector; W],
    [k, q, next_decay, next_k]: [&[f32]; 4],
) -> [[S::Vector; W]; 2] {
    let [mut out, mut predicted] = [[simd.zero(); W]; 2];
    let factors = k.iter().zip(q).zip(next_decay.iter().zip(next_k));
    for (row, ((&k, &q), (&next_decay, &next_k))) in panel.iter_mut().zip(factors) {
        for i in 0..W {
            let updated = simd.mul_add(simd.splat(k), u[i], row[i]);
            out[i] = simd.mul_add(simd.splat(q), updated, out[i]);
            row[i] = simd.mul(simd.splat(next_decay), updated);
            predicted[i] = simd.mul_add(simd.splat(next_k), row[i], predicted[i]);
        }
    }
    [out, predicted]
}
