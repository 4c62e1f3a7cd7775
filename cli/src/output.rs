//! Tables and progress bars for people, and JSON lines for programs.

use std::{
    fmt::Display,
    io::{self, ErrorKind, Write},
    sync::OnceLock,
};

use comfy_table::{Attribute, Cell, CellAlignment, Color, Row, Table, presets};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use serde_json::Value;

use crate::failure::{Failure, Outcome, Status};

/// Why stdout first refused something.
static LOST: OnceLock<String> = OnceLock::new();

/// Prints a line on stdout. If that fails, so does [`check`].
pub fn line(text: impl Display) {
    record(writeln!(io::stdout(), "{text}"));
}

/// Notes how a write to stdout went. A reader that has gone away, as `head` does, is no error.
pub fn record(written: io::Result<()>) {
    match written.and_then(|()| io::stdout().flush()) {
        Err(error) if error.kind() != ErrorKind::BrokenPipe => drop(LOST.set(error.to_string())),
        _ => {}
    }
}

/// Fails if anything that was printed on stdout has been lost.
pub fn check() -> Outcome {
    let lost = |why| Failure::new(Status::BadInput, format!("stdout cannot be written: {why}"));
    LOST.get().map_or(Ok(()), |why| Err(lost(why)))
}

/// Prints a line on stderr, where it does not disturb `--json`. If that fails, nowhere is left
/// to say so.
pub fn note(text: impl Display) {
    let _ = writeln!(io::stderr(), "{text}");
}

/// Prints one JSON object on a line of stdout.
pub fn json(object: &Value) {
    line(object);
}

/// Prints an aligned table. Columns from `first_number` on are aligned to the right.
pub fn table(header: &[&str], first_number: usize, rows: impl IntoIterator<Item: Into<Row>>) {
    let mut table = Table::new();
    table.load_style(presets::NOTHING);
    table.set_header(header.iter().map(|name| Cell::new(name).add_attribute(Attribute::Bold)));
    table.add_rows(rows);
    for (index, column) in table.column_iter_mut().enumerate() {
        column.set_padding((0, 2));
        if index >= first_number {
            column.set_cell_alignment(CellAlignment::Right);
        }
    }
    line(table.trim_fmt());
}

/// Prints objects as JSON lines, or the fields that `header` names as a [`table`].
pub fn records(as_json: bool, header: &[&str], first_number: usize, objects: &[Value]) {
    let text = |value: &Value| match value {
        Value::Null => "-".into(),
        Value::String(text) => text.clone(),
        other => other.to_string(),
    };
    let row = |object: &Value| Vec::from_iter(header.iter().map(|name| text(&object[name])));
    if as_json {
        objects.iter().for_each(json)
    } else {
        table(header, first_number, objects.iter().map(row))
    }
}

/// A cell that is green or red on a terminal.
pub fn verdict(text: &str, good: bool) -> Cell {
    Cell::new(text).fg(if good { Color::Green } else { Color::Red })
}

/// A bar on stderr that is drawn only on a terminal, and is cleared when it is dropped.
pub fn progress(task: &'static str, steps: u64) -> ProgressBar {
    let style = ProgressStyle::with_template("{prefix} {bar:30} {pos}/{len} {wide_msg}");
    ProgressBar::new(steps)
        .with_style(style.unwrap_or_else(|_| ProgressStyle::default_bar()))
        .with_prefix(task)
        .with_finish(ProgressFinish::AndClear)
}
