//! One step's sequences, and the slots of their states, as the caller gives them.

use crate::{Bucket, error::Shortage};

/// Some new tokens, the state that they continue, and where they leave it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[must_use]
pub struct StateSequence {
    /// New tokens. With none, the state is only copied.
    pub tokens: usize,
    /// The slot to start from, or `None` to start from zeros.
    pub from: Option<usize>,
    /// The slot for the final state, or `None` to drop it.
    pub to: Option<usize>,
    /// The row of the tensors that holds its tokens, and the first one's index there. Without this,
    /// they directly follow those of the sequence before.
    pub place: Option<[usize; 2]>,
}

impl StateSequence {
    /// Continues the state in `slot`, in place.
    pub fn new(tokens: usize, slot: usize) -> Self {
        Self::fork(tokens, slot, slot)
    }

    /// Starts from zeros, whatever `slot` holds, and leaves its state there.
    pub fn fresh(tokens: usize, slot: usize) -> Self {
        Self { to: Some(slot), ..Self::stateless(tokens) }
    }

    /// Continues the state in `from`, which stays as it is, and leaves its own in `to`.
    pub fn fork(tokens: usize, from: usize, to: usize) -> Self {
        Self { from: Some(from), ..Self::fresh(tokens, to) }
    }

    /// Starts from zeros, and keeps no state.
    pub fn stateless(tokens: usize) -> Self {
        Self { tokens, from: None, to: None, place: None }
    }

    /// Says where its tokens start, as a padded batch needs.
    pub fn at(self, row: usize, token: usize) -> Self {
        Self { place: Some([row, token]), ..self }
    }
}

/// The sequences of one step: prompts, decodes or both. It is checked when it is planned.
///
/// No slot may be written twice in a step. Any number of sequences may start from one slot, but not
/// from one that another sequence writes: [copy](crate::copy_pages) that one first.
///
/// ```
/// use heedful::linear::{StateBatch, StateSequence};
///
/// let mut batch = StateBatch::new();
/// batch.push(StateSequence::new(1, 7));
/// // A prompt that continues a cached prefix in slot 0, and caches its own first 64 tokens in slot 1.
/// batch.push_saving(StateSequence::fork(100, 0, 8), [(64, 1)]);
/// assert_eq!(batch.shape().tokens, 101);
/// ```
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct StateBatch {
    /// Each with where its saves end.
    sequences: Vec<(StateSequence, usize)>,
    saves: Vec<(usize, usize)>,
    pub(super) shortage: Shortage,
}

impl StateBatch {
    /// A batch with no sequences.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a sequence.
    pub fn push(&mut self, sequence: StateSequence) {
        self.push_saving(sequence, []);
    }

    /// Adds a sequence that also leaves its state on the way: for each `(after, slot)`, in `slot`
    /// after its first `after` tokens. These must rise, from 1 to its `tokens`.
    pub fn push_saving(
        &mut self,
        sequence: StateSequence,
        saves: impl IntoIterator<Item = (usize, usize)>,
    ) {
        self.shortage.extend(&mut self.saves, saves);
        self.shortage.extend(&mut self.sequences, [(sequence, self.saves.len())]);
    }

    /// Removes every sequence, and keeps the memory for the next step.
    pub fn clear(&mut self) {
        self.sequences.clear();
        self.saves.clear();
        self.shortage = Shortage::default();
    }

    /// Each sequence, with the `(after, slot)` of the saves that it was pushed with.
    pub fn sequences(&self) -> impl ExactSizeIterator<Item = (StateSequence, &[(usize, usize)])> {
        let mut start = 0;
        self.sequences.iter().map(move |&(sequence, end)| {
            (sequence, &self.saves[std::mem::replace(&mut start, end)..end])
        })
    }

    /// The smallest bucket that holds it. It has no keys.
    pub fn shape(&self) -> Bucket {
        let lengths = || self.sequences.iter().map(|(sequence, _)| sequence.tokens);
        let tokens = lengths().fold(0, usize::saturating_add);
        Bucket::new(self.sequences.len(), tokens, lengths().max().unwrap_or(0), 0)
    }
}

impl FromIterator<StateSequence> for StateBatch {
    fn from_iter<I: IntoIterator<Item = StateSequence>>(sequences: I) -> Self {
        let mut batch = Self::new();
        sequences.into_iter().for_each(|sequence| batch.push(sequence));
        batch
    }
}
