//! Reading a list of workloads.

use std::{collections::HashSet, path::Path};

use heedful::{Error, Result, parse_json, read_text};
use serde_json::{Map, Value};

use super::{Heading, Work, Workload};
use crate::speed::{attention::AttentionWork, linear::LinearWork};

const MAX_FILE_BYTES: u64 = 64 << 20;

impl Workload {
    /// Prefill, encoder, decode and mixed steps with the shapes of well-known models.
    pub fn standard() -> Vec<Self> {
        parse(include_str!("../../../workloads/standard.json")).expect("a test parses this file")
    }

    /// Reads a file that holds a JSON list of workloads.
    pub fn read_all(path: &Path) -> Result<Vec<Self>> {
        parse(&read_text(path, MAX_FILE_BYTES)?).map_err(|message| Error::file(path, message))
    }
}

pub(super) fn parse(text: &str) -> Result<Vec<Workload>, String> {
    if !text.trim_start().starts_with('[') {
        return Err("a workloads file must be a JSON list, which starts with `[`".into());
    }
    let (mut workloads, mut names) = (Vec::new(), HashSet::new());
    for (fields, number) in parse_json::<Vec<Value>>(text)?.iter().zip(1..) {
        let name = fields["name"].as_str().map_or(format!("{number}"), |name| format!("{name:?}"));
        workloads.push(parse_one(fields).map_err(|why| format!("workload {name}: {why}"))?);
        if !names.insert(name.clone()) {
            return Err(format!("two workloads have the name {name}, but names must differ"));
        }
    }
    if workloads.is_empty() {
        return Err("the list is empty, but must have at least one workload".into());
    }

    let stand_alone = workloads.iter().filter(|workload| workload.beside().is_none());
    let stand_alone: HashSet<_> = stand_alone.map(Workload::name).collect();
    for Heading { name, beside, .. } in workloads.iter().map(|workload| &workload.heading) {
        if let Some(other) = beside.as_deref().filter(|other| !stand_alone.contains(other)) {
            return Err(format!(
                "workload {name:?}: beside is {other:?}, but must name a workload of this file \
                 that has no beside of its own"
            ));
        }
    }
    Ok(workloads)
}

fn parse_one(fields: &Value) -> Result<Workload, String> {
    let heading: Heading = parse_json(&fields.to_string())?;
    heading.check().map_err(|error| error.to_string())?;
    let mut fields: Map<_, _> = fields.as_object().cloned().ok_or("it must be an object")?;
    fields.retain(|key, _| !["name", "beside", "at_least"].contains(&key.as_str()));
    let work = match fields.remove("operation").filter(|name| name != "attention") {
        Some(operation) => Work::Linear(LinearWork::parse(&operation, fields)?),
        None => {
            let work: AttentionWork = parse_json(&Value::from(fields).to_string())?;
            Work::Attention(work.completed().map_err(|error| error.to_string())?.into())
        }
    };
    Ok(Workload { heading, work })
}
