//! Reading workloads from JSON, with errors in the file's own terms.

use std::{collections::HashSet, path::Path};

use heedful::{DType, Error, Mask, Result, Spec, read_text};
use serde::Deserialize;
use serde_json::Value;

use super::{MAX_FILE_BYTES, Workload};

type Parsed<T> = std::result::Result<T, String>;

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
    page_size: Value,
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
}

impl Workload {
    /// Prefill, encoder, decode and mixed steps with the shapes of well-known models.
    pub fn standard() -> Vec<Self> {
        parse(include_str!("../../workloads/standard.json")).expect("a test parses this file")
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
    list.iter().enumerate().map(convert).collect()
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

        let mut workload = Workload::new(name, spec, mask, layers, &self.lengths()?)
            .map_err(|error| error.to_string())?;
        workload.scale = optional("scale", &self.scale, POSITIVE)?;
        workload.softcap = softcap.unwrap_or(workload.softcap);
        Ok(workload)
    }

    fn spec(&self) -> Parsed<Spec> {
        let dtype = required("dtype", &self.dtype, QUERY_TYPE)?;
        let mut spec = Spec::new(
            required("q_heads", &self.q_heads, COUNT)?,
            required("kv_heads", &self.kv_heads, COUNT)?,
            required("head_dim", &self.head_dim, COUNT)?,
            dtype,
        )
        .with_kv_dtype(optional("kv_dtype", &self.kv_dtype, CACHE_TYPE)?.unwrap_or(dtype));
        spec.v_head_dim = optional("v_head_dim", &self.v_head_dim, COUNT)?.unwrap_or(spec.head_dim);
        spec.page_size = optional("page_size", &self.page_size, COUNT)?;
        spec.sinks = is_on("sinks", &self.sinks)?;
        spec.alibi = is_on("alibi", &self.alibi)?;
        spec.mask = is_on("mask", &self.mask)?;
        spec.bias = is_on("bias", &self.bias)?;
        Ok(spec)
    }

    fn lengths(&self) -> Parsed<Vec<[usize; 2]>> {
        let seqs = required("seqs", &self.seqs, LIST)?;
        seqs.iter().enumerate().map(|(i, seq)| required(&format!("seqs[{i}]"), seq, PAIR)).collect()
    }
}

/// A kind of value: how errors describe it, and how to get it.
struct Kind<T>(&'static str, fn(&Value) -> Option<T>);

const COUNT: Kind<usize> = Kind("a whole number that is not negative", count);
const SWITCH: Kind<bool> = Kind("true or false", Value::as_bool);
const LIST: Kind<Vec<Value>> = Kind("a list of [new tokens, keys]", |v| v.as_array().cloned());
const PAIR: Kind<[usize; 2]> = Kind("two whole numbers, [new tokens, keys]", |value| {
    let [tokens, keys] = value.as_array()?.as_slice() else { return None };
    Some([count(tokens)?, count(keys)?])
});
const POSITIVE: Kind<f32> = Kind("a positive number", |value| {
    Some(value.as_f64()? as f32).filter(|number| number.is_normal() && *number > 0.0)
});
const NAME: Kind<String> = Kind("a line of text", |value| {
    let is_line = |name: &&str| !name.trim().is_empty() && !name.contains(char::is_control);
    value.as_str().filter(is_line).map(String::from)
});
const QUERY_TYPE: Kind<DType> =
    Kind("f32, f16 or bf16", |value| dtype(value).filter(|dtype| dtype.size() > 1));
const CACHE_TYPE: Kind<DType> = Kind("f32, f16, bf16, f8e4m3 or f8e5m2", dtype);

/// Scripts often write a whole number as `128.0`.
fn count(value: &Value) -> Option<usize> {
    let whole = |number: &f64| number.fract() == 0.0 && (0.0..2f64.powi(53)).contains(number);
    value.as_u64().or_else(|| Some(value.as_f64().filter(whole)? as u64))?.try_into().ok()
}

fn dtype(value: &Value) -> Option<DType> {
    value.as_str()?.parse().ok().filter(|dtype| DType::FLOATS.contains(dtype))
}

fn optional<T>(field: &str, value: &Value, kind: Kind<T>) -> Parsed<Option<T>> {
    (!value.is_null()).then(|| required(field, value, kind)).transpose()
}

fn is_on(field: &str, value: &Value) -> Parsed<bool> {
    Ok(optional(field, value, SWITCH)? == Some(true))
}

fn required<T>(field: &str, value: &Value, Kind(wanted, get): Kind<T>) -> Parsed<T> {
    get(value).ok_or_else(|| match value {
        Value::Null => format!("{field} is missing, but must be {wanted}"),
        _ => format!("{field} is {:.60}, but must be {wanted}", value.to_string()),
    })
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn with(changes: Value) -> Parsed<Workload> {
        let mut fields = json!({
            "name": "w", "q_heads": 4, "kv_heads": 2, "head_dim": 8, "dtype": "f16", "seqs": [[1, 9]]
        });
        fields.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
        parse(&json!([fields]).to_string()).map(|mut list| list.remove(0))
    }

    #[test]
    fn the_files_that_ship_are_valid() {
        assert_eq!(Workload::standard().len(), 13);
        assert_eq!(parse(include_str!("../../workloads/irregular.json")).unwrap().len(), 14);
    }

    #[test]
    fn every_key_reaches_the_workload() {
        let workload = with(json!({
            "v_head_dim": 4.0, "kv_dtype": "f8e5m2", "page_size": 3, "layers": 2, "causal": true,
            "window_left": 5, "window_right": 6, "chunk": 7, "softcap": 30, "sinks": true,
            "alibi": true, "mask": true, "bias": true, "scale": 2,
        }));
        let spec = Spec::new(4, 2, 8, DType::F16).with_v_head_dim(4).with_kv_dtype(DType::F8E5M2);
        let spec = spec.paged(3).with_softcap().with_sinks().with_alibi().with_mask().with_bias();
        let mask = Mask::causal().with_window_left(5).with_window_right(6).with_chunk(7);
        let expected = Workload::new("w", spec, mask, 2, &[[1, 9]]).unwrap();
        assert_eq!(workload, Ok(Workload { scale: Some(2.0), softcap: 30.0, ..expected }));
    }

    #[test]
    fn a_bad_value_is_named() {
        for (changes, named) in [
            (json!({"q_heads": "4"}), r#"q_heads is "4""#),
            (json!({"q_heads": 3}), "q_heads is 3"),
            (json!({"head_dim": null}), "head_dim is missing"),
            (json!({"dtype": "f8e4m3"}), r#"dtype is "f8e4m3""#),
            (json!({"kv_dtype": "bool"}), r#"kv_dtype is "bool""#),
            (json!({"window_left": -1}), "window_left is -1"),
            (json!({"chunk": 0}), "chunk is 0"),
            (json!({"page_size": 0}), "page_size is 0"),
            (json!({"layers": 0}), "layers is 0"),
            (json!({"softcap": 0}), "softcap is 0"),
            (json!({"casual": true}), "unknown field `casual`"),
            (json!({"seqs": []}), "the length of seqs is 0"),
            (json!({"seqs": [[0, 4]]}), "the sum of new tokens in seqs is 0"),
            (json!({"seqs": [[1, 2], [3]]}), "seqs[1] is [3]"),
            (json!({"seqs": [[1, 1_u64 << 40]]}), "seqs[0][1], the keys, is 1099511627776"),
            (json!({"seqs": [[1, 1 << 24]], "layers": 4096}), "the size of the tensors"),
            (json!({"seqs": [[1 << 20, 1 << 20]]}), "the number of scores"),
        ] {
            let message = with(changes).unwrap_err();
            assert!(message.contains(named), "{message}");
        }
    }
}
