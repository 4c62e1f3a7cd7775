//! The kinds of value in a workloads file, with errors that name the key.

use heedful::DType;
use serde_json::Value;

use crate::{KvTypes, kv_types::KvType};

pub(super) type Parsed<T> = Result<T, String>;

/// A kind of value: how errors describe it, and how to get it.
pub(super) struct Kind<T>(pub &'static str, pub fn(&Value) -> Option<T>);

pub(super) const COUNT: Kind<usize> = Kind("a whole number that is not negative", count);
pub(super) const SIZE: Kind<usize> =
    Kind("a whole number, at least 1", |value| count(value).filter(|&size| size > 0));
pub(super) const SWITCH: Kind<bool> = Kind("true or false", Value::as_bool);
pub(super) const POSITIVE: Kind<f32> = Kind("a positive number", |value| {
    Some(value.as_f64()? as f32).filter(|number| number.is_normal() && *number > 0.0)
});
pub(super) const NAME: Kind<String> = Kind("a line of text", |value| {
    let is_line = |name: &&str| !name.trim().is_empty() && !name.contains(char::is_control);
    value.as_str().filter(is_line).map(String::from)
});
pub(super) const QUERY_TYPE: Kind<DType> = Kind("f32, f16 or bf16", |value| {
    let types = [DType::F32, DType::F16, DType::BF16];
    value.as_str()?.parse().ok().filter(|dtype| types.contains(dtype))
});
pub(super) const KV_TYPES: Kind<KvTypes> =
    Kind(KvType::NAMES, |value| value.as_str()?.parse().ok());
pub(super) const KV_TYPE: Kind<KvType> =
    Kind(KvType::NAMES, |value| KvType::named(value.as_str()?));

/// Scripts often write a whole number as `128.0`.
fn count(value: &Value) -> Option<usize> {
    let whole = |number: &f64| number.fract() == 0.0 && (0.0..2f64.powi(53)).contains(number);
    value.as_u64().or_else(|| Some(value.as_f64().filter(whole)? as u64))?.try_into().ok()
}

pub(super) fn pair(value: &Value) -> Option<[usize; 2]> {
    let [first, second] = value.as_array()?.as_slice() else { return None };
    Some([count(first)?, count(second)?])
}

pub(super) fn list_of<T>(value: &Value, entry: fn(&Value) -> Option<T>) -> Option<Vec<T>> {
    value.as_array()?.iter().map(entry).collect()
}

pub(super) fn optional<T>(field: &str, value: &Value, kind: Kind<T>) -> Parsed<Option<T>> {
    (!value.is_null()).then(|| required(field, value, kind)).transpose()
}

pub(super) fn is_on(field: &str, value: &Value) -> Parsed<bool> {
    Ok(optional(field, value, SWITCH)? == Some(true))
}

pub(super) fn required<T>(field: &str, value: &Value, Kind(wanted, get): Kind<T>) -> Parsed<T> {
    get(value).ok_or_else(|| match value {
        Value::Null => format!("{field} is missing, but must be {wanted}"),
        _ => format!("{field} is {:.60}, but must be {wanted}", value.to_string()),
    })
}

/// The values under `keys`, of an object that has no others.
pub(super) fn members<'a, const N: usize>(
    field: &str,
    value: &'a Value,
    keys: [&str; N],
) -> Parsed<[&'a Value; N]> {
    let is_known = |key: &String| keys.contains(&key.as_str());
    match value.as_object() {
        Some(object) if object.keys().all(is_known) => Ok(keys.map(|key| &value[key])),
        _ => Err(format!(
            "{field} is {:.60}, but must be an object whose keys are among: {}",
            value.to_string(),
            keys.join(", ")
        )),
    }
}
