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
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Request {
    /// Tokens in the prompt.
    pub prompt_tokens: usize,
    /// Tokens that were generated.
    pub output_tokens: usize,
    /// When it came, after the trace's first request.
    pub arrival: Duration,
    /// Mooncake's `hash_ids`: an id for each block of its prompt, or none. Prompts whose ids begin
    /// alike begin with the same tokens, which a replay caches.
    pub block_ids: Vec<u64>,
}

impl Request {
    /// A request of these lengths, which waits from the start.
    pub fn new(prompt_tokens: usize, output_tokens: usize) -> Self {
        Self { prompt_tokens, output_tokens, ..Self::default() }
    }
}

/// A trace's requests.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Trace {
    /// The requests, in order of arrival.
    pub requests: Vec<Request>,
    /// Why the requests have no arrival times, though the file seems to give some.
    pub unread_times: Option<String>,
}

/// A request as the file has it.
type Record = (Request, Option<arrivals::Cell>);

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

    fn in_order_of_arrival(records: Vec<Record>) -> Self {
        let (mut requests, cells): (Vec<_>, Vec<_>) = records.into_iter().unzip();
        let cells = Vec::from_iter(cells.into_iter().flatten());
        let times = match cells.len() {
            0 => Ok(Vec::new()),
            timed if timed == requests.len() => arrivals::parse(&cells),
            timed => Err(format!("only {timed} of the {} requests have a time", requests.len())),
        };
        for (request, &time) in requests.iter_mut().zip(times.iter().flatten()) {
            request.arrival = time;
        }
        requests.sort_by_key(|request| request.arrival);
        Self { requests, unread_times: times.err() }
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
