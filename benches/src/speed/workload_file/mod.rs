//! Reading workloads from JSON, with errors in the file's own terms.

use std::{collections::HashSet, ops::Range, path::Path};

use heedful::{Batch, Error, KeyRanges, Mask, Result, Spec, read_text};
use serde::Deserialize;
use serde_json::Value;

use super::{MAX_FILE_BYTES, Workload, file_values::*, visible::of_each_token, workload::Lengths};
use crate::KvTypes;

const SEQS: Kind<Vec<Value>> = Kind("a list of [new tokens, keys]", |v| v.as_array().cloned());
const LENGTHS: Kind<[usize; 2]> = Kind("two whole numbers, [new tokens, keys]", pair);
const RANGES: Kind<Vec<Range<usize>>> = Kind("a list of [start, end]", |value| {
    list_of(value, |range| pair(range).map(|[start, end]| start..end))
});
const PARENTS: Kind<Vec<i64>> = Kind("a list of whole numbers", |v| list_of(v, Value::as_i64));

/// Serde refuses unknown and repeated keys. Values are converted here, so that errors name them.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "an object that describes a workload")]
struct Fields {
    name: Value,
    q_heads: Value,
    kv_heads: Value,
    head_dim: Value,
    v_head_dim: Value,
    dtype: Value,
    kv_dtype: Value,
    k_dtype: Value,
    v_dtype: Value,
    latent: Value,
    page_size: Value,
    head_major: Value,
    layers: Value,
    seqs: Value,
    causal: Value,
    window_left: Value,
    window_right: Value,
    chunk: Value,
    scale: Value,
    softcap: Value,
    sinks: Value,
    alibi: Value,
    mask: Value,
    bias: Value,
    key_ranges: Value,
    key_lists: Value,
    shared_prefix: Value,
    by_hand: Value,
    invariant: Value,
    beside: Value,
    at_least: Value,
}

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

fn parse(text: &str) -> Parsed<Vec<Workload>> {
    if !text.trim_start().starts_with('[') {
        return Err("a workloads file must be a JSON list, which starts with `[`".into());
    }
    let list: Vec<Fields> = serde_json::from_str(text).map_err(|error| error.to_string())?;
    if list.is_empty() {
        return Err("the list is empty, but must have at least one workload".into());
    }
    let mut names = HashSet::new();
    let convert = |(index, fields): (usize, &Fields)| {
        let name = required("name", &fields.name, NAME)
            .map_err(|message| format!("workload {}: {message}", index + 1))?;
        if !names.insert(name.clone()) {
            return Err(format!("two workloads have the name {name:?}, but names must differ"));
        }
        fields.to_workload(&name).map_err(|message| format!("workload {name:?}: {message}"))
    };
    let workloads: Vec<_> = list.iter().enumerate().map(convert).collect::<Parsed<_>>()?;

    let stand_alone = workloads.iter().filter(|workload| workload.beside.is_none());
    let stand_alone: HashSet<_> = stand_alone.map(Workload::name).collect();
    for Workload { name, beside, .. } in &workloads {
        if let Some(other) = beside.as_deref().filter(|other| !stand_alone.contains(other)) {
            return Err(format!(
                "workload {name:?}: beside is {other:?}, but must name a workload of this file \
                 that has no beside of its own"
            ));
        }
    }
    Ok(workloads)
}

impl Fields {
    fn to_workload(&self, name: &str) -> Parsed<Workload> {
        let mut mask = Mask::full();
        mask.causal = is_on("causal", &self.causal)?;
        mask.window_left = optional("window_left", &self.window_left, COUNT)?;
        mask.window_right = optional("window_right", &self.window_right, COUNT)?;
        mask.chunk = optional("chunk", &self.chunk, COUNT)?;
        let layers = optional("layers", &self.layers, COUNT)?.unwrap_or(1);
        let softcap = optional("softcap", &self.softcap, POSITIVE)?;
        let mut spec = self.spec()?;
        spec.softcap = softcap.is_some();

        let in_words = |error: Error| error.to_string();
        let mut workload =
            Workload::draft(name, spec, mask, layers, &self.lengths()?).map_err(in_words)?;
        workload.scale = optional("scale", &self.scale, POSITIVE)?;
        workload.softcap = softcap.unwrap_or(workload.softcap);
        workload.head_major = is_on("head_major", &self.head_major)?;
        workload.latent = is_on("latent", &self.latent)?;
        workload.shared_prefix =
            optional("shared_prefix", &self.shared_prefix, COUNT)?.unwrap_or(0);
        workload.by_hand = is_on("by_hand", &self.by_hand)?;
        self.add_sparsity(&mut workload)?;

        workload.beside = optional("beside", &self.beside, NAME)?;
        workload.at_least =
            optional("at_least", &self.at_least, POSITIVE)?.and(self.at_least.as_f64());
        if workload.at_least.is_some() && workload.beside.is_none() {
            return Err("at_least is a ratio of two speeds, so it needs beside".into());
        }
        workload.checked().map_err(in_words)
    }

    fn spec(&self) -> Parsed<Spec> {
        let dtype = required("dtype", &self.dtype, QUERY_TYPE)?;
        let mut spec = Spec::new(
            required("q_heads", &self.q_heads, COUNT)?,
            required("kv_heads", &self.kv_heads, COUNT)?,
            required("head_dim", &self.head_dim, COUNT)?,
            dtype,
        );
        let mut types =
            optional("kv_dtype", &self.kv_dtype, KV_TYPES)?.unwrap_or(KvTypes::of(&spec));
        types.k = optional("k_dtype", &self.k_dtype, KV_TYPE)?.unwrap_or(types.k);
        types.v = optional("v_dtype", &self.v_dtype, KV_TYPE)?.unwrap_or(types.v);
        spec = types.apply(spec);
        spec.v_head_dim = optional("v_head_dim", &self.v_head_dim, COUNT)?.unwrap_or(spec.head_dim);
        spec.page_size = optional("page_size", &self.page_size, COUNT)?;
        spec.sinks = is_on("sinks", &self.sinks)?;
        spec.alibi = is_on("alibi", &self.alibi)?;
        spec.invariant = is_on("invariant", &self.invariant)?;
        Ok(spec)
    }

    fn lengths(&self) -> Parsed<Vec<[usize; 2]>> {
        let seqs = required("seqs", &self.seqs, SEQS)?;
        let lengths = |(index, seq)| required(&format!("seqs[{index}]"), seq, LENGTHS);
        seqs.iter().enumerate().map(lengths).collect()
    }

    fn add_sparsity(&self, workload: &mut Workload) -> Parsed<()> {
        (workload.spec.mask, workload.mask_block) = dense_tensor("mask", &self.mask)?;
        (workload.spec.bias, workload.bias_block) = dense_tensor("bias", &self.bias)?;
        if !self.key_ranges.is_null() {
            let ranges = key_ranges(&self.key_ranges, &workload.seqs)?;
            workload.spec = workload.spec.with_key_ranges(ranges.most_per_query());
            workload.key_ranges = Some(of_each_token(&ranges));
        }
        if !self.key_lists.is_null() {
            let [count, block, per_head] =
                members("key_lists", &self.key_lists, ["count", "index_block", "per_kv_head"])?;
            workload.spec = workload.spec.with_key_lists(
                required("key_lists.count", count, SIZE)?,
                optional("key_lists.index_block", block, SIZE)?.unwrap_or(1),
            );
            if is_on("key_lists.per_kv_head", per_head)? {
                workload.lists_per_token = workload.spec.kv_heads;
            }
        }
        Ok(())
    }
}

/// Whether there is such a tensor, and the size of its diagonal's blocks unless it is random.
fn dense_tensor(field: &str, value: &Value) -> Parsed<(bool, Option<usize>)> {
    if !value.is_object() {
        return Ok((is_on(field, value)?, None));
    }
    let [block] = members(field, value, ["block"])?;
    Ok((true, Some(required(&format!("{field}.block"), block, SIZE)?)))
}

/// The ranges of each token as they are listed, or those of a pattern that every sequence follows.
fn key_ranges(value: &Value, seqs: &[Lengths]) -> Parsed<KeyRanges> {
    let batch = Batch::from_iter(seqs.iter().map(Lengths::sequence));
    if let Some(listed) = value.as_array() {
        let (mut ranges, given, tokens) = (KeyRanges::new(), listed.len(), batch.shape().tokens);
        if given != tokens {
            return Err(format!(
                "key_ranges has {given} entries, but seqs has {tokens} new tokens"
            ));
        }
        for (token, of_token) in listed.iter().enumerate() {
            ranges.push(required(&format!("key_ranges[{token}]"), of_token, RANGES)?);
        }
        return Ok(ranges);
    }
    let ranges = match members("key_ranges", value, ["first", "window", "spans", "parents"])? {
        [first, window, Value::Null, Value::Null] => {
            let first = optional("key_ranges.first", first, COUNT)?.unwrap_or(0);
            let window = required("key_ranges.window", window, SIZE)?;
            KeyRanges::first_keys_and_window(&batch, first, window)
        }
        [Value::Null, Value::Null, spans, Value::Null] => {
            let spans = required("key_ranges.spans", spans, RANGES)?;
            KeyRanges::from_spans(&batch, &vec![&spans; seqs.len()])
        }
        [Value::Null, Value::Null, Value::Null, parents] => {
            let parents = required("key_ranges.parents", parents, PARENTS)?;
            let nodes = parents.len();
            if let Some(seq) = seqs.iter().position(|seq| seq.tokens != nodes) {
                let tokens = seqs[seq].tokens;
                return Err(format!(
                    "key_ranges.parents has {nodes} entries, but seqs[{seq}] has {tokens} new tokens"
                ));
            }
            KeyRanges::from_parents(&batch, &parents.repeat(seqs.len()))
        }
        _ => return Err("key_ranges must have just one of window, spans and parents".into()),
    };
    ranges.map_err(|error| format!("key_ranges: {error}"))
}

#[cfg(test)]
pub(super) mod tests;
