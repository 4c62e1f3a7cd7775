//! The memory and numbers of one launch, after they have been checked.

use bytemuck::{Pod, Zeroable};
use heedful_hal::{Memory, View, ViewMut};

use crate::CheckedBatch;

/// A checked tensor of four axes, the last of them contiguous.
///
/// The view starts at the first element and ends with the last. Its offset is a multiple of the
/// element's size, and no more alignment than that is promised. An axis of size 1 has stride 0,
/// which is how masks and biases broadcast. The elements of an output never overlap.
#[derive(Debug, Clone, Copy)]
pub struct Operand<V> {
    /// The bytes.
    pub view: V,
    /// Elements along each axis.
    pub shape: [usize; 4],
    /// Elements from one index to the next along the first three axes.
    pub strides: [usize; 3],
}

/// The arguments of attention. Each optional input is present just when the spec turns it on.
///
/// A key that a row does not see must not touch it, whatever K and V hold there.
#[derive(Debug)]
pub struct AttendArgs<'a, M: Memory + ?Sized> {
    /// The batch that the plan last lowered. The plan keeps it, so a back end need not.
    pub batch: &'a CheckedBatch,
    /// `[rows, tokens, q_heads, head_dim]`.
    pub q: Operand<View<'a, M>>,
    /// `[rows, tokens, kv_heads, head_dim]`, or with a cache `[pages, page_size, ..]`. In a block
    /// format the last axis holds a head's bytes, and every head starts at an even address.
    pub k: Operand<View<'a, M>>,
    /// Like `k`, with `v_head_dim`. It may be a view of the same memory.
    pub v: Operand<View<'a, M>>,
    /// Like `q`, with `v_head_dim`. Tokens that belong to no sequence must be left as they are.
    pub out: Operand<ViewMut<'a, M>>,
    /// `[rows, tokens, q_heads, 1]` in f32.
    pub lse: Option<Operand<ViewMut<'a, M>>>,
    /// The factor on `q . k`, with K's scale folded in.
    pub scale: f32,
    /// The factor on V.
    pub v_scale: f32,
    /// The cap on scores, which is positive.
    pub softcap: Option<f32>,
    /// `q_heads` contiguous f32 values.
    pub sinks: Option<View<'a, M>>,
    /// `q_heads` contiguous f32 values.
    pub alibi_slopes: Option<View<'a, M>>,
    /// `[rows, tokens, q_heads, keys]` in bytes, where zero hides a key.
    pub mask: Option<Operand<View<'a, M>>>,
    /// `[rows, tokens, q_heads, keys]` in f32.
    pub bias: Option<Operand<View<'a, M>>>,
    /// `[rows, tokens, kv_heads, entries]` in i32, with at most the spec's number of entries.
    ///
    /// Nothing has checked the values. An entry that is negative, or past the sequence's end, is
    /// skipped, and so is a listed key that its query does not see by position. A list is a set:
    /// an entry that is repeated counts once.
    pub key_indices: Option<Operand<View<'a, M>>>,
    /// Like `k`, in f32, with a last axis of the format's groups. Unused slots may hold NaN.
    pub k_scales: Option<Operand<View<'a, M>>>,
    /// Like `k_scales`, for V.
    pub v_scales: Option<Operand<View<'a, M>>>,
}

/// Where one token goes in a paged cache.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Slot {
    /// The page, or -1 for a token that is skipped.
    pub page: i32,
    /// The index within the page.
    pub offset: i32,
}

/// The arguments of an append, which stores `encode(new / scale)` and touches nothing else.
#[derive(Debug)]
pub struct AppendArgs<'a, M: Memory + ?Sized> {
    /// `[rows, tokens, kv_heads, dim]` in the spec's `dtype`.
    pub new: Operand<View<'a, M>>,
    /// `[pages, page_size, kv_heads, dim]`. In a block format the last axis holds a head's bytes.
    pub cache: Operand<ViewMut<'a, M>>,
    /// A [`Slot`] for each token of `new`, row after row, then skipped ones up to the bucket's
    /// `tokens`. No two name the same place.
    pub slots: View<'a, M>,
    /// The divisor, which is positive.
    pub scale: f32,
    /// The cache's scale tensor, just when its format has one. It applies after `scale`.
    pub scales: Option<AppendScales<'a, M>>,
}

/// The scales of a cache that is appended to: `[pages, page_size, kv_heads, groups]` in f32.
///
/// An element `x` is stored as `encode(x / s)`, or as zero where `s` is zero.
#[derive(Debug)]
pub enum AppendScales<'a, M: Memory + ?Sized> {
    /// `s` is read. Any axis but the last may have size 1, and is then broadcast.
    Given(Operand<View<'a, M>>),
    /// `s` is written for each token: its group's largest magnitude, divided by the type's
    /// [largest](crate::DType::largest) value. If the heads' axis has size 1, a group spans them.
    Computed(Operand<ViewMut<'a, M>>),
}

/// The arguments of a merge. A state whose `lse` is infinite adds nothing, whatever its `out` holds.
#[derive(Debug)]
pub struct MergeArgs<'a, M: Memory + ?Sized> {
    /// `[states, tokens, q_heads, v_head_dim]`, with at most the bucket's `tokens`.
    pub outs: Operand<View<'a, M>>,
    /// `[states, tokens, q_heads, 1]` in f32.
    pub lses: Operand<View<'a, M>>,
    /// `[1, tokens, q_heads, v_head_dim]`.
    pub out: Operand<ViewMut<'a, M>>,
    /// `[1, tokens, q_heads, 1]` in f32.
    pub lse: Option<Operand<ViewMut<'a, M>>>,
}
