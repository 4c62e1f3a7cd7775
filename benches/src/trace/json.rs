//! Traces that hold one JSON object for each request: a line each, or in one list.

use serde_json::{Deserializer, Map, Value};

use super::{Fault, Request, count, names};

/// The second line counts too, so that a stray first one is blamed, and not a missing header.
pub(super) fn recognises(text: &str) -> bool {
    let text = text.trim_start();
    let in_list = text.strip_prefix('[').map(str::trim_start);
    in_list.is_some_and(|rest| rest.starts_with(['{', ']']))
        || text.starts_with('{')
        || text.lines().nth(1).is_some_and(|line| line.starts_with("{\""))
}

pub(super) fn parse(text: &str) -> Result<Vec<Request>, Fault> {
    let mut rest = text.trim();
    let byte_of = |rest: &str| text.trim_end().len() - rest.len();
    let is_list = rest.starts_with('[');
    rest = &rest[usize::from(is_list)..];

    let mut requests = Vec::new();
    loop {
        rest = rest.trim_start_matches(|c: char| c.is_whitespace() || c == ',');
        let here = Fault::at(byte_of(rest));
        if rest == if is_list { "]" } else { "" } {
            return Ok(requests);
        }
        let mut objects = Deserializer::from_str(rest).into_iter();
        let object = objects.next().ok_or_else(|| here("the list ends with no ]".into()))?;
        let object = object.map_err(|error| here(syntax_cause(&error)))?;
        requests.push(request(&object).map_err(here)?);
        rest = &rest[objects.byte_offset()..];
    }
}

/// The parser's message without its position, which counts from the object and not the file.
fn syntax_cause(error: &serde_json::Error) -> String {
    let message = error.to_string();
    let cause = message.rsplit_once(" at line ").map_or(&*message, |(cause, _)| cause);
    format!("this is not a JSON object: {cause}")
}

fn request(object: &Map<String, Value>) -> Result<Request, String> {
    let keys: Vec<&str> = object.keys().map(String::as_str).collect();
    let names = names::locate(&keys)?.map(|index| keys[index]);
    let [prompt, output] = names.map(|name| match &object[name] {
        Value::String(text) => count::parse(name, text, false),
        other => count::parse(name, &other.to_string(), false),
    });
    Request::checked([prompt?, output?], names)
}
