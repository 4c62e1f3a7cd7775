//! Traces that are tables: a header, perhaps under a title, then a row for each request.

use csv::StringRecord;

use super::{Fault, Request, count, names, quoted};

const DELIMITERS: [u8; 4] = [b',', b';', b'\t', b'|'];
/// How far down the header is looked for.
const MAX_TITLE_LINES: usize = 100;
/// What a spreadsheet's user writes beside a sum, which would pass for one huge request.
const SUMMARY_LABELS: &[&str] =
    &["total", "totals", "grand total", "subtotal", "sum", "average", "mean", "median"];

pub(super) fn parse(text: &str) -> Result<Vec<Request>, Fault> {
    let Some(header) = Header::find(text)? else { return Ok(Vec::new()) };
    if let Some((byte, _)) = lines(&text[..header.byte]).find(|(_, line)| header.is_row(line)) {
        return Err(Fault {
            byte,
            cause: "this looks like a request, but is above the header".into(),
        });
    }

    let body = &text[header.byte..];
    let (mut reader, mut row) = (reader(body, header.delimiter), StringRecord::new());
    let mut requests = Vec::new();
    loop {
        // The reader skips empty lines, and the row starts after them.
        let rest = &body[reader.position().byte() as usize..];
        let here = Fault::at(text.len() - rest.trim_start_matches('\n').len());
        if !reader.read_record(&mut row).map_err(|error| here(error.to_string()))? {
            return Ok(requests);
        }
        // Files that were joined end to end repeat their header.
        let is_blank = row.iter().all(|cell| cell.trim().is_empty());
        if !is_blank && !header.is_repeated_by(&row) {
            requests.push(header.request(&row).map_err(here)?);
        }
    }
}

struct Header {
    byte: usize,
    delimiter: u8,
    names: StringRecord,
    /// The columns of the prompt's length and of the output's.
    columns: [usize; 2],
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
        let columns = names::locate(&trimmed(&names)).map_err(Fault::at(byte))?;
        Ok(Some(Self { byte, delimiter, names, columns, width }))
    }

    fn is_repeated_by(&self, row: &StringRecord) -> bool {
        self.columns.iter().all(|&i| row.get(i).map(str::trim) == Some(self.names[i].trim()))
    }

    fn is_row(&self, line: &str) -> bool {
        self.lengths(&split(line, self.delimiter)).is_ok()
    }

    fn request(&self, row: &StringRecord) -> Result<Request, String> {
        let mut swallowed = row.iter().flat_map(|cell| cell.lines().skip(1));
        if swallowed.any(|line| self.is_row(line)) {
            return Err(
                "a quote opens here, and takes in the rows below: close or remove it".into()
            );
        }
        let label = row.iter().map(str::trim).find(|cell| !cell.is_empty()).unwrap_or_default();
        if SUMMARY_LABELS.iter().any(|word| word.eq_ignore_ascii_case(label.trim_end_matches(':')))
        {
            return Err(format!(
                "{} marks a summary and not a request: remove the row",
                quoted(label)
            ));
        }
        self.lengths(row)
    }

    fn lengths(&self, row: &StringRecord) -> Result<Request, String> {
        // A cell too many or too few moves the lengths into other columns.
        if row.len() < self.width || width(row) > self.names.len() {
            return Err(format!(
                "the header has {} cells, but this row has {}: {}",
                self.width,
                row.len(),
                quoted(&trimmed(row).join(&char::from(self.delimiter).to_string()))
            ));
        }
        let names = self.columns.map(|column| self.names[column].trim());
        let comma_groups = self.delimiter == b',';
        let [prompt, output] =
            [0, 1].map(|i| count::parse(names[i], &row[self.columns[i]], comma_groups));
        Request::checked([prompt?, output?], names)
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
