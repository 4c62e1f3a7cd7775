//! Finds a config's text model, and has its family's rules read it.

use jiter::serde::JiterDeserializer;
use serde::Deserialize;
use serde_json::Value;

use super::{
    Layer, Origin,
    config::Config,
    families,
    fields::{Fields, abridged},
    unread::Unread,
};
use crate::{Error, Result};

pub(super) fn parse(text: &str) -> Result<(Vec<Layer>, Origin)> {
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
    let family = model_type.and_then(families::named);
    let (rules, defaults) = family.unwrap_or(families::UNKNOWN);
    let mut config = Config::new(fields, defaults, &outer)?;
    config.origin.model_type = model_type.map(str::to_owned);

    let mut layers = match model_type.filter(|_| family.is_some()) {
        Some(name) => {
            config.has_images = outer_type.is_some_and(families::wraps_images);
            let layers = rules(&mut config)?;
            let ignored =
                Unread::find(&outer, fields).judge(name, families::in_transformers(name))?;
            config.origin.notes.extend(ignored);
            layers
        }
        None => {
            let name =
                model_type.map_or("missing".into(), |name| format!("{name:?}, an unknown one"));
            let unknown = format!("{} is {name}", fields.path("model_type"));
            let assumed = format!("{unknown}, so Llama's rules were applied");
            let layers = rules(&mut config);
            // A field that is not understood explains more than whatever went wrong without it.
            Unread::find(&outer, fields).refuse_unknown(fields, &unknown)?;
            let layers = layers.map_err(|error| Error::Invalid(format!("{assumed}: {error}")))?;
            config.note(assumed);
            layers
        }
    };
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
