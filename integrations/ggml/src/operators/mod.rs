//! ggml's operators, said in Heedful's terms.

mod attention;
mod convolution;
mod delta_net;

use std::ffi::CStr;

pub use attention::FlashAttention;
pub use convolution::Convolution;
pub use delta_net::DeltaNet;

use heedful::Result;

use crate::{engine::Engine, host::Host, tensor::Node};

pub trait Operator {
    /// The function that we stand in for.
    const SYMBOL: &CStr;
    /// What `ggml_op_name` calls it.
    const NAME: &CStr;
    /// What the user is told that it is.
    const TITLE: &str;

    /// Small nodes in the form of `real`, which show the meaning of all that [`run`](Self::run) reads.
    fn examples(host: &Host, real: &Node) -> Vec<Example>;

    /// Whether ggml would finish the node before we could gain. All its threads ask, so this is quick.
    fn is_small(node: &Node, threads: usize) -> bool;

    /// Computes the node into `out`. It writes nothing else, so after an error ggml can start afresh.
    fn run(host: &Host, engine: &Engine, node: &Node, out: &mut [f32]) -> Result<()>;
}

/// A node for a proof. Shapes are ggml's, innermost axis first.
pub struct Example {
    pub sources: Vec<Option<(Fill, [usize; 4])>>,
    pub params: Vec<u32>,
    pub result: [usize; 4],
}

/// What a source of an [`Example`] holds.
#[derive(Clone, Copy)]
pub enum Fill {
    /// f32 from -1 to 1.
    Floats,
    /// A quarter of that.
    Small,
    /// f32 from -1 to 0.
    Negative,
    /// f16 from -1 to 1.
    Halves,
    /// i32 from 0 to below this.
    Cells(i32),
}
