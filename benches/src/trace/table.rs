//! Traces that are tables: a header, perhaps under a title, then a row for each request.

use csv::StringRecord;

use super::{
    Fault, Record,
    columns::Columns,
    count, names, quoted,
    summary::{self, Sums},
};

const DELIMITERS: [u8; 4] = [b',', b';', b'\t', b'|'];
/// How far down the header is looked for.
const MAX_TITLE_LINES: usize = 100;

pub(super) fn parse(text: &str) -> Result<Vec<Record>, Fault> {
    let Some(header) = Header::find(text)? else { return Ok(Vec::new()) };
    if let Some((byte, _)) = lines(&text[..header.byte]).find(|(_, line)| header.is_row(line)) {
        return Err(Fault {
            byte,
            cause: "this looks like a request, but is above the header".into(),
        });
    }

    let (mut records, mut sums) = (Vec::new(), Sums::new(header.columns.lengths));
    let mut rows = header.rows(text).peekable();
    while let Some((byte, row)) = rows.next() {
        let (here, is_last) = (Fault::at(byte), rows.peek().is_none());
        let row = row.map_err(|error| here(error.to_string()))?;
        summary::refuse_label(&row).map_err(&here)?;
        sums.add(byte, &row, is_last)?;
        records.push(header.request(&row, is_last && records.is_empty()).map_err(here)?);
    }
    Ok(records)
}

struct Header {
    byte: usize,
    delimiter: u8,
    names: StringRecord,
    columns: Columns,
    /// The columns up to the last that has a name.
    width: usize,
}

impl Header {
    /// The first line that names both lengths. `None` means that the text is blank.
    fn find(text: &str) -> Result<Option<Self>, Fault> {
        let written = lines(text).filter(|(_, line)| !line.trim().is_empty());
        // The line that is most like a header, with how many lengths and cells it has.
        let mut best: Option<((usize, usize), usize, u8, StringRecord)> = None;
        for (byte, line) in written.take(MAX_TITLE_LINES) {
            for delimiter in DELIMITERS {
                let cells = split(line, delimiter);
                let likeness = (names::lengths_named(&trimmed(&cells)), width(&cells));
                if best.as_ref().is_none_or(|(most, ..)| likeness > *most) {
                    best = Some((likeness, byte, delimiter, cells));
                }
            }
            if matches!(best, Some(((2, _), ..))) {
                break;
            }
        }
        let Some(((_, width), byte, delimiter, names)) = best else { return Ok(None) };
        let columns = Columns::locate(&trimmed(&names)).map_err(Fault::at(byte))?;
        Ok(Some(Self { byte, delimiter, names, columns, width }))
    }

    /// The rows that hold something, each with the byte at which it starts.
    fn rows(&self, text: &str) -> impl Iterator<Item = (usize, csv::Result<StringRecord>)> {
        let body = &text[self.byte..];
        let mut records = reader(body, self.delimiter).into_records();
        let all = std::iter::from_fn(move || {
            // The reader skips empty lines, and the row starts after them.
            let rest = &body[records.reader().position().byte() as usize..];
            Some((text.len() - rest.trim_start_matches('\n').len(), records.next()?))
        });
        // Files that were joined end to end repeat their header.
        all.filter(|(_, row)| {
            !row.as_ref().is_ok_and(|row| width(row) == 0 || self.is_repeated_by(row))
        })
    }

    fn is_repeated_by(&self, row: &StringRecord) -> bool {
        self.columns
            .lengths
            .iter()
            .all(|&i| row.get(i).map(str::trim) == Some(self.names[i].trim()))
    }

    fn is_row(&self, line: &str) -> bool {
        self.record(&split(line, self.delimiter)).is_ok()
    }

    /// The request in a row, which `is_alone` if the table has no other.
    fn request(&self, row: &StringRecord, is_alone: bool) -> Result<Record, String> {
        let mut swallowed = row.iter().flat_map(|cell| cell.lines().skip(1));
        if swallowed.any(|line| self.is_row(line)) {
            return Err(
                "a quote opens here, and takes in the rows below: close or remove it".into()
            );
        }
        let names = self.columns.length_names();
        let numbers = row.iter().map(|cell| count::spelt_value(cell.trim()));
        summary::refuse_totals(names, self.names.iter().zip(numbers), is_alone)?;
        self.record(row)
    }

    fn record(&self, row: &StringRecord) -> Result<Record, String> {
        // A cell too many or too few moves the lengths into other columns.
        if row.len() < self.width || width(row) > self.names.len() {
            return Err(format!(
                "the header has {} cells, but this row has {}: {}",
                self.width,
                row.len(),
                quoted(&trimmed(row).join(&char::from(self.delimiter).to_string()))
            ));
        }
        self.columns.record(&Vec::from_iter(row), self.delimiter == b',')
    }
}

/// Each line with the byte at which it starts.
fn lines(text: &str) -> impl Iterator<Item = (usize, &str)> {
    text.split_inclusive('\n').scan(0, |next, line| {
        let start = std::mem::replace(next, *next + line.len());
        Some((start, line))
    })
}

fn reader(text: &str, delimiter: u8) -> csv::Reader<&[u8]> {
    let mut builder = csv::ReaderBuilder::new();
    builder.has_headers(false).flexible(true).delimiter(delimiter).from_reader(text.as_bytes())
}

fn split(line: &str, delimiter: u8) -> StringRecord {
    reader(line, delimiter).into_records().flatten().next().unwrap_or_default()
}

fn trimmed(cells: &StringRecord) -> Vec<&str> {
    cells.iter().map(str::trim).collect()
}

/// The cells up to the last that is not blank.
fn width(cells: &StringRecord) -> usize {
    cells.len() - cells.iter().rev().take_while(|cell| cell.trim().is_empty()).count()
}
