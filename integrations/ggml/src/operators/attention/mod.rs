//! `FLASH_ATTN_EXT`: softmax attention.
//!
//! Q is `[dim, tokens, heads, streams]`, and each stream is a sequence. Its keys are a stream of the
//! cache, or the cells that its list names. The mask alone says which of them each token sees.

mod mask;

use std::{ffi::CStr, mem, sync::PoisonError};

use heedful::{Batch, DType, Inputs, KvTypes, Mask, Sequence, Spec, Tensor, TensorMut};
use mask::{Scores, Sight};

use super::{Example, Fill, Operator};
use crate::{Result, engine::Engine, ensure, host::Host, tensor::Node};

const MASK: usize = 3;
const SINKS: usize = 4;
const CELLS: usize = 5;

/// ggml does this many multiply-adds in the time that we take to plan a node.
const FEWEST_PRODUCTS_PER_THREAD: usize = 1 << 15;
/// What ggml spends on a visible key besides its products, and on a hidden one, in their units.
const PER_SHOWN_KEY: usize = 128;
const PER_HIDDEN_KEY: usize = 16;

pub struct FlashAttention;

impl Operator for FlashAttention {
    const SYMBOL: &CStr = c"ggml_compute_forward_flash_attn_ext";
    const NAME: &CStr = c"FLASH_ATTN_EXT";
    const TITLE: &str = "flash attention";

    fn examples(host: &Host, _: &Node) -> Vec<Example> {
        let (dim, tokens, heads, keys) = (32, 3, 6, 7);
        let example = |has_lists: bool| {
            let cache = Some((Fill::Halves, [dim, keys, 2, if has_lists { 1 } else { 2 }]));
            Example {
                sources: vec![
                    Some((Fill::Floats, [dim, tokens, heads, 2])),
                    cache,
                    cache,
                    // Older ggmls pad a mask's rows to 64.
                    Some((Fill::Halves, [keys, 64, 1, 2])),
                    host.has_sinks.then_some((Fill::Floats, [heads, 1, 1, 1])),
                    has_lists.then_some((Fill::Cells(keys as i32), [keys, 2, 1, 1])),
                ],
                params: [0.5, 2.0, 1.5].map(f32::to_bits).into(),
                result: [dim, heads, tokens, 2],
            }
        };
        std::iter::once(false).chain(host.has_cell_lists.then_some(true)).map(example).collect()
    }

    fn is_small(node: &Node, threads: usize) -> bool {
        let Ok([q, k]) = node.sources() else { return false };
        let scores = scores(node, q, k);
        let (all, limit) = (scores.rows() * scores.keys, FEWEST_PRODUCTS_PER_THREAD * threads);
        let work = |shown| {
            scores.heads * (shown * (q.ne[0] + node.ne[0] + PER_SHOWN_KEY) + all * PER_HIDDEN_KEY)
        };
        // Only a short mask is counted.
        work(0) < limit
            && work(node.optional(MASK).map_or(all, |mask| scores.count_shown(mask))) < limit
    }

    fn run(host: &Host, engine: &Engine, node: &Node, out: &mut [f32]) -> Result<()> {
        // The fourth and fifth numbers are hints: a precision, and a bound on the visible keys.
        let sources = if host.has_cell_lists { 6 } else { 4 + usize::from(host.has_sinks) };
        node.check_known(sources, 4 + usize::from(host.has_top_k))?;
        let [q, k, v] = node.sources()?;
        let [scale, max_bias, softcap] =
            [0, 1, 2].map(|index| f32::from_bits(node.op_params[index]));
        let scores = scores(node, q, k);
        let (mut batch, is_paged) = match node.optional(CELLS) {
            Some(cells) => listed_cells(scores, cells, k.ne[1])?,
            None => (streams(scores, k.ne[3])?, false),
        };
        let types = KvTypes { k: host.cache_type(k)?, v: host.cache_type(v)? };

        let cache = |name, tensor, stored| -> Result<_> {
            let by_stream = Node::stored(tensor, name, stored)?.transpose(1, 2)?;
            Ok(if is_paged { by_stream.transpose(0, 1)? } else { by_stream })
        };
        let queries = q.input("Q", DType::F32)?.transpose(1, 2)?;
        let mut inputs = Inputs::new(queries, cache("K", k, types.k)?, cache("V", v, types.v)?)
            .k_format(types.k.format)
            .v_format(types.v.format)
            .scale(scale);
        if softcap != 0.0 {
            inputs = inputs.softcap(softcap);
        }
        if let Some(sinks) = node.optional(SINKS) {
            inputs =
                inputs.sinks(Tensor::from_slice(sinks.contiguous("the sinks")?, &[scores.heads])?);
        }

        let spare_bias = || engine.spare_bias.lock().unwrap_or_else(PoisonError::into_inner);
        let sight = node
            .optional(MASK)
            .map(|mask| scores.read(mask, max_bias, || mem::take(&mut *spare_bias())));
        let Sight { ranges, lists, bias } = sight.transpose()?.unwrap_or_default();
        // The count of ranges is part of the spec, so it is rounded up to make few specs.
        let key_ranges = ranges.as_ref().map(|ranges| ranges.most_per_query().next_power_of_two());
        if let Some(ranges) = ranges {
            batch.set_key_ranges(ranges);
        }
        if let Some(lists) = &lists {
            inputs = inputs.key_indices(lists.tensor(scores)?);
        }
        if let Some(bias) = &bias {
            inputs = inputs.bias(bias.tensor(scores)?);
        }

        let spec = Spec { key_ranges, page_size: is_paged.then_some(1), ..inputs.spec()? };
        let [dim, heads, tokens, streams] = node.ne;
        let out = TensorMut::from_slice(out, &[streams, tokens, heads, dim])?;
        engine.plans.plan(spec, Mask::full(), batch)?.run(inputs, out)?;
        if let Some(bias) = bias {
            *spare_bias() = bias.values;
        }
        Ok(())
    }
}

fn scores(node: &Node, q: &Node, k: &Node) -> Scores {
    let [_, tokens, heads, streams] = q.ne;
    let keys = node.optional(CELLS).map_or(k.ne[1], |cells| cells.ne[0]);
    Scores { streams, tokens, heads, keys }
}

fn sequence(scores: Scores, stream: usize) -> Sequence {
    Sequence::new(scores.tokens, scores.keys).queries_at(stream, 0)
}

/// Neighbouring streams of Q may share one of the cache.
fn streams(scores: Scores, cached: usize) -> Result<Batch> {
    let streams = scores.streams;
    ensure!(streams.is_multiple_of(cached), "Q has {streams} streams, but K has {cached}");
    let place = |stream| sequence(scores, stream).keys_at(stream / (streams / cached), 0);
    Ok((0..streams).map(place).collect())
}

/// The batch of streams that list their cells in a cache of `cached`, and whether it is paged.
///
/// A list is a block table with one key to a page. But llama.cpp's are mostly just one run, which
/// is quicker to plan and to read. The mask hides padding, which is negative, so that may stand for
/// any cell.
fn listed_cells(scores: Scores, cells: &Node, cached: usize) -> Result<(Batch, bool)> {
    cells.input("the list of cells", DType::I32)?;
    let (shape, streams) = (&cells.ne[1..], scores.streams);
    ensure!(shape == [streams, 1, 1], "there are {shape:?} lists of cells, for {streams} streams");
    let lists = (0..streams).map(|stream| (sequence(scores, stream), cells.row([stream, 0, 0])));
    let as_run = |(sequence, list): (Sequence, &[i32])| {
        let first = usize::try_from(list[0]).ok().filter(|first| first + list.len() <= cached)?;
        let follows = |(index, &cell): (usize, &i32)| (cell < 0) | (cell == (first + index) as i32);
        let is_run = list.iter().enumerate().fold(true, |all, each| all & follows(each));
        is_run.then(|| sequence.keys_at(0, first))
    };
    if let Some(batch) = lists.clone().map(as_run).collect() {
        return Ok((batch, false));
    }
    let mut batch = Batch::new();
    lists.for_each(|(each, list)| batch.push_paged(each, list.iter().map(|&cell| cell.max(0))));
    Ok((batch, true))
}
