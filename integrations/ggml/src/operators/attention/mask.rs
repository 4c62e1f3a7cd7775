//! Turning ggml's dense mask into the cheapest thing that says the same.
//!
//! The mask is f16, `[keys, tokens, heads, streams]`, and repeats along its last two axes. It is
//! added to the scores, and -inf hides a key. Nothing tells when it has changed, so it is read anew
//! for every node, by all the threads.
//!
//! | A mask that | Becomes |
//! |---|---|
//! | Shows each token a few runs: causal, windows, sequences side by side | Key ranges |
//! | Shows scattered keys: top-k, interleaved sequences | Key lists |
//! | Shows most keys in many runs, or holds other numbers, as for ALiBi | A bias |

use std::ops::Range;

use half::slice::HalfFloatSliceExt;
use heedful::{DType, KeyRanges, Result, Tensor, ensure, f16, hal::reserve};

use crate::{
    report::is_test,
    team::for_each,
    tensor::{F16, Node},
};

const HIDDEN: u16 = f16::NEG_INFINITY.to_bits();
const MOST_RANGES: usize = 32;
/// A bias is f32 and has every head's slope in it, where ggml needs only its one mask.
const MOST_BIAS_BYTES: usize = 256 << 20;
/// Enough of a mask to be worth a barrier.
const ELEMENTS_PER_PART: usize = 1 << 16;
/// Elements that are tested together with no branch, which the compiler turns into vector code.
const STRIDE: usize = 32;
/// Lists are walked token by token, where other tokens share their keys. They gain if tokens are
/// fewer than this, or see less than one key in [`SPARSE`].
const MANY_TOKENS: usize = 8;
const SPARSE: usize = 4;
/// Below this, ggml spends most of its time on the mask, which it reads again for every head.
const VERY_SPARSE: usize = 64;

/// The shape of a node's scores. A *row* is one token of one stream.
#[derive(Clone, Copy)]
pub struct Scores {
    pub streams: usize,
    pub tokens: usize,
    pub heads: usize,
    /// Query heads to a KV head.
    pub group: usize,
    pub keys: usize,
}

/// What each row sees.
#[derive(Default)]
pub struct Sight {
    pub ranges: Option<KeyRanges>,
    pub lists: Option<PerRow<i32>>,
    pub bias: Option<PerRow<f32>>,
}

/// A tensor of `[streams, tokens, heads, len]`, with perhaps more values after it.
pub struct PerRow<T> {
    pub values: Vec<T>,
    heads: usize,
    len: usize,
}

impl<T: heedful::Element> PerRow<T> {
    pub fn tensor(&self, scores: Scores) -> Result<Tensor<'_>> {
        let shape = [scores.streams, scores.tokens, self.heads, self.len];
        Tensor::from_slice(&self.values[..shape.iter().product()], &shape)
    }
}

/// What one row of the mask shows, over all its heads.
#[derive(Clone, Default)]
struct Survey {
    shown: usize,
    /// From the first key that is shown to the last.
    span: Range<usize>,
    has_numbers: bool,
}

impl Scores {
    pub fn rows(self) -> usize {
        self.streams * self.tokens
    }

    fn fits(self, mask: &Node) -> bool {
        let [keys, tokens, heads, streams] = mask.ne;
        keys >= self.keys && tokens >= self.tokens && heads * streams > 0
    }

    fn row<T: bytemuck::Pod>(self, mask: &Node, row: usize, head: usize) -> &[T] {
        let (stream, token) = (row / self.tokens, row % self.tokens);
        &mask.row([token, head % mask.ne[2], stream % mask.ne[3]])[..self.keys]
    }

    fn rows_per_part(self) -> usize {
        ELEMENTS_PER_PART.div_ceil(self.keys)
    }

    /// The keys that the first head of every row sees. A mask that cannot be read hides none.
    pub fn count_shown(self, mask: &Node) -> usize {
        match mask.kind == F16 && mask.nb[0] == size_of::<f16>() && self.fits(mask) {
            true => (0..self.rows()).map(|row| count_shown(self.row(mask, row, 0))).sum(),
            false => self.rows() * self.keys,
        }
    }

    /// `room` gives memory for a bias, if one is needed.
    pub fn read(
        self,
        mask: &Node,
        max_bias: f32,
        room: impl FnOnce() -> Vec<f32>,
    ) -> Result<Sight> {
        let view = mask.input("the mask", DType::F16)?;
        ensure!(self.fits(mask), "the mask is {:?}, which is smaller than the scores", mask.ne);
        let is_shared = mask.ne[2] == 1;
        if is_shared && let Some(ranges) = self.ranges(view.select(1, 0)?)? {
            return Ok(Sight { ranges: Some(ranges), ..Sight::default() });
        }

        let mut surveys = vec![Survey::default(); self.rows()];
        self.for_each_row(&mut surveys, 1, |row, surveys| {
            (0..mask.ne[2]).for_each(|head| surveys[0].add(self.row(mask, row, head)));
        });
        let shown = surveys.iter().map(|row| row.shown).sum::<usize>() / mask.ne[2];
        let spanned: usize = surveys.iter().map(|row| row.span.len()).sum();
        let has_numbers = surveys.iter().any(|row| row.has_numbers);
        let is_sparse = shown * SPARSE < spanned;
        ensure!(is_shared || !is_sparse, "each head has a sparse mask of its own");

        let mut sight = Sight::default();
        if is_shared && (is_sparse || (self.tokens < MANY_TOKENS && !has_numbers)) {
            let gains = self.group > 1 || shown * VERY_SPARSE < self.rows() * self.keys;
            ensure!(
                gains || is_test(),
                "it reads scattered cells faster, with one head to a KV head"
            );
            sight.lists = Some(self.lists(mask, &surveys)?);
        } else {
            let ranges = sight.ranges.insert(KeyRanges::new());
            surveys.iter().for_each(|row| ranges.push([row.span.clone()]));
        }
        if has_numbers || sight.lists.is_none() {
            // A slope changes nothing in a mask of 0 and -inf.
            let max_bias = if has_numbers { max_bias } else { 0.0 };
            sight.bias = Some(self.bias(mask, max_bias, &surveys, room())?);
        }
        Ok(sight)
    }

    /// `mask` is `[streams, tokens, keys]`.
    fn ranges(self, mask: Tensor<'_>) -> Result<Option<KeyRanges>> {
        let (mask, step) = (mask.narrow(2, 0..self.keys)?, self.rows_per_part());
        let parts_per_stream = self.tokens.div_ceil(step);
        let read = |part: usize| {
            let (stream, first) = (part / parts_per_stream, part % parts_per_stream * step);
            let tokens = first..self.tokens.min(first + step);
            let rows = mask.select(0, stream % mask.shape()[0])?.narrow(0, tokens)?;
            KeyRanges::from_mask(rows, MOST_RANGES)
        };
        if self.streams * parts_per_stream == 1 {
            return read(0);
        }
        let mut parts = Vec::from_iter((0..self.streams * parts_per_stream).map(|_| Ok(None)));
        let together = (step / self.tokens).max(1);
        for_each(parts.chunks_mut(together).enumerate(), |(index, parts)| {
            parts.iter_mut().zip(index * together..).for_each(|(found, part)| *found = read(part));
        });
        let mut ranges = KeyRanges::new();
        for part in parts {
            let Some(part) = part? else { return Ok(None) };
            for runs in part.iter() {
                ranges.push(runs.iter().map(|run| run.start as usize..run.end as usize));
            }
        }
        Ok(Some(ranges))
    }

    fn lists(self, mask: &Node, surveys: &[Survey]) -> Result<PerRow<i32>> {
        // The length is part of the spec, so it is rounded up to make few specs.
        let longest = surveys.iter().map(|row| row.shown).max().unwrap_or(0).max(1);
        let len = longest.next_multiple_of((longest.next_power_of_two() / 16).max(16));
        let mut values = grown(Vec::new(), self.rows() * len, -1)?;
        self.for_each_row(&mut values, len, |row, list| {
            let span = surveys[row].span.clone();
            list_shown(&self.row(mask, row, 0)[span.clone()], span.start, list);
        });
        Ok(PerRow { values, heads: 1, len })
    }

    /// Only each row's span is written, as the rest is hidden by other means.
    fn bias(
        self,
        mask: &Node,
        max_bias: f32,
        surveys: &[Survey],
        room: Vec<f32>,
    ) -> Result<PerRow<f32>> {
        let heads = if max_bias > 0.0 || mask.ne[2] > 1 { self.heads } else { 1 };
        let len = self.rows() * heads * self.keys;
        let (bytes, most) = (len * size_of::<f32>(), MOST_BIAS_BYTES);
        ensure!(
            bytes <= most,
            "its mask needs a bias of over {} MiB. Use smaller batches",
            most >> 20
        );
        let slopes = Vec::from_iter((0..heads).map(|head| slope(max_bias, head, heads)));
        let mut values = grown(room, len, 0.0)?;
        self.for_each_row(&mut values[..len], heads * self.keys, |row, of_row| {
            let span = &surveys[row].span;
            for (head, bias) in of_row.chunks_mut(self.keys).enumerate() {
                let bias = &mut bias[span.clone()];
                self.row::<f16>(mask, row, head)[span.clone()].convert_to_f32_slice(bias);
                bias.iter_mut().for_each(|value| *value *= slopes[head]);
            }
        });
        Ok(PerRow { values, heads, len: self.keys })
    }

    /// Gives `work` each row, with its `len` elements of `out`.
    fn for_each_row<T: Send>(
        self,
        out: &mut [T],
        len: usize,
        work: impl Fn(usize, &mut [T]) + Sync,
    ) {
        let step = ELEMENTS_PER_PART.div_ceil(self.keys.max(len));
        for_each(out.chunks_mut(step * len).enumerate(), |(part, out)| {
            out.chunks_mut(len).zip(part * step..).for_each(|(out, row)| work(row, out));
        });
    }
}

impl Survey {
    fn add(&mut self, row: &[u16]) {
        let has_shown = |stride: &[u16]| count_shown(stride) > 0;
        let Some(first) = row.chunks(STRIDE).position(has_shown) else { return };
        let last = row.chunks(STRIDE).rposition(has_shown).unwrap_or(first);
        let span = first * STRIDE..row.len().min((last + 1) * STRIDE);
        let row = &row[span.clone()];
        self.span = match self.shown {
            0 => span,
            _ => self.span.start.min(span.start)..self.span.end.max(span.end),
        };
        self.shown += count_shown(row);
        self.has_numbers |= row.iter().fold(false, |any, &x| any | (x != HIDDEN) & (x << 1 != 0));
    }
}

fn count_shown(row: &[u16]) -> usize {
    // Sums as narrow as the elements keep the vectors full.
    let count = |part: &[u16]| part.iter().fold(0u16, |sum, &x| sum + u16::from(x != HIDDEN));
    row.chunks(1 << 15).map(|part| usize::from(count(part))).sum()
}

/// `row` starts at the key `first`, and `list` has room for all that it shows.
fn list_shown(row: &[u16], first: usize, list: &mut [i32]) {
    let mut places = list.iter_mut();
    for (stride, start) in row.chunks(STRIDE).zip((first..).step_by(STRIDE)) {
        let mut bits = shown_bits(stride);
        while bits != 0
            && let Some(place) = places.next()
        {
            *place = (start + bits.trailing_zeros() as usize) as i32;
            bits &= bits - 1;
        }
    }
}

/// A bit for each key of a stride. One product gathers eight bytes of 0 or 1 into its top byte.
fn shown_bits(stride: &[u16]) -> u32 {
    let mut flags = [0u8; STRIDE];
    flags.iter_mut().zip(stride).for_each(|(flag, &x)| *flag = u8::from(x != HIDDEN));
    let gather =
        |flags| (u64::from_le_bytes(flags).wrapping_mul(0x0102_0408_1020_4080) >> 56) as u8;
    u32::from_le_bytes(bytemuck::cast::<_, [[u8; 8]; 4]>(flags).map(gather))
}

/// ALiBi's slopes, with a second series for the heads past a power of two.
fn slope(max_bias: f32, head: usize, heads: usize) -> f32 {
    let first_series = 1 << heads.ilog2();
    let steps =
        if head < first_series { head as f32 + 1.0 } else { (head - first_series) as f32 + 0.5 };
    (-max_bias.max(0.0) * steps / first_series as f32).exp2()
}

/// At least `len` values, or an error where `resize` would abort.
fn grown<T: Clone>(mut values: Vec<T>, len: usize, value: T) -> Result<Vec<T>> {
    let more = len.saturating_sub(values.len());
    reserve(&mut values, more)?;
    values.resize(len.max(values.len()), value);
    Ok(values)
}
