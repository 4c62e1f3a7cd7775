//! `GATED_DELTA_NET`: the gated delta rule.
//!
//! The result is the output, and then `op_params[0]` sets of states, newest first: those after the
//! last token, those after the one before, and so on. Older ggmls have one set, and no such number.

use std::ffi::CStr;

use heedful::{
    DType, Result, Tensor, TensorMut, ensure,
    linear::{
        DeltaInputs, DeltaRule, DeltaSpec, Gate, HeadMap, StateBatch, StateOrder, StateSequence,
    },
};

use super::{Example, Fill, Operator};
use crate::{engine::Engine, host::Host, tensor::Node};

/// With fewer, moving the state in and out costs more than ggml's passes over it.
const FEWEST_TOKENS: usize = 3;
/// An update is one element of a state, for one token.
const FEWEST_UPDATES_PER_THREAD: usize = 1 << 15;

pub struct DeltaNet;

impl Operator for DeltaNet {
    const SYMBOL: &CStr = c"ggml_compute_forward_gated_delta_net";
    const NAME: &CStr = c"GATED_DELTA_NET";
    const TITLE: &str = "the gated delta rule";

    fn examples(_: &Host, real: &Node) -> Vec<Example> {
        let (dim, heads, tokens, sequences) = (16, 4, 3, 2);
        let counts_sets = real.op_params[0] != 0;
        let is_flat = real.sources().is_ok_and(|[_, _, v, _, _, state]| state.ne[0] != v.ne[0]);
        let state = if is_flat {
            [dim * dim * heads, 1, sequences, 1]
        } else {
            [dim, dim, heads, sequences]
        };
        let sets = if counts_sets { 2 } else { 1 };
        let by_token = |fill, len, heads| Some((fill, [len, heads, tokens, sequences]));
        let example = |gates| Example {
            sources: vec![
                by_token(Fill::Floats, dim, heads / 2),
                by_token(Fill::Small, dim, heads / 2),
                by_token(Fill::Floats, dim, heads),
                by_token(Fill::Negative, gates, heads),
                by_token(Fill::Floats, 1, heads),
                Some((Fill::Floats, state)),
            ],
            params: Vec::from_iter(counts_sets.then_some(sets as u32)),
            result: [dim * heads, (tokens + sets * dim) * sequences, 1, 1],
        };
        vec![example(1), example(dim)]
    }

    fn is_small(node: &Node, threads: usize) -> bool {
        node.optional(2).is_some_and(|v| {
            let updates = v.ne[0] * v.ne.iter().product::<usize>();
            v.ne[2] < FEWEST_TOKENS || updates < FEWEST_UPDATES_PER_THREAD * threads
        })
    }

    fn run(_: &Host, engine: &Engine, node: &Node, out: &mut [f32]) -> Result<()> {
        node.check_known(6, 1)?;
        let [q, k, v, g, beta, state] = node.sources()?;
        let ([dim, heads, tokens, sequences], sets) = (v.ne, node.op_params[0].max(1) as usize);
        ensure!(
            node.ne == [dim * heads, (tokens + sets * dim) * sequences, 1, 1],
            "its result is {:?}, which is not an output and {sets} sets of states",
            node.ne
        );
        let spec = DeltaSpec {
            gate: if g.ne[0] == 1 { Gate::Head } else { Gate::Channel },
            head_map: HeadMap::Tiled,
            state_order: StateOrder::ValueMajor,
            ..DeltaSpec::new(q.ne[1], heads, dim, dim, DType::F32)
        };
        let initial =
            Tensor::from_slice(state.contiguous("the state")?, &[sequences, heads, dim, dim])?;
        let (q, k) = (q.input("Q", DType::F32)?, k.input("K", DType::F32)?);
        let inputs = DeltaInputs::new(q, k, v.input("V", DType::F32)?)
            .g(g.input("the gate", DType::F32)?)
            .beta(beta.input("beta", DType::F32)?.select(3, 0)?);
        let inputs = DeltaInputs { initial: Some(initial), ..inputs };

        let mut batch = StateBatch::new();
        for row in 0..sequences {
            let earlier =
                (1..sets.min(tokens)).rev().map(|set| (tokens - set, set * sequences + row));
            batch.push_saving(StateSequence::new(tokens, row).at(row, 0), earlier);
        }
        let (out, states) = out.split_at_mut(sequences * tokens * heads * dim);
        let out = TensorMut::from_slice(out, &[sequences, tokens, heads, dim])?;
        let states = TensorMut::from_slice(states, &[sets * sequences, heads, dim, dim])?;
        DeltaRule::new(engine.runtime(), spec)?.plan(&batch)?.run(inputs, out, states)
    }
}
