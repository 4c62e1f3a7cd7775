//! Finds a config's text model, and has its family's rules read it.

use jiter::serde::JiterDeserializer;
use serde::Deserialize;
use serde_json::Value;

use super::{
    Layer, Origin,
    config::{Config, Defaults},
    families,
    fields::{Fields, abridged},
    unread::Unread,
};
use crate::{Error, Result, error::bail};

/// `read_as` names the family whose rules serve if the config's own type is unknown.
pub(super) fn parse(text: &str, read_as: Option<&str>) -> Result<(Vec<Layer>, Origin)> {
    let json = python_json(text.trim_start_matches('\u{feff}'))?;
    let not_an_object = || format!("the config is {}, but must be an object", abridged(&json));
    let outer = Fields::new(json.as_object().ok_or_else(|| Error::Invalid(not_an_object()))?);
    let inner = outer.nested("text_config")?;
    let fields = inner.as_ref().unwrap_or(&outer);

    let outer_type = outer.text("model_type")?;
    let model_type = match outer_type {
        // These two wrap one kind of text model, whatever it calls itself.
        Some("gemma3") => Some("gemma3_text"),
        Some("llama4") => Some("llama4_text"),
        Some("mistral3") if inner.is_some() => fields.text("model_type")?.or(Some("mistral")),
        _ => fields.text("model_type")?.or(outer_type),
    };
    let own = model_type.filter(|name| families::named(name).is_some());
    let stated = model_type.map_or("missing".into(), |name| format!("{name:?}"));
    let stated = format!("{} is {stated}", fields.path("model_type"));
    let name = match (own, read_as) {
        (Some(own), Some(other)) if own != other => {
            bail!("{stated}, which has rules of its own: do not read it as {other}");
        }
        _ => own.or(read_as).ok_or_else(|| {
            Error::Unsupported(format!(
                "{stated}, whose attention is not known. If it is that of another family, name \
                 that one: `--family llama`, or `Model::read_as`"
            ))
        })?,
    };
    let (rules, defaults) = families::named(name).ok_or_else(|| {
        Error::Invalid(format!("the family is {name:?}, but must be a known type, such as llama"))
    })?;
    // Another model has no reason to share a family's sizes.
    let mut config = Config::new(fields, own.map_or(Defaults::NONE, |_| defaults), &outer)?;
    config.origin.model_type = model_type.map(str::to_owned);
    config.has_images = outer_type.is_some_and(families::wraps_images);

    let mut layers = rules(&mut config)?;
    let ignored =
        Unread::find(&outer, fields).judge(name, own.is_some_and(families::in_transformers))?;
    config.origin.notes.extend(ignored);
    if config.has_images {
        layers.iter_mut().for_each(|layer| layer.image_spans = layer.mask.causal);
    }
    Ok((layers, config.origin))
}

/// Python writes `NaN` and `Infinity` bare. They become strings, which no number field takes.
fn python_json(text: &str) -> Result<Value> {
    let mut parser = JiterDeserializer::new(text.as_bytes()).with_allow_inf_nan();
    let json = Value::deserialize(&mut parser).and_then(|json| parser.finish().map(|()| json));
    json.map_err(|error| {
        Error::Invalid(format!("this is not JSON: {}", error.description(text.as_bytes())))
    })
}
