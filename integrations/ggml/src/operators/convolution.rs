//! `SSM_CONV`: the causal convolution before a delta rule or a Mamba layer.
//!
//! Its input has a row for each channel: the sequence's last `width - 1` inputs, then its new ones.

use std::ffi::CStr;

use heedful::{
    DType, Result, TensorMut, ensure,
    linear::{CausalConv, ConvInputs, ConvSpec, StateBatch, StateSequence},
};

use super::{Example, Fill, Operator};
use crate::{engine::Engine, host::Host, tensor::Node};

/// With fewer, turning the rows of channels round costs more than ggml's plain loop.
const FEWEST_TOKENS: usize = 4;
const FEWEST_OUTPUTS_PER_THREAD: usize = 8192;

pub struct Convolution;

impl Operator for Convolution {
    const SYMBOL: &CStr = c"ggml_compute_forward_ssm_conv";
    const NAME: &CStr = c"SSM_CONV";
    const TITLE: &str = "the causal convolution";

    fn examples(_: &Host, _: &Node) -> Vec<Example> {
        let sources =
            vec![Some((Fill::Floats, [3 + 5, 16, 2, 1])), Some((Fill::Floats, [4, 16, 1, 1]))];
        vec![Example { sources, params: Vec::new(), result: [16, 5, 2, 1] }]
    }

    fn is_small(node: &Node, threads: usize) -> bool {
        let outputs: usize = node.ne.iter().product();
        node.ne[1] < FEWEST_TOKENS || outputs < FEWEST_OUTPUTS_PER_THREAD * threads
    }

    fn run(_: &Host, engine: &Engine, node: &Node, out: &mut [f32]) -> Result<()> {
        node.check_known(2, 0)?;
        let ([x, weight], [channels, tokens, sequences, _]) = (node.sources()?, node.ne);
        let width = weight.ne[0];
        ensure!(
            x.ne == [width + tokens - 1, channels, sequences, 1]
                && weight.ne[1..] == [channels, 1, 1],
            "its input is {:?} and its weights are {:?}, for a result of {:?}",
            x.ne,
            weight.ne,
            node.ne
        );
        let x = x.input("its input", DType::F32)?.select(0, 0)?.transpose(1, 2)?;
        let weight = weight.input("its weight", DType::F32)?.select(0, 0)?.select(0, 0)?;
        let inputs = ConvInputs::new(x.narrow(1, width - 1..width - 1 + tokens)?, weight);
        let inputs = ConvInputs { initial: Some(x.narrow(1, 0..width - 1)?), ..inputs };

        let spec = ConvSpec { silu: false, ..ConvSpec::new(channels, width, DType::F32) };
        let sequence =
            |row| StateSequence { from: Some(row), ..StateSequence::stateless(tokens) }.at(row, 0);
        let batch = StateBatch::from_iter((0..sequences).map(sequence));
        let out = TensorMut::from_slice(out, &[sequences, tokens, channels])?;
        CausalConv::new(engine.runtime(), spec)?.plan(&batch)?.run(inputs, out, None)
    }
}
