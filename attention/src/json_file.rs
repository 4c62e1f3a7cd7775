//! Reads JSON as scripts really write it, with errors that name the field.

use std::fmt;

use serde::{
    Deserialize, Deserializer,
    de::{self, DeserializeOwned, MapAccess, SeqAccess, Visitor},
};
use serde_json::{Map, Value};
use serde_path_to_error::Segment;

/// Parses `text`, in which `128.0` is a whole number, and a null field is as good as none.
///
/// A key that comes twice is refused, since one of its values would be lost.
pub fn parse_json<T: DeserializeOwned>(text: &str) -> Result<T, String> {
    let Tidy(root) = serde_json::from_str(text).map_err(|error| error.to_string())?;
    serde_path_to_error::deserialize(&root).map_err(|error| {
        let value = error.path().iter().fold(&root, |value, segment| match segment {
            Segment::Seq { index } => &value[index],
            Segment::Map { key } => &value[key],
            _ => value,
        });
        let (path, why) = (error.path().to_string(), error.inner().to_string());
        let is_about_value = why.starts_with("invalid") || why.starts_with("expected");
        match why.rsplit_once("expected ").filter(|_| is_about_value) {
            _ if path == "." => why,
            Some((_, rule)) => {
                format!("{path} is {:.60}, but must be {}", value.to_string(), in_words(rule))
            }
            None => format!("{path}: {why}"),
        }
    })
}

fn in_words(rule: &str) -> &str {
    match rule {
        "usize" | "u64" | "u32" => "a whole number that is not negative",
        "a nonzero usize" => "a whole number, at least 1",
        "f32" | "f64" => "a number",
        "a boolean" => "true or false",
        "a sequence" => "a list",
        other => other,
    }
}

struct Tidy(Value);

impl<'de> Deserialize<'de> for Tidy {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(Self(Value::Null)).map(Self)
    }
}

impl<'de> Visitor<'de> for Tidy {
    type Value = Value;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("JSON")
    }

    fn visit_unit<E>(self) -> Result<Value, E> {
        Ok(Value::Null)
    }

    fn visit_bool<E>(self, value: bool) -> Result<Value, E> {
        Ok(value.into())
    }

    fn visit_i64<E>(self, value: i64) -> Result<Value, E> {
        Ok(value.into())
    }

    fn visit_u64<E>(self, value: u64) -> Result<Value, E> {
        Ok(value.into())
    }

    fn visit_f64<E>(self, value: f64) -> Result<Value, E> {
        let is_whole = value.fract() == 0.0 && value.abs() < 2f64.powi(53);
        Ok(if is_whole { (value as i64).into() } else { value.into() })
    }

    fn visit_str<E>(self, value: &str) -> Result<Value, E> {
        Ok(value.into())
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut list: A) -> Result<Value, A::Error> {
        std::iter::from_fn(|| list.next_element().transpose())
            .map(|entry| entry.map(|Self(it)| it))
            .collect()
    }

    fn visit_map<A: MapAccess<'de>>(self, mut object: A) -> Result<Value, A::Error> {
        let mut fields = Map::new();
        while let Some((key, Self(value))) = object.next_entry::<String, Self>()? {
            if fields.insert(key.clone(), value).is_some() {
                return Err(de::Error::custom(format!("duplicate field `{key}`")));
            }
        }
        fields.retain(|_, value| !value.is_null());
        Ok(fields.into())
    }
}
