//! A model in the form that it is served in, for the commands that take `--model`.

use std::path::Path;

use heedful::{DType, KvTypes, model::Model};

use crate::{
    failure::{Failure, Outcome, Status},
    output,
};

/// The commonest page size in serving engines.
const PAGE_SIZE: usize = 16;

/// How a model is served, where its config does not say.
#[derive(Default)]
pub struct Form {
    pub latent: bool,
    pub dtype: Option<DType>,
    pub kv_dtype: Option<KvTypes>,
    /// `Some(0)` is no cache. The default is a cache for a decoder, and none for an encoder.
    pub page_size: Option<usize>,
}

/// Reads a config, and prints what was assumed in doing so.
pub fn read(path: &Path, family: Option<&str>) -> Outcome<Model> {
    let model = Model::read_as(path, family)?;
    model.notes().iter().for_each(|note| output::note(format_args!("note: {note}")));
    Ok(model)
}

impl Form {
    pub fn apply(&self, model: &Model) -> Outcome<Model> {
        let model = match (self.latent, model.has_latent_form()) {
            (true, true) => &model.latent(),
            (true, false) => {
                let message = "--latent is for models with latent attention, as DeepSeek's have";
                return Err(Failure::new(Status::BadInput, message));
            }
            (false, true) => {
                output::note("note: this is the expanded form; engines decode with --latent");
                model
            }
            (false, false) => model,
        };
        if model.layers().iter().any(|layer| layer.compressed.is_some()) {
            output::note("note: only each layer's window is run, and not its compressed entries");
        }
        let page_size = self.page_size.unwrap_or(if model.is_encoder() { 0 } else { PAGE_SIZE });
        Ok(model.map_specs(|mut spec| {
            spec.page_size = (page_size > 0).then_some(page_size);
            spec.dtype = self.dtype.unwrap_or(spec.dtype);
            self.kv_dtype.map_or(spec.with_kv_dtype(spec.dtype), |types| types.apply(spec))
        })?)
    }
}
