//! Checking a batch once a step, and then each layer's tensors against it in constant time.

use heedful_hal::reserve;
use heedful_kernels::{CheckedStateBatch, CheckedStateSequence, Operand, Save, Span};

use super::StateBatch;
use crate::{
    Result,
    batch::check_tokens_apart,
    error::{bail, ensure},
    limits::{MAX_PAGES, MAX_SEQS, MAX_TOKENS, check_range},
    tensor::Axis,
};

/// A slot, and the sequence that names it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Use {
    slot: usize,
    sequence: usize,
}

/// What a batch asks of a layer's tensors.
#[derive(Debug, Default)]
pub(super) struct Needs {
    rows: usize,
    tokens: usize,
    last_read: Option<Use>,
    last_written: Option<Use>,
    /// A start from a slot that another sequence writes, and that sequence.
    race: Option<(Use, usize)>,
}

pub(super) fn check_batch(batch: &StateBatch, checked: &mut CheckedStateBatch) -> Result<Needs> {
    batch.shortage.check()?;
    let (count, mut needs) = (batch.sequences().len(), Needs::default());
    check_range("the number of sequences", count, 0..=MAX_SEQS)?;
    check_range("the number of tokens", batch.shape().tokens, 0..=MAX_TOKENS)?;
    checked.sequences.clear();
    checked.saves.clear();
    reserve(&mut checked.sequences, count)?;

    let mut next_place = [0; 2];
    for (index, (sequence, saves)) in batch.sequences().enumerate() {
        let ([row, start], tokens) = (sequence.place.unwrap_or(next_place), sequence.tokens);
        ensure!(
            row < MAX_TOKENS && start <= MAX_TOKENS - tokens,
            "sequence {index} has {tokens} tokens from {start} in row {row}, but there are at most \
             {MAX_TOKENS} rows, and as many tokens in each"
        );
        next_place = [row, start + tokens];
        if tokens > 0 {
            (needs.rows, needs.tokens) =
                (needs.rows.max(row + 1), needs.tokens.max(start + tokens));
        }
        let mut before = 0;
        for &(after, _) in saves {
            ensure!(
                before < after && after <= tokens,
                "sequence {index} saves its state after {after} tokens, but its saves must rise, \
                 from 1 to its {tokens} tokens"
            );
            before = after;
        }

        let first_save = checked.saves.len();
        reserve(&mut checked.saves, saves.len() + 1)?;
        for (after, slot) in saves.iter().copied().chain(sequence.to.map(|slot| (tokens, slot))) {
            note(&mut needs.last_written, slot, index)?;
            checked.saves.push(Save { after: after as u32, slot: slot as u32 });
        }
        sequence.from.map_or(Ok(()), |slot| note(&mut needs.last_read, slot, index))?;
        checked.sequences.push(CheckedStateSequence {
            row: row as u32,
            first_token: start as u32,
            tokens: tokens as u32,
            from: sequence.from.map_or(-1, |slot| slot as i32),
            first_save: first_save as u32,
            saves: (checked.saves.len() - first_save) as u32,
        });
    }
    check_tokens_apart(checked.sequences.iter().map(|each| {
        let [row, start, len] = [each.row, each.first_token, each.tokens].map(|x| x as usize);
        Span { row, start, len }
    }))?;
    Ok(Needs { race: check_slots_apart(checked)?, ..needs })
}

fn note(last: &mut Option<Use>, slot: usize, sequence: usize) -> Result<()> {
    ensure!(
        slot < MAX_PAGES,
        "sequence {sequence} names state slot {slot}, but a pool has at most {MAX_PAGES} slots"
    );
    *last = (*last).max(Some(Use { slot, sequence }));
    Ok(())
}

/// Refuses a slot that is written twice, and finds one that is read while another sequence writes it.
fn check_slots_apart(batch: &CheckedStateBatch) -> Result<Option<(Use, usize)>> {
    let mut written = Vec::new();
    reserve(&mut written, batch.saves.len())?;
    for (sequence, each) in batch.sequences.iter().enumerate() {
        written.extend(
            each.saves(batch).iter().map(|save| Use { slot: save.slot as usize, sequence }),
        );
    }
    written.sort_unstable();
    for [first, second] in written.array_windows() {
        ensure!(
            first.slot != second.slot,
            "state slot {} is repeated: sequence {} writes it, and so does sequence {}, but a slot \
             holds one state",
            first.slot,
            first.sequence,
            second.sequence
        );
    }
    Ok(batch.sequences.iter().enumerate().find_map(|(sequence, each)| {
        let slot = each.start()?;
        let writer =
            written[written.binary_search_by_key(&slot, |write| write.slot).ok()?].sequence;
        (writer != sequence).then_some((Use { slot, sequence }, writer))
    }))
}

impl Needs {
    /// The first two axes of the tensor that the others must match.
    pub fn token_axes(&self) -> [Axis; 2] {
        [Axis::AtLeast("rows", self.rows), Axis::AtLeast("tokens", self.tokens)]
    }

    /// Checks every slot against the number that its pool has, if that pool was given.
    pub fn check_pools<R, W>(
        &self,
        initial: &Option<Operand<R>>,
        states: &Option<Operand<W>>,
    ) -> Result<()> {
        let initial = initial.as_ref().map(|pool| pool.shape[0]);
        let states = states.as_ref().map(|pool| pool.shape[0]);
        let read = if initial.is_some() { ("initial", initial) } else { ("states", states) };
        let written = ("states", states);
        for (last, verb, (pool, slots)) in
            [(self.last_read, "starts from", read), (self.last_written, "writes", written)]
        {
            let Some(Use { slot, sequence }) = last else { continue };
            let lack = match slots {
                Some(slots) if slot < slots => continue,
                Some(slots) => format!("{pool} has {slots} slots"),
                None => format!("{pool} was not given"),
            };
            bail!("sequence {sequence} {verb} state slot {slot}, but {lack}");
        }
        match self.race.filter(|_| initial.is_none()) {
            Some((Use { slot, sequence }, writer)) => bail!(
                "sequence {sequence} starts from state slot {slot}, but sequence {writer} writes \
                 it in the same step: copy it to another slot first"
            ),
            None => Ok(()),
        }
    }
}

/// An optional input, which must be given just when the spec turns it on.
pub(super) fn just_when<T>(is_on: bool, name: &str, tensor: Option<T>) -> Result<Option<T>> {
    ensure!(!is_on || tensor.is_some(), "the spec has {name}, but none was given");
    ensure!(is_on || tensor.is_none(), "{name} was given, but the spec has none");
    Ok(tensor)
}
