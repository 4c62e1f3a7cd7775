//! Request traces: the length of each prompt and of its output, in order of arrival.
//!
//! A trace is a table or a list of JSON objects. Every row becomes a request or an error.

mod block_ids;
mod count;
mod json;
mod names;
mod summary;
mod table;

use std::path::Path;

pub use block_ids::check_block_ids;
use heedful::{Error, Result, limits::MAX_KEYS, read_text};

/// Several times the largest public trace.
const MAX_TRACE_BYTES: u64 = 4 << 30;

/// One request of a trace. Either length may be 0, as it is for requests that failed.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub struct Request {
    /// Tokens in the prompt.
    pub prompt_tokens: usize,
    /// Tokens that were generated.
    pub output_tokens: usize,
}

impl Request {
    /// A request of these lengths.
    pub fn new(prompt_tokens: usize, output_tokens: usize) -> Self {
        Self { prompt_tokens, output_tokens }
    }

    /// A request that fits in one sequence, from the lengths under `names`.
    fn checked([prompt, output]: [usize; 2], names: [&str; 2]) -> Result<Self, String> {
        match prompt + output {
            ..=MAX_KEYS => Ok(Self::new(prompt, output)),
            sum => Err(format!("{} is {sum}, but the limit is {MAX_KEYS}", names.join(" + "))),
        }
    }
}

/// A trace's requests, with what it says of the prefixes that they share.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Trace {
    /// The requests, in order of arrival.
    pub requests: Vec<Request>,
    /// For each request, Mooncake's `hash_ids`: an id for each block of its prompt, or none.
    /// Prompts whose ids begin alike begin with the same tokens.
    pub block_ids: Vec<Vec<u64>>,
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
            Ok(trace) if trace.requests.is_empty() => {
                Err(Error::file(path, "the trace has no requests"))
            }
            Ok(trace) => Ok(trace),
            Err(Fault { byte, cause }) => {
                let line = text.bytes().take(byte).filter(|&byte| byte == b'\n').count() + 1;
                Err(Error::file(path, format!("line {line}: {cause}")))
            }
        }
    }

    fn push(&mut self, request: Request, block_ids: Vec<u64>) {
        self.requests.push(request);
        self.block_ids.push(block_ids);
    }
}

/// Reads just the requests of a [`Trace`].
pub fn read(path: impl AsRef<Path>) -> Result<Vec<Request>> {
    Ok(Trace::read(path)?.requests)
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
