//! The load-time check: fail now rather than while serving, and refuse nothing that would work.

use heedful_hal::DeviceError;
use heedful_kernels::{Kernels, Operation, Phase};

use super::{Layer, Model};
use crate::{
    Attention, Backend, Error, Mask, Result, Runtime,
    error::ensure,
    limits::{MAX_KEYS, check_range},
};

/// The longest requests that a server will admit.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct TokenLimits {
    max_input_tokens: usize,
    max_total_tokens: usize,
}

impl TokenLimits {
    /// Limits on a request's prompt, and on its prompt and output together.
    pub fn new(max_input_tokens: usize, max_total_tokens: usize) -> Result<Self> {
        check_range("max_total_tokens", max_total_tokens, 1..=MAX_KEYS)?;
        check_range("max_input_tokens", max_input_tokens, 1..=MAX_KEYS)?;
        ensure!(
            max_input_tokens <= max_total_tokens,
            "max_input_tokens is {max_input_tokens}, but must be at most max_total_tokens, which \
             is {max_total_tokens}"
        );
        Ok(Self { max_input_tokens, max_total_tokens })
    }

    /// The most keys that a sequence has in prefill.
    pub fn max_input_tokens(&self) -> usize {
        self.max_input_tokens
    }

    /// The most keys that a sequence has in decode.
    pub fn max_total_tokens(&self) -> usize {
        self.max_total_tokens
    }
}

impl Model {
    /// Checks that the device can serve the softmax attention of every request within `limits`.
    /// A hybrid's linear layers have [a check of their own](super::LinearLayers::check).
    ///
    /// A window or chunk that the limits never reach needs no support. Where one is reached and
    /// the device lacks it, the [`Unsupported`](Error::Unsupported) error gives the largest limit
    /// that would work.
    pub fn check<D: Backend>(&self, runtime: &Runtime<D>, limits: TokenLimits) -> Result<()> {
        for kind in self.kinds() {
            Attention::new(runtime, kind.spec)?;
            if kind.spec.page_size.is_some() {
                for operation in [Operation::AppendKeys, Operation::AppendValues] {
                    runtime.keys_for_tokens(operation, &kind.spec, 1)?;
                }
            }
        }
        for spec in self.layers().iter().filter_map(Layer::compressed_spec) {
            Attention::new(runtime, spec)?;
        }
        // An encoder never decodes, but its prompts of one token have the shape of a decode.
        let decode_keys = if self.is_encoder() { 1 } else { limits.max_total_tokens };
        let phases = [
            (Phase::Prefill, "max_input_tokens", limits.max_input_tokens),
            (Phase::Decode, "max_total_tokens", decode_keys),
        ];
        let mut refusals = Vec::new();
        for (phase, name, limit) in phases {
            refusals.extend(self.refusal(runtime.device(), phase, (name, limit))?);
        }
        if refusals.is_empty() { Ok(()) } else { Err(Error::Unsupported(refusals.join("; "))) }
    }

    /// Why the device would refuse the shortest sequence that it does in `phase`, within a limit.
    fn refusal<D: Backend>(
        &self,
        device: &D,
        phase: Phase,
        (name, limit): (&str, usize),
    ) -> Result<Option<String>> {
        let mut lengths = Vec::new();
        for (layer, mask) in self.layers().iter().map(|layer| layer.mask).enumerate() {
            // The rules in effect change only just past these lengths.
            let edges = spans(&mask).into_iter().flatten().chain([0]);
            lengths.extend(edges.filter(|&keys| keys < limit).map(|keys| (keys, layer, mask)));
        }
        lengths.sort_unstable();
        for (longest_served, layer, mask) in lengths {
            let mask = in_effect(&mask, longest_served + 1);
            match D::Source::check_mask(device, &self.layers()[layer].spec, &mask, phase) {
                Ok(()) => {}
                Err(DeviceError::Unsupported(reason)) => {
                    let layer = self.layer_indices()[layer];
                    return Ok(Some(match longest_served {
                        0 => format!("layer {layer} cannot be served at any length: {reason}"),
                        _ => format!(
                            "{name} is {limit}, but must be at most {longest_served} for layer \
                             {layer}: {reason}"
                        ),
                    }));
                }
                Err(other) => return Err(other.into()),
            }
        }
        Ok(None)
    }
}

/// The longest sequences from which the left window, the right window and the chunk hide nothing.
fn spans(mask: &Mask) -> [Option<usize>; 3] {
    let with_own_key = |window: usize| window.saturating_add(1);
    let window_right = mask.window_right.filter(|_| !mask.causal);
    [mask.window_left.map(with_own_key), window_right.map(with_own_key), mask.chunk]
}

/// The rules of `mask` that hide something in a sequence of `keys` keys.
fn in_effect(mask: &Mask, keys: usize) -> Mask {
    let [left, right, chunk] = spans(mask).map(|span| span.is_some_and(|span| span < keys));
    let mut rules = *mask;
    rules.window_left = mask.window_left.filter(|_| left);
    rules.window_right = mask.window_right.filter(|_| right);
    rules.chunk = mask.chunk.filter(|_| chunk);
    rules
}
