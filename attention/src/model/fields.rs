//! Typed reads of a config's fields, with errors in the file's own terms.

use std::{cell::RefCell, collections::HashMap, fmt::Display, ops::RangeInclusive, rc::Rc};

use serde_json::{Map, Value};

use crate::{Error, Result, error::ensure};

/// One object of a config. It remembers which fields were read, so that none is missed in silence.
///
/// An absent field and a null one differ: the first takes the model type's default, and the
/// second usually turns something off.
#[derive(Clone)]
pub(super) struct Fields<'a> {
    object: &'a Map<String, Value>,
    /// The path to the object, such as `text_config.`.
    prefix: String,
    /// Shared by all the objects of a config. A value goes by its address.
    uses: Rc<RefCell<HashMap<*const Value, Use>>>,
}

/// What the rules have made of a value.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Use {
    /// All of it is understood.
    Read,
    /// Its own fields or entries were read one by one.
    Opened,
}

impl<'a> Fields<'a> {
    pub fn new(object: &'a Map<String, Value>) -> Self {
        Self { object, prefix: String::new(), uses: Rc::default() }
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
        self.object.get(name).inspect(|value| self.mark(value, Use::Read))
    }

    /// Counts as understood each field whose name holds one of `words`: it has no effect on what
    /// reaches the attention kernel.
    pub fn ignore(&self, words: &[&str]) {
        let is_named = |name: &str| words.iter().any(|word| name.contains(word));
        for (_, value) in self.iter().filter(|(name, _)| is_named(name)) {
            self.mark(value, Use::Read);
        }
    }

    fn mark(&self, value: &Value, how: Use) {
        self.uses.borrow_mut().insert(value, how);
    }

    /// `None` for a value, at any depth, that nothing has asked for.
    pub fn use_of(&self, value: &Value) -> Option<Use> {
        self.uses.borrow().get(&std::ptr::from_ref(value)).copied()
    }

    /// Every field. This does not count as reading them.
    pub fn iter(&self) -> impl Iterator<Item = (&'a str, &'a Value)> + use<'a> {
        self.object.iter().map(|(name, value)| (name.as_str(), value))
    }

    /// An error that gives the field's name, its value and the rule that it breaks.
    pub fn refuse(&self, name: &str, rule: impl Display) -> Error {
        let value = self.object.get(name).map_or("missing".into(), abridged);
        Error::Invalid(format!("{} is {value}, but must be {rule}", self.path(name)))
    }

    /// An error for a value that is valid, but that Heedful cannot describe.
    pub fn unsupported(&self, name: &str, why: &str) -> Error {
        let value = self.object.get(name).map(abridged).unwrap_or_default();
        Error::Unsupported(format!("{} is {value}, but {why}", self.path(name)))
    }

    /// Refuses the field as [unsupported](Self::unsupported) unless `holds`.
    pub fn require(&self, holds: bool, name: &str, why: &str) -> Result<()> {
        if holds { Ok(()) } else { Err(self.unsupported(name, why)) }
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
            whole(value).filter(|count| range.contains(count))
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
        let object = object.filter(|object| !object.is_empty());
        Ok(object.map(|object| self.open(self.path(name), &self.object[name], object)))
    }

    /// The objects in a list, unless it is absent or null.
    pub fn nested_list(&self, name: &str) -> Result<Option<Vec<Self>>> {
        let Some(entries) = self.list(name)? else { return Ok(None) };
        self.mark(&self.object[name], Use::Opened);
        let open = |(index, entry): (usize, &'a Value)| {
            let path = format!("{}[{index}]", self.path(name));
            let refusal = || format!("{path} is {}, but must be an object", abridged(entry));
            let object = entry.as_object().ok_or_else(|| Error::Invalid(refusal()))?;
            Ok(self.open(path, entry, object))
        };
        entries.iter().enumerate().map(open).collect::<Result<_>>().map(Some)
    }

    fn open(&self, path: String, value: &Value, object: &'a Map<String, Value>) -> Self {
        self.mark(value, Use::Opened);
        Self { object, prefix: path + ".", uses: Rc::clone(&self.uses) }
    }

    /// A list with an entry for each of `layers`, and perhaps for `extra` more, which are dropped.
    /// `convert` gives `None` for an entry that breaks the `rule`.
    pub fn per_layer<T>(
        &self,
        name: &str,
        [layers, extra]: [usize; 2],
        rule: impl Display,
        convert: impl Fn(&'a Value) -> Option<T>,
    ) -> Result<Option<Vec<T>>> {
        let Some(entries) = self.list(name)? else { return Ok(None) };
        let (path, len) = (self.path(name), entries.len());
        ensure!(
            (layers..=layers + extra).contains(&len),
            "{path} has {len} entries, but num_hidden_layers is {layers}"
        );
        let entry = |(index, entry): (usize, &'a Value)| {
            // A name that is not known may be a newer kind of layer, and so is no mistake.
            let error = if entry.is_string() { Error::Unsupported } else { Error::Invalid };
            let refusal = || format!("{path}[{index}] is {}, but must be {rule}", abridged(entry));
            convert(entry).ok_or_else(|| error(refusal()))
        };
        entries[..layers].iter().enumerate().map(entry).collect::<Result<_>>().map(Some)
    }

    /// A list with a 0 or a 1 for each layer.
    pub fn layer_bits(&self, name: &str, layers: usize) -> Result<Option<Vec<bool>>> {
        let bit = |entry: &Value| whole(entry).filter(|&bit| bit <= 1).map(|bit| bit == 1);
        self.per_layer(name, [layers, 0], "0 or 1", bit)
    }
}

/// The value as a count. Some tools write 4 as 4.0.
pub(super) fn whole(value: &Value) -> Option<usize> {
    let number = value.as_f64().filter(|number| number.fract() == 0.0 && *number >= 0.0);
    number.map(|number| number as usize)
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
