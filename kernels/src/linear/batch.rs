//! One step's sequences and the slots of their states, after they have been checked.

use bytemuck::{Pod, Zeroable};

/// A step of an operator that carries states. The records are plain data, so a GPU can take them
/// as they are.
///
/// No two sequences share a token, and no slot is saved to twice. When sequences start from the
/// pool that they save to, none starts from a slot that another saves to. A sequence may save to the
/// slot that it starts from, so it must read before it writes.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct CheckedStateBatch {
    /// At most the bucket's `seqs`.
    pub sequences: Vec<CheckedStateSequence>,
    /// Those of each sequence in turn. There are at most the bucket's `seqs + tokens`.
    pub saves: Vec<Save>,
}

/// Some new tokens, and the state that they continue.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct CheckedStateSequence {
    /// The row of the tensors that holds its tokens.
    pub row: u32,
    /// The index of its first token in that row.
    pub first_token: u32,
    /// How many tokens it has. With none, its state is only copied.
    pub tokens: u32,
    /// The slot that it starts from, or -1 to start from zeros and read nothing.
    pub from: i32,
    /// The index of its first [`Save`].
    pub first_save: u32,
    /// How many saves it has.
    pub saves: u32,
}

/// A place where a sequence leaves its state. The final state is one like any other.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Save {
    /// How many of its tokens the state has taken in. It never falls from one save to the next, and
    /// is 0 only in a sequence with no tokens.
    pub after: u32,
    /// The slot of the pool.
    pub slot: u32,
}

impl CheckedStateSequence {
    /// The slot that it starts from, unless it starts from zeros.
    pub fn start(&self) -> Option<usize> {
        usize::try_from(self.from).ok()
    }

    /// Its saves, in order.
    pub fn saves<'a>(&self, batch: &'a CheckedStateBatch) -> &'a [Save] {
        &batch.saves[self.first_save as usize..][..self.saves as usize]
    }
}
