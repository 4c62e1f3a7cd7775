//! Reading a list of workloads.

use std::{collections::HashSet, path::Path};

use heedful::{Error, Result, bail, ensure, parse_json, read_text};
use serde_json::Value;

use super::{Work, Workload};
use crate::{
    from_json,
    speed::{attention::AttentionWork, linear::LinearWork},
};

const MAX_FILE_BYTES: u64 = 64 << 20;

/// The keys that say nothing of the work.
#[derive(serde::Deserialize)]
#[serde(expecting = "an object that describes a workload")]
struct Heading {
    name: String,
    beside: Option<String>,
    at_least: Option<f64>,
}

impl Workload {
    /// Prefill, encoder, decode and mixed steps with the shapes of well-known models.
    pub fn standard() -> Vec<Self> {
        parse(include_str!("../../../workloads/standard.json")).expect("a test parses this file")
    }

    /// Reads a file that holds a JSON list of workloads.
    pub fn read_all(path: &Path) -> Result<Vec<Self>> {
        parse(&read_text(path, MAX_FILE_BYTES)?).map_err(|why| Error::file(path, why))
    }
}

pub(super) fn parse(text: &str) -> Result<Vec<Workload>> {
    let is_list = text.trim_start().starts_with('[');
    ensure!(is_list, "a workloads file must be a JSON list, which starts with `[`");
    let (mut workloads, mut names) = (Vec::new(), HashSet::new());
    for (fields, number) in parse_json::<Vec<Value>>(text).map_err(Error::Invalid)?.iter().zip(1..)
    {
        let name = fields["name"].as_str().map_or(format!("{number}"), |name| format!("{name:?}"));
        workloads.push(parse_one(fields).or_else(|why| bail!("workload {name}: {why}"))?);
        ensure!(
            names.insert(name.clone()),
            "two workloads have the name {name}, but names must differ"
        );
    }
    ensure!(!workloads.is_empty(), "the list is empty, but must have at least one workload");

    let stand_alone = workloads.iter().filter(|workload| workload.beside.is_none());
    let stand_alone: HashSet<_> = stand_alone.map(|workload| &workload.name).collect();
    for Workload { name, beside, .. } in &workloads {
        if let Some(other) = beside.as_ref().filter(|other| !stand_alone.contains(other)) {
            bail!(
                "workload {name:?}: beside is {other:?}, but must name a workload of this file \
                 that has no beside of its own"
            );
        }
    }
    Ok(workloads)
}

fn parse_one(fields: &Value) -> Result<Workload> {
    let Heading { name, beside, at_least } = from_json(fields)?;
    let is_a_line = !name.trim().is_empty() && !name.contains(char::is_control);
    ensure!(is_a_line, "name is {name:?}, but must be a line of text");
    if let Some(ratio) = at_least {
        ensure!(ratio > 0.0, "at_least is {ratio}, but must be a positive number");
        ensure!(beside.is_some(), "at_least is a ratio of two speeds, so it needs beside");
    }
    let Value::Object(mut fields) = fields.clone() else { bail!("it must be an object") };
    fields.retain(|key, _| !["name", "beside", "at_least"].contains(&key.as_str()));
    let work = match fields.remove("operation").filter(|name| name != "attention") {
        Some(operation) => Work::Linear(LinearWork::parse(&operation, fields)?),
        None => Work::Attention(from_json::<AttentionWork>(&fields.into())?.completed()?.into()),
    };
    Ok(Workload { name, beside, at_least, work })
}
