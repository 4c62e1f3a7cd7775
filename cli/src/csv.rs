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

/// The only words in what a spreadsheet takes for a truth value, a date or a time.
const VALUE_WORDS: &str = "true false am pm t z jan january feb february mar march apr april may \
    jun june jul july aug august sep sept september oct october nov november dec december";

/// Puts an apostrophe before what a spreadsheet would take for a formula or a value.
fn as_text(text: &str) -> String {
    let is_formula = text.trim_start().starts_with(['=', '+', '-', '@']);
    let mut words = text.split(|c: char| !c.is_alphabetic()).filter(|word| !word.is_empty());
    let is_in_values = |word| VALUE_WORDS.split(' ').any(|known| known.eq_ignore_ascii_case(word));
    let is_value = words.all(is_in_values) || text.parse::<f64>().is_ok();
    if is_formula || is_value { format!("'{text}") } else { text.into() }
}

#[cfg(test)]
mod tests {
    use super::as_text;

    #[test]
    fn only_what_a_spreadsheet_would_convert_gets_an_apostrophe() {
        for text in ["@sum", "1e5", "50%", "TRUE", "Sep2", "1-Mar", "9 PM", "2026-01-01T09:00Z"] {
            assert_eq!(as_text(text), format!("'{text}"));
        }
        for text in ["decode-2", "q8_0", "marching", "window 512"] {
            assert_eq!(as_text(text), text);
        }
    }
}
