//! Request traces: the length of each prompt and of its output, in order of arrival.
//!
//! A trace is a table or a list of JSON objects. Every row becomes a request or an error.

mod arrivals;
mod block_ids;
mod columns;
mod count;
mod json;
mod names;
mod summary;
mod table;

use std::{path::Path, time::Duration};

pub use block_ids::check_block_ids;
use heedful::{Error, Result, read_text};

/// Several times the largest public trace.
const MAX_TRACE_BYTES: u64 = 4 << 30;

/// One request of a trace. Either length may be 0, as it is for requests that failed.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Request {
    /// Tokens in the prompt.
    pub prompt_tokens: usize,
    /// Tokens that were generated.
    pub output_tokens: usize,
    /// When it came, after the trace's first request.
    pub arrival: Duration,
}

impl Request {
    /// A request of these lengths, which waits from the start.
    pub fn new(prompt_tokens: usize, output_tokens: usize) -> Self {
        Self { prompt_tokens, output_tokens, arrival: Duration::ZERO }
    }
}

/// A trace's requests, with what it says of the prefixes that they share.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Trace {
    /// The requests, in order of arrival.
    pub requests: Vec<Request>,
    /// For each request, Mooncake's `hash_ids`: an id for each block of its prompt, or none.
    /// Prompts whose ids begin alike begin with the same tokens.
    pub block_ids: Vec<Vec<u64>>,
    /// Why the requests have no arrival times, though the file seems to give some.
    pub unread_times: Option<String>,
}

/// A request as the file has it.
struct Record {
    request: Request,
    block_ids: Vec<u64>,
    arrival: Option<arrivals::Cell>,
}

impl Trace {
    /// Reads a trace of at least one request. The content decides the format.
    ///
    /// This takes Azure's and BurstGPT's CSV, Mooncake's JSON Lines, and any table or JSON list
    /// whose lengths have their usual names, also after a spreadsheet has saved it. Anything that
    /// is not a request, such as a row of totals, is an error that gives its line.
    pub fn read(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let text = read_text(path, MAX_TRACE_BYTES)?;
        match if json::recognises(&text) { json::parse(&text) } else { table::parse(&text) } {
            Ok(records) if records.is_empty() => {
                Err(Error::file(path, "the trace has no requests"))
            }
            Ok(records) => Ok(Self::in_order_of_arrival(records)),
            Err(Fault { byte, cause }) => {
                let line = text.bytes().take(byte).filter(|&byte| byte == b'\n').count() + 1;
                Err(Error::file(path, format!("line {line}: {cause}")))
            }
        }
    }

    fn in_order_of_arrival(mut records: Vec<Record>) -> Self {
        let cells = Vec::from_iter(records.iter_mut().filter_map(|record| record.arrival.take()));
        let times = match cells.len() {
            0 => Ok(Vec::new()),
            timed if timed == records.len() => arrivals::parse(&cells),
            timed => Err(format!("only {timed} of the {} requests have a time", records.len())),
        };
        for (record, &time) in records.iter_mut().zip(times.iter().flatten()) {
            record.request.arrival = time;
        }
        records.sort_by_key(|record| record.request.arrival);
        let (requests, block_ids) =
            records.into_iter().map(|it| (it.request, it.block_ids)).unzip();
        Self { requests, block_ids, unread_times: times.err() }
    }
}

/// What is wrong with a trace, and where in its text.
struct Fault {
    byte: usize,
    cause: String,
}

impl Fault {
    /// For `map_err`: places a cause at `byte`.
    fn at(byte: usize) -> impl Fn(String) -> Self {
        move |cause| Self { byte, cause }
    }
}

/// Text in quotes, cut to fit in a message.
fn quoted(text: &str) -> String {
    match text.char_indices().nth(60) {
        Some((end, _)) => format!("{:?}...", &text[..end]),
        None => format!("{text:?}"),
    }
}
