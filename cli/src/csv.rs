//! Rows of CSV on stdout, which a spreadsheet can open safely.

use csv::{QuoteStyle, WriterBuilder};
use serde_json::Value;

use crate::output;

/// Prints one row. Null is an empty cell.
pub fn row<'a>(cells: impl IntoIterator<Item = &'a Value>) {
    let cells = Vec::from_iter(cells.into_iter().map(|cell| match cell {
        Value::Null => String::new(),
        Value::String(text) => as_text(text),
        other => other.to_string(),
    }));
    // Where a spreadsheet splits at semicolons, one outside quotes could start a formula.
    let has_semicolon = cells.iter().any(|cell| cell.contains(';'));
    let quotes = if has_semicolon { QuoteStyle::NonNumeric } else { QuoteStyle::Necessary };
    let mut writer = WriterBuilder::new().quote_style(quotes).from_writer(std::io::stdout());
    output::record(writer.write_record(&cells).map_err(Into::into).and_then(|()| writer.flush()));
}

/// Puts an apostrophe before what a spreadsheet would take for a formula, a number or a date.
fn as_text(text: &str) -> String {
    let is_formula = text.trim_start().starts_with(['=', '+', '-', '@']);
    let is_number = !text.contains(char::is_alphabetic) || text.parse::<f64>().is_ok();
    if is_formula || is_number { format!("'{text}") } else { text.into() }
}
