//! The ranges of the patterns that models and engines use.

use std::ops::Range;

use super::{KeyRanges, RangePattern, key_index};
use crate::{Batch, Result, error::ensure};

impl KeyRanges {
    /// Causal attention, except that the tokens of a span all see each other: the images of
    /// Gemma 3 and PaliGemma, or the prompt of a prefix-LM. It takes one range a query.
    ///
    /// `spans` has a list of key ranges for each sequence. Plan with the mask that text has, such as
    /// [`Mask::sliding_window`](crate::Mask::sliding_window): its causality gives way to the spans.
    ///
    /// # Errors
    ///
    /// If there is not one list for each sequence, a span ends before it starts, the step ends
    /// inside a span, whose later keys are not yet stored, or the batch is beyond the
    /// [limits](crate::limits).
    pub fn from_spans(batch: &Batch, spans: &[impl AsRef<[Range<usize>]>]) -> Result<Self> {
        let sequences = one_for_each("spans", spans, batch)?;
        let mut ranges = Self::new().with_pattern(RangePattern::Spans);
        for (seq, ((own_keys, seq_len), spans)) in sequences.into_iter().zip(spans).enumerate() {
            let mut spans = spans.as_ref().to_vec();
            for (index, span) in spans.iter().enumerate() {
                ensure!(
                    span.start <= span.end,
                    "spans[{seq}][{index}] is {span:?}, but must not end before it starts"
                );
                ensure!(
                    span.end <= seq_len || span.start >= seq_len || own_keys.is_empty(),
                    "spans[{seq}][{index}] is {span:?}, but the sequence has {seq_len} keys so far: \
                     a span's tokens see each other, so one step must hold them all"
                );
            }
            spans.sort_unstable_by_key(|span| span.start);
            let mut spans = spans.into_iter().peekable();
            let mut end = 0;
            for own in own_keys {
                let past_own = key_index(own + 1);
                while let Some(span) = spans.next_if(|span| span.start < past_own) {
                    end = end.max(span.end);
                }
                ranges.push(Some(0..end.max(past_own)));
            }
        }
        ranges.checked()
    }

    /// Causal attention for the sequences whose flag is true, and full attention for the others.
    /// It takes one range a query, and takes the place of the mask's own causality.
    ///
    /// # Errors
    ///
    /// If there is not one flag for each sequence, or the batch is beyond the
    /// [limits](crate::limits).
    pub fn causal_for(batch: &Batch, causal: &[bool]) -> Result<Self> {
        let mut ranges = Self::new().with_pattern(RangePattern::Spans);
        for ((own_keys, _), &causal) in
            one_for_each("causal", causal, batch)?.into_iter().zip(causal)
        {
            for own in own_keys {
                ranges.push(Some(0..if causal { key_index(own + 1) } else { usize::MAX }));
            }
        }
        ranges.checked()
    }

    /// Causal attention to a sequence's `first` keys, and to a `window` of keys that ends with the
    /// query's own, as in StreamingLLM. It takes two ranges a query.
    ///
    /// The pages between the two may be freed: see
    /// [`Batch::push_paged`](crate::Batch::push_paged).
    ///
    /// # Errors
    ///
    /// If `window` is 0, or the batch is beyond the [limits](crate::limits).
    pub fn first_keys_and_window(batch: &Batch, first: usize, window: usize) -> Result<Self> {
        ensure!(window > 0, "window is 0, but must be at least 1");
        let window = i64::try_from(window).unwrap_or(i64::MAX);
        let mut ranges = Self::new();
        for own in batch.own_keys()?.into_iter().flat_map(|(own_keys, _)| own_keys) {
            let (start, end) = (key_index((own + 1).saturating_sub(window)), key_index(own + 1));
            ranges.push([0..first.min(end), start..end]);
        }
        ranges.checked()
    }

    /// Trees of draft tokens, for speculative decoding: a new token sees its sequence's context,
    /// its ancestors and itself.
    ///
    /// `parents` has an entry for each new token of the batch: its parent's index among its own
    /// sequence's new tokens, or -1 if it follows the context. A tree takes at most one range more
    /// than its depth. A prompt in the same batch is a chain, `-1, 0, 1, ..`, and takes one.
    ///
    /// Windows and chunks go by a token's depth in its tree. Planning refuses ALiBi on a branch.
    ///
    /// ```
    /// use heedful::{Batch, KeyRanges, Sequence};
    ///
    /// // After 100 keys, a root with two children.
    /// let batch = Batch::from_iter([Sequence::new(3, 103)]);
    /// let ranges = KeyRanges::from_parents(&batch, &[-1, 0, 0])?;
    /// assert_eq!(ranges.iter().last().unwrap(), [0..101, 102..103]);
    /// # Ok::<(), heedful::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// If there is not one entry for each new token, a parent does not come before its child, or
    /// the batch is beyond the [limits](crate::limits).
    pub fn from_parents(batch: &Batch, parents: &[impl Copy + Into<i64>]) -> Result<Self> {
        let (sequences, tokens) = (batch.own_keys()?, batch.shape().tokens);
        ensure!(
            parents.len() == tokens,
            "parents has {} entries, but the batch has {tokens} new tokens",
            parents.len()
        );
        let (mut ranges, mut seen) = (Self::new().with_pattern(RangePattern::Tree), Vec::new());
        for (own_keys, _) in sequences {
            let (first_token, context) = (ranges.queries(), 0..key_index(own_keys.start));
            for (index, own) in (0..).zip(own_keys) {
                let token = ranges.queries();
                let parent: i64 = parents[token].into();
                ensure!(
                    (-1..index).contains(&parent),
                    "parents[{token}] is {parent}, but must be -1 or one of the {index} new \
                     tokens before it in its sequence"
                );
                match usize::try_from(parent) {
                    Ok(parent) => {
                        let inherited = ranges.of_query(first_token + parent).iter();
                        seen.extend(inherited.map(|keys| keys.start as usize..keys.end as usize));
                    }
                    Err(_) => seen.push(context.clone()),
                }
                seen.push(key_index(own)..key_index(own + 1));
                ranges.push(seen.drain(..));
                ranges.check()?;
            }
        }
        ranges.checked()
    }
}

/// The batch's own keys, once `given` is known to have an entry for each sequence.
fn one_for_each<T>(name: &str, given: &[T], batch: &Batch) -> Result<Vec<(Range<i64>, usize)>> {
    let sequences = batch.own_keys()?;
    let (given, seqs) = (given.len(), sequences.len());
    ensure!(given == seqs, "{name} has {given} entries, but the batch has {seqs} sequences");
    Ok(sequences)
}
