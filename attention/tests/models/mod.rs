//! Reading `config.json`: what transformers would build, or an error that names the field.

mod forms;
mod reading;
mod transformers;
