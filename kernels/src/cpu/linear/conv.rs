//! The causal convolution.
//!
//! A *strip* of channels at a time is widened into a window that has a row for each token: first the
//! state, then a chunk of new tokens. The rows that end the window are then the next state. Memory
//! is the limit, so a strip is wide enough for each row to be a long run of it.

use std::ops::Range;

use heedful_hal::{
    DeviceError,
    cpu::{Block, CpuLimits, CpuSource},
};

use super::{
    matrix::{Input, Part},
    plan::{Extent, Kernel, Share, Shared, run_block},
};
use crate::{
    ConvArgs, ConvSpec,
    cpu::{
        lookahead::{Lookahead, Queue, Row},
        math::exp,
        simd::{MAX_LANES, Simd, lacks, with_simd},
        workspace::Workspace,
    },
};

const STRIP: usize = 256;
const CHUNK: usize = 32;

/// Vectors whose sums are kept in registers together.
const GROUP: usize = 4;

/// Moving an element in and out takes about as long as this many multiply-adds.
const WORK_PER_ELEMENT: usize = 16;

pub struct Inputs<'a> {
    x: Input<'a>,
    weight: Input<'a>,
    bias: Option<Input<'a>>,
}

impl Kernel for ConvSpec {
    type Inputs<'a> = Inputs<'a>;

    #[inline(never)]
    fn source(&self, limits: &CpuLimits) -> Result<CpuSource, DeviceError> {
        let source = with_simd!(limits.simd, S => S::detect().map(|_| source::<S>(self)));
        source.flatten().ok_or_else(|| lacks(limits.simd))
    }

    fn extent(&self, _: &CpuLimits) -> Extent {
        Extent {
            heads: 1,
            columns: self.channels,
            column_step: GROUP * MAX_LANES,
            work: WORK_PER_ELEMENT,
        }
    }

    fn split<'a>(&self, args: Self::Args<'a, [u8]>) -> (Inputs<'a>, Shared<'a>) {
        let ConvArgs { batch, x, weight, bias, initial, out, states } = args;
        let input = |operand| Input::of(operand, self.dtype);
        let (out_dtype, state_dtype) = (self.dtype, self.dtype);
        let shared = Shared { batch, out, out_dtype, initial, states, state_dtype };
        (Inputs { x: input(x), weight: input(weight), bias: bias.map(input) }, shared)
    }
}

fn source<S: Simd>(spec: &ConvSpec) -> CpuSource {
    let bytes = Workspace::measure(|workspace| _ = buffers::<S>(workspace, spec.width));
    CpuSource::new(run::<S>, bytes)
}

/// The weights, the bias, the window and one row of outputs, and a queue for `x` and `out`.
fn buffers<'a, S: Simd>(
    workspace: &mut Workspace<'a>,
    width: usize,
) -> ([&'a mut [S::Vector]; 4], &'a mut [Row]) {
    let rows = [width, 1, width - 1 + CHUNK, 1].map(|rows| workspace.take(rows * STRIP / S::LANES));
    (rows, workspace.take(STRIP + CHUNK))
}

/// # Safety
///
/// The block is one of a launch that the convolution's plan made.
unsafe fn run<S: Simd>(block: Block<'_>) {
    // SAFETY: `convolve` makes every part from its share's channels, tokens and slots.
    unsafe { run_block::<ConvSpec>(block, convolve::<S>) }
}

fn convolve<S: Simd>(
    spec: &ConvSpec,
    inputs: &Inputs<'_>,
    share: &mut Share<'_>,
    workspace: &mut [u8],
) {
    let (simd, row, history) = (S::token(), share.sequence.row as usize, spec.width - 1);
    let ([weights, bias, window, outs], queue) =
        buffers::<S>(&mut Workspace::new(workspace), spec.width);
    for first in share.columns.clone().step_by(STRIP) {
        let channels = STRIP.min(share.columns.end - first);
        let pitch = channels.div_ceil(S::LANES).next_multiple_of(GROUP);
        let part = |outer: usize, rows: Range<usize>| Part {
            origin: [outer, rows.start, first, 0],
            axes: [1, 2],
            shape: [rows.len(), channels],
        };
        inputs.weight.part(part(0, 0..spec.width)).read(simd, weights, pitch);
        match inputs.bias {
            Some(given) => given.part(part(0, 0..1)).read(simd, bias, pitch),
            None => bytemuck::fill_zeroes(bias),
        }
        match share.start(|slot| part(slot, 0..history)) {
            Some(start) => start.read(simd, window, pitch),
            None => bytemuck::fill_zeroes(&mut window[..history * pitch]),
        }

        let mut chunks = share.chunks(CHUNK).peekable();
        while let Some(chunk) = chunks.next() {
            let (count, mut queue) = (chunk.tokens.len(), Queue::new(queue));
            if let Some(next) = chunks.peek().map(|next| part(row, next.tokens.clone())) {
                inputs.x.part(next).enqueue(&mut queue);
                share.out.part(next).enqueue(&mut queue);
            }
            let ahead = &mut queue.paced(count * pitch / GROUP);
            let new = inputs.x.part(part(row, chunk.tokens.clone()));
            new.read(simd, &mut window[history * pitch..], pitch);
            for (index, token) in chunk.tokens.enumerate() {
                let taps = &window[index * pitch..][..spec.width * pitch];
                filter(simd, spec.silu, taps, weights, bias, &mut outs[..pitch], ahead);
                share.out.write(simd, part(row, token..token + 1), outs, pitch);
            }
            window.copy_within(count * pitch..(count + history) * pitch, 0);
            for save in chunk.saves {
                share.states.write(simd, part(save.slot as usize, 0..history), window, pitch);
            }
        }
    }
}

/// One token's outputs. `taps` and `weights` have rows as long as `outs`.
fn filter<S: Simd>(
    simd: S,
    has_silu: bool,
    taps: &[S::Vector],
    weights: &[S::Vector],
    bias: &[S::Vector],
    outs: &mut [S::Vector],
    ahead: &mut Lookahead<'_>,
) {
    simd.enter(
        #[inline(always)]
        || {
            let [taps, weights, bias] =
                [taps, weights, bias].map(|rows| rows.as_chunks::<GROUP>().0);
            let outs = outs.as_chunks_mut::<GROUP>().0;
            let (pitch, weights) = (outs.len(), &weights[..taps.len()]);
            for (group, out) in outs.iter_mut().enumerate() {
                ahead.step();
                let (mut sums, mut tap) = (bias[group], group);
                while tap < taps.len() {
                    for i in 0..GROUP {
                        sums[i] = simd.mul_add(taps[tap][i], weights[tap][i], sums[i]);
                    }
                    tap += pitch;
                }
                for i in 0..GROUP {
                    out[i] = if has_silu { silu(simd, sums[i]) } else { sums[i] };
                }
            }
        },
    );
}

/// `y / (1 + e^-y)`, from `e^-|y|`, which cannot overflow.
#[inline(always)]
fn silu<S: Simd>(simd: S, y: S::Vector) -> S::Vector {
    let (zero, one) = (simd.zero(), simd.splat(1.0));
    let small = exp(simd, simd.select_less(y, zero, y, simd.sub(zero, y)));
    simd.div(simd.select_less(y, zero, simd.mul(y, small), y), simd.add(one, small))
}
