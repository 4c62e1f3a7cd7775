//! Request traces: the length of each prompt and of its output, in order of arrival.
//!
//! A trace is a table or a list of JSON objects. Every row becomes a request or an error.

mod count;
mod json;
mod names;
mod table;

use std::path::Path;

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

/// Reads a trace's requests, of which there is at least one. The content decides the format.
///
/// This takes Azure's and BurstGPT's CSV, Mooncake's JSON Lines, and any table or JSON list whose
/// lengths have their usual names, also after a spreadsheet has saved it.
pub fn read(path: impl AsRef<Path>) -> Result<Vec<Request>> {
    let path = path.as_ref();
    let text = read_text(path, MAX_TRACE_BYTES)?;
    let requests = if json::recognises(&text) { json::parse(&text) } else { table::parse(&text) };
    match requests {
        Ok(requests) if requests.is_empty() => Err(Error::file(path, "the trace has no requests")),
        Ok(requests) => Ok(requests),
        Err(Fault { byte, cause }) => {
            let line = text.bytes().take(byte).filter(|&byte| byte == b'\n').count() + 1;
            Err(Error::file(path, format!("line {line}: {cause}")))
        }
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
