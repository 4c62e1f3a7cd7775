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
//! So a panel is at most four vectors wide with 32 registers, and two with 16.

use std::{array::from_fn, ops::Range};

use heedful_hal::{
    DeviceError,
    cpu::{Block, CpuLimits, CpuSource},
};

use super::{
    matrix::{Input, Part, ROWS_TO_A_STEP},
    one_token::{self, Token},
    plan::{Chunk, Extent, Kernel, Share, Shared, run_block, runs},
};
use crate::{
    DType, DeltaArgs, DeltaSpec, Gate, StateOrder,
    cpu::{
        lookahead::{Lookahead, Queue, Row},
        math::exp,
        simd::{Simd, lacks, lanes, with_simd},
        workspace::Workspace,
    },
};

/// Tokens that are widened at a time. Each chunk costs a panel half a pass more.
const CHUNK: usize = 64;

/// Neighbouring heads take each chunk in turn, since a token's row of them shares a page: one head
/// alone would miss the TLB at every row. This many bytes of their states wait in L2 meanwhile.
const STATE_BYTES_TOGETHER: usize = 512 << 10;

fn heads_together(spec: &DeltaSpec) -> usize {
    (STATE_BYTES_TOGETHER / (size_of::<f32>() * spec.k_dim * spec.v_dim))
        .clamp(1, spec.v_heads.min(8))
}

/// With 128 key channels, such a panel takes 16 KiB, and leaves L1 room for the tokens.
const MAX_PANEL_COLUMNS: usize = 32;

const fn panel_vectors<S: Simd>() -> usize {
    let (in_registers, in_l1) = (S::REGISTERS / 8, MAX_PANEL_COLUMNS / S::LANES);
    if in_registers < in_l1 { in_registers } else { in_l1 }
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

type PanelRow<S, const W: usize> = [<S as Simd>::Vector; W];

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

/// The tokens' buffers, some heads' panels, and a queue for five tensors and two states.
fn buffers<'a, S: Simd, const W: usize>(
    workspace: &mut Workspace<'a>,
    spec: &DeltaSpec,
    columns: usize,
) -> (Staged<'a, S, W>, &'a mut [PanelRow<S, W>], &'a mut [Row]) {
    let (k_pitch, panels) = (spec.k_dim.div_ceil(S::LANES), columns.div_ceil(W * S::LANES));
    let [q, k, decay] = [(); 3].map(|()| workspace.take((CHUNK + 1) * k_pitch));
    let [beta, gates] = [(); 2].map(|()| workspace.take(CHUNK.div_ceil(S::LANES)));
    let [values, state] = [CHUNK, heads_together(spec) * spec.k_dim]
        .map(|rows| workspace.take(rows * panels * W).as_chunks_mut().0);
    let queue = workspace.take(5 * CHUNK + 2 * spec.k_dim.max(columns));
    (Staged { k_pitch, q, k, decay, beta, gates, panels, values }, state, queue)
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

    fn whole_state(&self, slot: usize) -> Part {
        self.state(slot, 0, self.columns.len())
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
    let (mut staged, state, queue) =
        buffers::<S, W>(&mut Workspace::new(workspace), spec, columns.len());
    let place = |head| Place { spec, row, head, columns: columns.clone() };
    let is_decode = (share.sequence.tokens, share.saves.len()) == (1, 1)
        && share.sequence.start().is_some()
        && one_token::suits::<S>(spec.k_dim, columns.len());
    let (together, whole) = (heads_together(spec), share.chunks(CHUNK));
    let turns = runs(share.heads.clone(), together).flat_map(|heads| {
        whole.clone().flat_map(move |chunk| heads.clone().map(move |head| (head, chunk.clone())))
    });
    let mut turns = turns.map(|(head, chunk)| (place(head), chunk)).peekable();
    if let Some((first, chunk)) =
        turns.peek().filter(|_| is_decode && spec.state_order == StateOrder::ValueMajor)
    {
        // Its rows are read side by side, which no hardware prefetcher follows.
        let mut queue = Queue::new(queue);
        enqueue(&mut queue, inputs, share, first, chunk);
        queue.paced(0).step();
    }
    while let Some((here, Chunk { tokens, saves, is_first, is_last })) = turns.next() {
        let mut queue = Queue::new(queue);
        if let Some((next, chunk)) = turns.peek() {
            enqueue(&mut queue, inputs, share, next, chunk);
        }
        staged.fill(simd, inputs, &here, &tokens);
        if is_decode {
            let ahead = queue.paced(one_token::steps::<S>(spec.k_dim, columns.len()));
            staged.decode(simd, share, &here, state.as_flattened_mut(), ahead);
        } else {
            let passes = usize::from(is_first) + 1 + tokens.len() + saves.len();
            let ahead =
                &mut queue.paced(passes * staged.panels * spec.k_dim.div_ceil(ROWS_TO_A_STEP));
            for index in 0..staged.panels {
                // With one chunk, no panel is needed again, so all take the place that is in L1.
                let home = if is_first && is_last {
                    0
                } else {
                    here.head % together * staged.panels + index
                };
                let panel = &mut state[home * spec.k_dim..][..spec.k_dim];
                if is_first {
                    match share.start(|slot| here.state(slot, index, width)) {
                        Some(start) => start.read_panel(simd, panel, ahead),
                        None => bytemuck::fill_zeroes(panel.as_flattened_mut()),
                    }
                }
                let advance = match spec.gate {
                    Gate::Channel => Staged::advance::<true>,
                    Gate::Head | Gate::None => Staged::advance::<false>,
                };
                advance(&mut staged, simd, panel, index, tokens.len(), spec.beta, ahead);
                for save in saves {
                    let part = here.state(save.slot as usize, index, width);
                    share.states.write_panel(simd, part, panel, ahead);
                }
            }
        }
        share.out.write(
            simd,
            here.values(&tokens),
            staged.values.as_flattened(),
            staged.panels * W,
        );
    }
}

/// Adds all that one head touches in a chunk, but for saves on the way.
fn enqueue(
    queue: &mut Queue<'_>,
    inputs: &Inputs<'_>,
    share: &Share<'_>,
    place: &Place<'_>,
    chunk: &Chunk<'_>,
) {
    let (keys, values) = (place.keys(&chunk.tokens), place.values(&chunk.tokens));
    let always =
        [inputs.q.part(keys), inputs.k.part(keys), inputs.v.part(values), share.out.part(values)];
    let target = chunk.saves.last().filter(|_| chunk.is_last && !share.is_in_place());
    let sometimes = [
        inputs.g.map(|g| g.part(place.gates(&chunk.tokens))),
        chunk.is_first.then(|| share.start(|slot| place.whole_state(slot))).flatten(),
        target.map(|save| share.states.part(place.whole_state(save.slot as usize))),
    ];
    always.iter().chain(sometimes.iter().flatten()).for_each(|matrix| matrix.enqueue(queue));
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

    /// Takes a head through its one token, from the state that it has to the one that it saves.
    fn decode(
        &mut self,
        simd: S,
        share: &Share<'_>,
        place: &Place<'_>,
        scratch: &mut [S::Vector],
        ahead: Lookahead<'_>,
    ) {
        let spec = place.spec;
        let (beta, values) =
            (spec.beta.then(|| lanes(self.beta)[0]), self.values.as_flattened_mut());
        let token = Token { q: self.q, k: self.k, decay: self.decay, beta, values };
        let stored = |slot| match spec.state_order {
            StateOrder::KeyMajor => place.whole_state(slot),
            StateOrder::ValueMajor => place.whole_state(slot).transposed(),
        };
        let from = share.start(stored).expect("a decode has a state").rows();
        let states = (from, share.states.rows_mut(stored(share.saves[0].slot as usize)));
        match spec.state_order {
            StateOrder::KeyMajor => one_token::key_major(simd, token, states, scratch, ahead),
            StateOrder::ValueMajor => one_token::value_major(simd, token, states, scratch, ahead),
        }
    }

    /// Takes the `index`th panel through `tokens` tokens.
    fn advance<const CHANNEL_GATES: bool>(
        &mut self,
        simd: S,
        panel: &mut [[S::Vector; W]],
        index: usize,
        tokens: usize,
        corrects: bool,
        lookahead: &mut Lookahead<'_>,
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
                // A copy can stay in registers.
                let mut ahead = *lookahead;
                let mut predicted = begin(simd, panel, &decay[row(0)], &k[row(0)], &mut ahead);
                for token in 0..tokens {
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
                    [*value, predicted] =
                        pass::<S, W, CHANNEL_GATES>(simd, panel, u, factors, &mut ahead);
                }
                *lookahead = ahead;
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
    ahead: &mut Lookahead<'_>,
) -> [S::Vector; W] {
    let mut predicted = [simd.zero(); W];
    each_row(
        panel,
        [decay, k],
        ahead,
        #[inline(always)]
        |row, [decay, k]| {
            for i in 0..W {
                row[i] = simd.mul(simd.splat(decay), row[i]);
                predicted[i] = simd.mul_add(simd.splat(k), row[i], predicted[i]);
            }
        },
    );
    predicted
}

/// Gives this token's output and the next one's prediction.
#[inline(always)]
fn pass<S: Simd, const W: usize, const CHANNEL_GATES: bool>(
    simd: S,
    panel: &mut [[S::Vector; W]],
    u: [S::Vector; W],
    factors: [&[f32]; 4],
    ahead: &mut Lookahead<'_>,
) -> [[S::Vector; W]; 2] {
    let [mut out, mut predicted] = [[simd.zero(); W]; 2];
    // A head's one gate stays in a register.
    let [_, _, head_decay, _] = factors;
    let head_decay = head_decay[0];
    each_row(
        panel,
        factors,
        ahead,
        #[inline(always)]
        |row, [k, q, channel_decay, next_k]| {
            let next_decay = if CHANNEL_GATES { channel_decay } else { head_decay };
            for i in 0..W {
                let updated = simd.mul_add(simd.splat(k), u[i], row[i]);
                out[i] = simd.mul_add(simd.splat(q), updated, out[i]);
                row[i] = simd.mul(simd.splat(next_decay), updated);
                predicted[i] = simd.mul_add(simd.splat(next_k), row[i], predicted[i]);
            }
        },
    );
    [out, predicted]
}

/// Gives `visit` each row in turn, with its entry of each of `factors`.
#[inline(always)]
fn each_row<R, const N: usize>(
    rows: &mut [R],
    factors: [&[f32]; N],
    ahead: &mut Lookahead<'_>,
    mut visit: impl FnMut(&mut R, [f32; N]),
) {
    let (groups, rest) = rows.as_chunks_mut::<ROWS_TO_A_STEP>();
    let count = groups.len();
    let grouped: [&[[f32; ROWS_TO_A_STEP]]; N] = from_fn(|n| &factors[n].as_chunks().0[..count]);
    for (group, rows) in groups.iter_mut().enumerate() {
        ahead.step();
        for (i, row) in rows.iter_mut().enumerate() {
            visit(row, from_fn(|n| grouped[n][group][i]));
        }
    }
    for (row, i) in rest.iter_mut().zip(count * ROWS_TO_A_STEP..) {
        visit(row, from_fn(|n| factors[n][i]));
    }
}
