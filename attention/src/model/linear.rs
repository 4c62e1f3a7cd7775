//! A hybrid's layers of the gated delta rule.

use crate::{
    Backend, Result, Runtime,
    linear::{CausalConv, ConvSpec, DeltaRule, DeltaSpec},
};

/// The layers of a [`Model`](super::Model) that have the [gated delta rule](crate::linear), as
/// those of Qwen3.5 and Kimi Linear do. They are all alike.
///
/// ```
/// let model = heedful::model::Model::from_json(r#"{"model_type": "qwen3_next"}"#)?;
/// let linear = model.linear().expect("three layers in four");
/// assert_eq!((linear.indices.len(), linear.rule.v_heads, linear.conv.channels), (36, 32, 8192));
/// # Ok::<(), heedful::Error>(())
/// ```
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct LinearLayers {
    /// Their indices in the network.
    pub indices: Vec<usize>,
    /// The convolution over Q, K and V, which comes first.
    pub conv: ConvSpec,
    /// The rule.
    pub rule: DeltaSpec,
}

impl LinearLayers {
    /// The bytes of one sequence's two states in one layer, however long it is.
    pub fn state_bytes(&self) -> usize {
        self.conv.state_bytes() + self.rule.state_bytes()
    }

    /// Checks that the device can serve both operators.
    pub fn check<D: Backend>(&self, runtime: &Runtime<D>) -> Result<()> {
        DeltaRule::new(runtime, self.rule)?;
        CausalConv::new(runtime, self.conv).map(drop)
    }
}
