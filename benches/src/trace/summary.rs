//! Tells sums from requests. A sum would pass for one huge request, and decide a whole replay.

use csv::StringRecord;

use super::{Fault, count::spelt_value, names, quoted};

/// Labels that mark a summary whatever its numbers are.
const LABELS: &[&str] =
    &["total", "totals", "grand total", "subtotal", "sum", "average", "mean", "median"];
/// With nothing else to go by, the sum of fewer rows than this is likelier to be a request.
const ROWS_BEYOND_CHANCE: usize = 3;

/// Refuses a benchmark's summary: lengths that are called totals, beside a count of several
/// requests or in a record that `is_alone` in its file.
pub(super) fn refuse_totals<'a>(
    [prompt, output]: [&str; 2],
    mut numbers: impl Iterator<Item = (&'a str, Option<f64>)>,
    is_alone: bool,
) -> Result<(), String> {
    if !names::are_totals([prompt, output]) {
        return Ok(());
    }
    let requests =
        numbers.find_map(|(name, number)| number.filter(|_| names::counts_requests(name)));
    match requests.map_or(is_alone, |requests| requests > 1.0) {
        false => Ok(()),
        true => Err(format!(
            "{prompt} and {output} are totals, so this is a summary of a run and not a request: \
             save each request's lengths, as `vllm bench serve --save-detailed` does"
        )),
    }
}

/// Refuses a table's row whose first cell says that it is a summary.
pub(super) fn refuse_label(row: &StringRecord) -> Result<(), String> {
    let label = row.iter().map(str::trim).find(|cell| !cell.is_empty()).unwrap_or_default();
    match LABELS.iter().any(|word| word.eq_ignore_ascii_case(label.trim_end_matches(':'))) {
        false => Ok(()),
        true => Err(format!("{} marks a summary and not a request: remove the row", quoted(label))),
    }
}

/// Finds a row of totals or averages by its arithmetic, so that its label may be in any language.
pub(super) struct Sums {
    /// The columns of the two lengths.
    columns: [usize; 2],
    /// The lengths of the rows so far, summed, and how many of those rows had any.
    lengths: [f64; 2],
    rows: usize,
    /// The first row, where some people keep their totals, and the byte at which it starts.
    first: Option<(usize, StringRecord)>,
    previous: StringRecord,
}

impl Sums {
    pub fn new(columns: [usize; 2]) -> Self {
        Self { columns, lengths: [0.0; 2], rows: 0, first: None, previous: StringRecord::new() }
    }

    /// Takes the next row. Fails if it summarizes those above, or the first sums up all the rest.
    pub fn add(&mut self, byte: usize, row: &StringRecord, is_last: bool) -> Result<(), Fault> {
        let refuse = |byte, others: usize, side: &str| {
            let cause = format!(
                "this row's lengths are the sums of the {others} rows {side}, so it is a row of \
                 totals and not a request: remove it"
            );
            Err(Fault { byte, cause })
        };
        let own = self.lengths_of(row);
        if own == self.lengths && self.is_no_chance(row, &self.previous, self.rows, is_last) {
            return refuse(byte, self.rows, "above");
        }
        if is_last && self.is_average(row) {
            let cause = format!(
                "this row's lengths are the averages of the {} rows above, and it has no time or \
                 id like theirs, so it is not a request: remove it",
                self.rows
            );
            return Err(Fault { byte, cause });
        }
        self.lengths = [0, 1].map(|i| self.lengths[i] + own[i]);
        self.rows += usize::from(own != [0.0; 2]);
        self.previous.clone_from(row);
        self.first.get_or_insert_with(|| (byte, row.clone()));

        let others = self.rows.saturating_sub(1);
        match self.first.as_ref().filter(|_| is_last) {
            Some((byte, first))
                if self.lengths_of(first).map(|length| 2.0 * length) == self.lengths
                    && self.is_no_chance(first, row, others, true) =>
            {
                refuse(*byte, others, "below")
            }
            _ => Ok(()),
        }
    }

    /// A cell that is no number equals nothing. It is refused when the row is read.
    fn lengths_of(&self, row: &StringRecord) -> [f64; 2] {
        self.columns
            .map(|i| row.get(i).and_then(|cell| spelt_value(cell.trim())).unwrap_or(f64::NAN))
    }

    /// A request may well be average, so the row must also lack the time or id that starts the
    /// one above, and the lengths must vary.
    fn is_average(&self, row: &StringRecord) -> bool {
        let own = self.lengths_of(row);
        let is_mean = |i: usize| (own[i] - self.lengths[i] / self.rows as f64).abs() < 1.0;
        let first_cells = row.get(0).zip(self.previous.get(0));
        (0..2).all(is_mean)
            && own != self.lengths_of(&self.previous)
            && first_cells.is_some_and(|(cell, usual)| is_word(cell) && !is_word(usual))
    }

    /// Whether a row that equals the sum of `others` rows is more than a request that happens to.
    fn is_no_chance(
        &self,
        row: &StringRecord,
        request: &StringRecord,
        others: usize,
        is_at_an_end: bool,
    ) -> bool {
        // A word or a blank stands where a request has its time or id, which has digits or is as
        // long as other ids.
        let is_label = |(cell, usual): (&str, &str)| {
            let (cell, usual) = (cell.trim(), usual.trim());
            let is_unlike = cell.chars().count() != usual.chars().count();
            is_word(cell) && (is_unlike || usual.contains(char::is_numeric))
        };
        let is_labelled = row.iter().zip(request).any(is_label);
        others >= 2 && is_labelled
            || others >= ROWS_BEYOND_CHANCE && is_at_an_end && !self.lengths.contains(&0.0)
    }
}

/// A blank counts as a word. `NaN` is a request's missing figure, and does not.
fn is_word(cell: &str) -> bool {
    !cell.contains(char::is_numeric) && cell.trim().parse::<f64>().is_err()
}
