//! Traces of JSON objects, a line each or in one list. An object is a request, or holds a list of
//! prompt lengths and a list of output lengths.

use csv::StringRecord;
use jiter::{Jiter, JiterError};

use super::{
    Fault, Record,
    columns::Columns,
    names,
    summary::{self, Sums},
};

/// How many of an object's fields are searched for the label of a row of totals.
const MAX_COLUMNS: usize = 16;

/// The text of an object's values at any depth, under dotted names such as `usage.prompt_tokens`.
type Fields<'a> = Vec<(String, &'a str)>;

/// The second line counts too, so that a stray first one is blamed, and not a missing header.
pub(super) fn recognises(text: &str) -> bool {
    let text = text.trim_start();
    let in_list = text.strip_prefix('[').map(str::trim_start);
    in_list.is_some_and(|rest| rest.starts_with(['{', ']']))
        || text.starts_with('{')
        || text.lines().nth(1).is_some_and(|line| line.starts_with("{\""))
}

pub(super) fn parse(text: &str) -> Result<Vec<Record>, Fault> {
    let skip_gap = |text| str::trim_start_matches(text, |c: char| c.is_whitespace() || c == ',');
    let mut rest = text.trim();
    let byte_of = |rest: &str| text.trim_end().len() - rest.len();
    let is_list = rest.starts_with('[');
    let ending = if is_list { "]" } else { "" };
    rest = skip_gap(&rest[usize::from(is_list)..]);

    let mut records = Vec::new();
    // The first object's names make a table of the rest, in which totals can be found.
    let mut table: Option<(Vec<String>, Sums)> = None;
    while rest != ending {
        let byte = byte_of(rest);
        let here = Fault::at(byte);
        if rest.is_empty() {
            return Err(here("the list ends with no ]".into()));
        }
        let (fields, len) = first_object(rest).map_err(|error| here(syntax_cause(error)))?;
        rest = skip_gap(&rest[len..]);
        let is_last = rest == ending;
        let found = records_of(&fields, table.is_none() && is_last).map_err(here)?;

        let (names, sums) = table.get_or_insert_with(|| {
            let names = fields.iter().take(MAX_COLUMNS).map(|(name, _)| name.clone());
            let sums = Sums::new([names.len(), names.len() + 1]);
            (names.collect(), sums)
        });
        if let [record] = &found[..] {
            sums.add(byte, &row(names, &fields, record), is_last)?;
        }
        records.extend(found);
    }
    Ok(records)
}

/// An object's value for each of `names`, blank if it has none, and then its request's lengths.
fn row(names: &[String], fields: &Fields<'_>, (request, _): &Record) -> StringRecord {
    let value_of =
        |name: &String| fields.iter().find(|field| field.0 == *name).map_or("", |field| field.1);
    let lengths = [request.prompt_tokens, request.output_tokens].map(|length| length.to_string());
    names.iter().map(value_of).chain(lengths.iter().map(String::as_str)).collect()
}

/// The fields of the object that `text` starts with, and the object's length.
fn first_object(text: &str) -> Result<(Fields<'_>, usize), JiterError> {
    // This bounds the depth, before `flatten` recurses.
    let object = value_text(&mut parser(text), text)?;
    let mut fields = Fields::new();
    flatten("", object, &mut fields).map(|()| (fields, object.len()))
}

fn flatten<'a>(prefix: &str, object: &'a str, fields: &mut Fields<'a>) -> Result<(), JiterError> {
    let mut parser = parser(object);
    let named = |key: &str| format!("{prefix}{key}");
    let mut next = parser.next_object()?.map(named);
    while let Some(name) = next {
        match value_text(&mut parser, object)? {
            inner if inner.starts_with('{') => flatten(&(name + "."), inner, fields)?,
            value => fields.push((name, value)),
        }
        next = parser.next_key()?.map(named);
    }
    Ok(())
}

/// The text of each entry, if `value` is a list that starts with a number.
fn list_of_numbers(value: &str) -> Option<Vec<&str>> {
    let (mut parser, mut entries) = (parser(value), Vec::new());
    let mut next = parser.next_array().ok()?;
    while next.is_some() {
        entries.push(value_text(&mut parser, value).ok()?);
        next = parser.array_step().ok()?;
    }
    entries.first()?.trim_matches('"').parse::<f64>().is_ok().then_some(entries)
}

/// A parser that also takes Python's `NaN` and `Infinity`.
fn parser(text: &str) -> Jiter<'_> {
    Jiter::new(text.as_bytes()).with_allow_inf_nan()
}

/// Passes over the next value of `text`, which `parser` reads.
fn value_text<'a>(parser: &mut Jiter<'_>, text: &'a str) -> Result<&'a str, JiterError> {
    let (kind, start) = (parser.peek()?, parser.current_index());
    parser.known_skip(kind).map(|()| &text[start..parser.current_index()])
}

/// The parser's message without its position, which counts from the object and not the file.
fn syntax_cause(error: JiterError) -> String {
    format!("this is not a JSON object: {}", error.error_type)
}

/// The requests of one object, which `is_alone` if it is the whole file.
fn records_of(fields: &Fields<'_>, is_alone: bool) -> Result<Vec<Record>, String> {
    // Lists that are not called lengths may be token ids, if anything else could be the requests.
    let single = fields.iter().filter(|(_, value)| !value.starts_with('['));
    let single = Vec::from_iter(single.map(|(name, _)| name.as_str()));
    let takes_any_lists = is_alone
        && !names::locate(&single).is_ok_and(|at| !names::are_totals(at.map(|i| single[i])));
    let (list_names, lists): (Vec<_>, Vec<_>) = (fields.iter())
        .filter(|(name, _)| takes_any_lists || names::says_lengths(name))
        .filter_map(|(name, value)| Some((name.as_str(), list_of_numbers(value)?)))
        .unzip();
    if names::lengths_named(&list_names) == 2 {
        return records_of_lists(&list_names, &lists);
    }

    let columns = Columns::locate(&Vec::from_iter(fields.iter().map(|(name, _)| name.as_str())))?;
    let numbers = fields.iter().map(|(name, value)| (name.as_str(), value.parse().ok()));
    summary::refuse_totals(columns.length_names(), numbers, is_alone)?;
    let cells = Vec::from_iter(fields.iter().map(|(_, value)| value.trim_matches('"')));
    Ok(vec![columns.record(&cells, false)?])
}

/// Lists that are as long as those of the lengths are the columns of a table.
fn records_of_lists(names: &[&str], lists: &[Vec<&str>]) -> Result<Vec<Record>, String> {
    let [prompt, output] = names::locate(names)?;
    let [prompts, outputs] = [lists[prompt].len(), lists[output].len()];
    if prompts != outputs {
        let [prompt, output] = [names[prompt], names[output]];
        return Err(format!("{prompt} has {prompts} entries, but {output} has {outputs}"));
    }
    let (names, lists): (Vec<&str>, Vec<_>) =
        names.iter().zip(lists).filter(|(_, list)| list.len() == prompts).unzip();
    let columns = Columns::locate(&names)?;
    let record = |index: usize| {
        let cells = Vec::from_iter(lists.iter().map(|list| list[index].trim_matches('"')));
        columns
            .record(&cells, false)
            .map_err(|why| why.replacen(" is ", &format!("[{index}] is "), 1))
    };
    (0..prompts).map(record).collect()
}
