//! Masks that give each query one contiguous range of keys.

use std::ops::Range;

use heedful_hal::DeviceError;
use serde::{Deserialize, Serialize};

/// Which keys a query sees, by position. A key is visible if every rule that is set holds.
///
/// A mask is a few numbers, never a matrix, and keys that it hides cost nothing.
///
/// ```
/// # use heedful_kernels::Mask;
/// // The query at position 10 sees its own key, and the three before it.
/// assert_eq!(Mask::sliding_window(4).visible_positions(10), 7..11);
/// ```
#[derive(
    Debug, Clone, Copy, Default, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize,
)]
#[serde(default, deny_unknown_fields)]
#[must_use]
pub struct Mask {
    /// No key after the query's own position is visible.
    pub causal: bool,
    /// At most this many keys before the query's own are visible.
    pub window_left: Option<usize>,
    /// At most this many keys after the query's own are visible.
    pub window_right: Option<usize>,
    /// Positions are cut into chunks of this many, and nothing is visible across a cut.
    pub chunk: Option<usize>,
    /// Remembers a sliding window of no keys, so that planning can refuse it.
    #[serde(skip)]
    empty_window: bool,
}

impl Mask {
    /// Every query sees every key of its sequence: encoders and cross attention.
    pub fn full() -> Self {
        Self::default()
    }

    /// A query sees its own key and those before it.
    pub fn causal() -> Self {
        Self { causal: true, ..Self::default() }
    }

    /// A query sees `keys` keys in all, ending with its own.
    ///
    /// This is `sliding_window` in transformers and vLLM: causal, with `window_left = keys - 1`.
    pub fn sliding_window(keys: usize) -> Self {
        Self { window_left: keys.checked_sub(1), empty_window: keys == 0, ..Self::causal() }
    }

    /// Shows at most `keys` keys before the query's own, which is not counted.
    ///
    /// This is the left window of FlashAttention and FlashInfer.
    pub fn with_window_left(self, keys: usize) -> Self {
        Self { window_left: Some(keys), ..self }
    }

    /// Shows at most `keys` keys after the query's own, which is not counted.
    pub fn with_window_right(self, keys: usize) -> Self {
        Self { window_right: Some(keys), ..self }
    }

    /// Keeps attention inside chunks of `positions`, as Llama 4's local layers do.
    pub fn with_chunk(self, positions: usize) -> Self {
        Self { chunk: Some(positions), ..self }
    }

    /// Refuses a window or a chunk of nothing. Planning calls this.
    pub fn check(&self) -> Result<(), DeviceError> {
        let field = match self {
            Self { empty_window: true, .. } => "sliding_window",
            Self { chunk: Some(0), .. } => "chunk",
            _ => return Ok(()),
        };
        Err(DeviceError::Invalid(format!("{field} is 0, but must be at least 1")))
    }

    /// The key positions that a query at `position` may see, whether or not such keys exist.
    ///
    /// The range holds `position`, and neither of its ends falls as `position` rises.
    #[inline]
    pub fn visible_positions(&self, position: i64) -> Range<i64> {
        let signed = |count: usize| i64::try_from(count).unwrap_or(i64::MAX);
        let right = if self.causal { Some(0) } else { self.window_right };
        let mut start = self.window_left.map_or(i64::MIN, |n| position.saturating_sub(signed(n)));
        let mut last = right.map_or(i64::MAX, |n| position.saturating_add(signed(n)));
        if let Some(chunk) = self.chunk.map(|positions| signed(positions).max(1)) {
            let chunk_start = position.saturating_sub(position.rem_euclid(chunk));
            start = start.max(chunk_start);
            last = last.min(chunk_start.saturating_add(chunk - 1));
        }
        start..last.saturating_add(1)
    }
}
