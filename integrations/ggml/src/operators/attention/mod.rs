//! `FLASH_ATTN_EXT`: softmax attention.
//!
//! Q is `[dim, tokens, heads, streams]`, and each stream is a sequence. Its keys are a stream of the
//! cache, or the cells that its list names. The mask alone says which of them each token sees.

mod batch;
mod mask;

use std::{ffi::CStr, mem, sync::PoisonError};

use heedful::{DType, Inputs, KvFormat, KvTypes, Mask, Result, Spec, Tensor, TensorMut, ensure};
use mask::{Scores, Sight};

use super::{Example, Fill, Operator};
use crate::{engine::Engine, host::Host, report::is_test, tensor::Node};

const MASK: usize = 3;
const SINKS: usize = 4;
const CELLS: usize = 5;

/// ggml does this many multiply-adds in the time that we take to plan a node.
const FEWEST_PRODUCTS_PER_THREAD: usize = 160_000;
/// What ggml spends on a visible key besides its products, and on any entry of the mask, in their units.
const PER_SHOWN_KEY: usize = 128;
const PER_KEY: usize = 16;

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
        // Most of what ggml spends on a KV head's first query head, we spend too.
        let heads = scores.heads.saturating_sub(k.ne[2] * 3 / 4);
        let (all, per_shown_key) =
            (scores.rows() * scores.keys, q.ne[0] + node.ne[0] + PER_SHOWN_KEY);
        let is_quick = |shown: usize| {
            heads * (shown * per_shown_key + all * PER_KEY) < FEWEST_PRODUCTS_PER_THREAD * threads
        };
        // Only a short mask is counted.
        is_quick(0) && is_quick(node.optional(MASK).map_or(all, |mask| scores.count_shown(mask)))
    }

    fn run(host: &Host, engine: &Engine, node: &Node, out: &mut [f32]) -> Result<()> {
        // The fourth and fifth numbers are hints: a precision, and a bound on the visible keys.
        let sources = if host.has_cell_lists { 6 } else { 4 + usize::from(host.has_sinks) };
        node.check_known(sources, 4 + usize::from(host.has_top_k))?;
        let [q, k, v] = node.sources()?;
        let [scale, max_bias, softcap] = [0, 1, 2].map(|at| f32::from_bits(node.op_params[at]));
        let types = KvTypes { k: host.cache_type(k)?, v: host.cache_type(v)? };
        let queries = q.input("Q", DType::F32)?.transpose(1, 2)?;
        let (keys, values) = (k.stored("K", types.k)?, v.stored("V", types.v)?);

        let scores = scores(node, q, k);
        let spare_bias = || engine.spare_bias.lock().unwrap_or_else(PoisonError::into_inner);
        let Sight { ranges, lists, bias } = match node.optional(MASK) {
            Some(mask) => scores.read(mask, max_bias, || mem::take(&mut *spare_bias()))?,
            None => Sight::default(),
        };
        let (mut batch, is_paged) = batch::of(scores, k, node.optional(CELLS), ranges.as_ref())?;
        let tokens_together = if lists.is_some() { 1 } else { batch.shape().query_len };
        check_gains(types, scores.group * tokens_together)?;

        let cache = |tensor| match is_paged {
            true => Tensor::transpose(tensor, 1, 2)?.transpose(0, 1),
            false => Tensor::transpose(tensor, 1, 2),
        };
        let mut inputs = Inputs::new(queries, cache(keys)?, cache(values)?)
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
        if let Some(lists) = &lists {
            inputs = inputs.key_indices(lists.tensor(scores)?);
        }
        if let Some(bias) = &bias {
            inputs = inputs.bias(bias.tensor(scores)?);
        }
        let mut spec = Spec { page_size: is_paged.then_some(1), ..inputs.spec()? };
        if let Some(ranges) = ranges {
            // The count is rounded up to make few specs.
            spec = spec.with_key_ranges(ranges.most_per_query().next_power_of_two());
            batch.set_key_ranges(ranges);
        }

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
    Scores { streams, tokens, heads, group: heads / k.ne[2].max(1), keys }
}

/// The rarer blocks are slow to widen, which pays only if a key then has several `readers`.
fn check_gains(types: KvTypes, readers: usize) -> Result<()> {
    use KvFormat::{Elements, Q4_0, Q8_0};
    let is_quick = |format| matches!(format, Elements | Q8_0 | Q4_0);
    let gains = readers > 1 || (is_quick(types.k.format) && is_quick(types.v.format));
    ensure!(
        gains || is_test(),
        "it decodes from a {types} cache faster, with one head to a KV head. Try q8_0 or q4_0"
    );
    Ok(())
}
