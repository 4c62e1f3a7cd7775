//! Typed reads of a config's fields, with errors in the file's own terms.

use std::{cell::RefCell, collections::BTreeSet, fmt::Display, ops::RangeInclusive};

use serde_json::{Map, Value};

use crate::{Error, Result};

/// One object of a config. It remembers which fields were read, so that none is missed in silence.
///
/// An absent field and a null one differ: the first takes the model type's default, and the
/// second usually turns something off.
pub(super) struct Fields<'a> {
    object: &'a Map<String, Value>,
    /// The path to the object, such as `text_config.`.
    prefix: String,
    read: RefCell<BTreeSet<&'a str>>,
}

impl<'a> Fields<'a> {
    pub fn new(object: &'a Map<String, Value>) -> Self {
        Self { object, prefix: String::new(), read: RefCell::default() }
    }

    /// The field's full name.
    pub fn path(&self, name: &str) -> String {
        format!("{}{name}", self.prefix)
    }

    pub fn has(&self, name: &str) -> bool {
        self.object.contains_key(name)
    }

    /// The first of `names` that is present, or else the last.
    pub fn pick(&self, names: &[&'static str]) -> &'static str {
        let present = names.iter().find(|name| self.get(name).is_some_and(|v| !v.is_null()));
        present.or(names.last()).copied().unwrap_or_default()
    }

    pub fn get(&self, name: &str) -> Option<&'a Value> {
        let (name, value) = self.object.get_key_value(name)?;
        self.read.borrow_mut().insert(name);
        Some(value)
    }

    /// The fields that nothing has asked for.
    pub fn unread(&self) -> Vec<(&'a str, &'a Value)> {
        let fields = self.object.iter().map(|(name, value)| (name.as_str(), value));
        fields.filter(|(name, _)| !self.read.borrow().contains(name)).collect()
    }

    /// An error that gives the field's name, its value and the rule that it breaks.
    pub fn refuse(&self, name: &str, rule: impl Display) -> Error {
        let value = self.object.get(name).map_or("missing".into(), abridged);
        Error::Invalid(format!("{} is {value}, but must be {rule}", self.path(name)))
    }

    /// `None` if the field is absent or null.
    fn typed<T>(
        &self,
        name: &str,
        rule: impl Display,
        convert: impl FnOnce(&'a Value) -> Option<T>,
    ) -> Result<Option<T>> {
        let value = self.get(name).filter(|value| !value.is_null());
        value.map(|value| convert(value).ok_or_else(|| self.refuse(name, rule))).transpose()
    }

    /// A whole number, which is `default` if it is absent and `None` if it is null.
    pub fn nullable_count(
        &self,
        name: &str,
        default: Option<usize>,
        range: RangeInclusive<usize>,
    ) -> Result<Option<usize>> {
        let given = self.typed(name, count_rule(&range), |value| {
            let whole = value.as_f64().filter(|number| number.fract() == 0.0 && *number >= 0.0);
            whole.map(|number| number as usize).filter(|count| range.contains(count))
        })?;
        Ok(if self.has(name) { given } else { default })
    }

    /// A whole number that may not be null, nor absent unless it has a default.
    pub fn count(
        &self,
        name: &str,
        default: impl Into<Option<usize>>,
        range: RangeInclusive<usize>,
    ) -> Result<usize> {
        let count = self.nullable_count(name, default.into(), range.clone())?;
        count.ok_or_else(|| self.refuse(name, count_rule(&range)))
    }

    /// A number above zero, which is `default` if it is absent and `None` if it is null.
    pub fn nullable_positive(&self, name: &str, default: Option<f64>) -> Result<Option<f64>> {
        let fits = |number: &f64| *number > 0.0 && (*number as f32).is_normal();
        let given = self.typed(name, POSITIVE, |value| value.as_f64().filter(fits))?;
        Ok(if self.has(name) { given } else { default })
    }

    pub fn positive(&self, name: &str, default: Option<f64>) -> Result<f64> {
        self.nullable_positive(name, default)?.ok_or_else(|| self.refuse(name, POSITIVE))
    }

    pub fn number(&self, name: &str) -> Result<Option<f64>> {
        self.typed(name, "a number", Value::as_f64)
    }

    /// A switch, which is `default` if it is absent. Null is off, as it is in Python.
    pub fn flag(&self, name: &str, default: bool) -> Result<bool> {
        let given = self.typed(name, "true or false", Value::as_bool)?;
        Ok(given.unwrap_or(default && !self.has(name)))
    }

    pub fn text(&self, name: &str) -> Result<Option<&'a str>> {
        self.typed(name, "a string", Value::as_str)
    }

    pub fn list(&self, name: &str) -> Result<Option<&'a [Value]>> {
        self.typed(name, "a list", |value| value.as_array().map(Vec::as_slice))
    }

    /// A nested object, unless it is absent, null or empty.
    pub fn nested(&self, name: &str) -> Result<Option<Self>> {
        let object = self.typed(name, "an object", Value::as_object)?;
        let prefix = self.path(name) + ".";
        Ok(object.filter(|o| !o.is_empty()).map(|object| Self { prefix, ..Self::new(object) }))
    }
}

const POSITIVE: &str = "a number above 0 that fits an f32";

fn count_rule(range: &RangeInclusive<usize>) -> String {
    format!("a whole number from {} to {}", range.start(), range.end())
}

/// The value as JSON, cut to fit in a message.
pub(super) fn abridged(value: &Value) -> String {
    let text = value.to_string();
    match text.char_indices().nth(40) {
        Some((end, _)) => format!("{}...", &text[..end]),
        None => text,
    }
}
