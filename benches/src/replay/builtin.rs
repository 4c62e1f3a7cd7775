//! A model and a trace that are small enough to replay in moments on any device.

use heedful::{
    DType, Mask, Result, Spec,
    model::{Layer, Model},
};

use crate::trace::Request;

/// Four causal layers in f32, each with 4 query heads and 2 KV heads of size 64.
pub fn builtin_model() -> Result<Model> {
    Model::new([Layer::new(Spec::new(4, 2, 64, DType::F32), Mask::causal()); 4])
}

/// Requests without end, the same on every call. As in real traffic, most are short and a few long.
pub fn builtin_trace() -> impl Iterator<Item = Request> {
    let mut rng = fastrand::Rng::with_seed(0);
    let mut length = move |min: usize, doublings: u32| {
        let least = min << rng.u32(..doublings);
        rng.usize(least..2 * least)
    };
    std::iter::repeat_with(move || Request::new(length(16, 5), length(2, 4)))
}
