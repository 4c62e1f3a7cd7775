//! The attention of each layer of a model, from its `config.json`.
