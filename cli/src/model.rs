//! A model in the form that it is served in, for the commands that take `--model`.

use std::path::{Path, PathBuf};

use heedful::{DType, KvTypes, model::Model};

use crate::{
    failure::{Outcome, refuse},
    output,
};

/// The commonest page size in serving engines.
pub const PAGE_SIZE: usize = 16;

/// The flags that give a model, and say how it is served where its config does not.
#[derive(clap::Args)]
#[group(id = "model_flags")]
#[command(next_help_heading = "The model")]
pub struct Args {
    /// A model's config.json, or the folder that holds it
    #[arg(long, value_name = "CONFIG.json")]
    pub model: Option<PathBuf>,
    /// Read a config of an unknown model_type by the rules of this one, such as llama
    #[arg(long, value_name = "MODEL_TYPE", requires = "model")]
    family: Option<String>,
    /// The type that the model runs in [default: the config's]
    #[arg(long, value_name = "TYPE")]
    dtype: Option<DType>,
    /// Use the latent form of a model such as DeepSeek's, as engines do in decode
    #[arg(long)]
    latent: bool,
    /// Leave out a hybrid's linear layers
    #[arg(long, requires = "model")]
    softmax_only: bool,
}

/// The flags of a command that may keep to one model's layers.
#[derive(clap::Args)]
#[command(mut_group("model_flags", |group| group.requires("model")))]
#[command(mut_arg("model", |flag| flag.help("Keep to this model's layers")))]
pub struct Only {
    #[command(flatten)]
    pub args: Args,
    /// The type of the model's cache, such as q8_0, or K's and V's as q8_0/q4_0 [default: the same]
    #[arg(long, value_name = "TYPE", requires = "model")]
    kv_dtype: Option<KvTypes>,
    /// Keys in a page of the model's cache; 0 for no cache [default: 16, or 0 for an encoder]
    #[arg(long, value_name = "N", requires = "model")]
    page_size: Option<usize>,
}

impl Only {
    pub fn read(&self) -> Outcome<Option<Model>> {
        let served = |model| self.args.serve(&model, self.kv_dtype, self.page_size);
        self.args.read()?.map(served).transpose()
    }
}

/// Reads a config, and prints what was assumed in doing so.
pub fn read(path: &Path, family: Option<&str>) -> Outcome<Model> {
    let model = Model::read_as(path, family)?;
    model.notes().iter().for_each(|note| output::note(format_args!("note: {note}")));
    Ok(model)
}

impl Args {
    pub fn read(&self) -> Outcome<Option<Model>> {
        self.model.as_ref().map(|path| read(path, self.family.as_deref())).transpose()
    }

    pub fn serve(
        &self,
        model: &Model,
        kv_dtype: Option<KvTypes>,
        page_size: Option<usize>,
    ) -> Outcome<Model> {
        let model = match (self.latent, model.has_latent_form()) {
            (true, true) => &model.latent(),
            (true, false) => {
                return refuse("--latent is for models with latent attention, as DeepSeek's have");
            }
            (false, true) => {
                output::note("note: this is the expanded form; engines decode with --latent");
                model
            }
            (false, false) => model,
        };
        let model = if self.softmax_only { &model.softmax_only() } else { model };
        if model.layers().iter().any(|layer| layer.compressed.is_some()) {
            output::note("note: only each layer's window is run, and not its compressed entries");
        }
        let page_size = page_size.unwrap_or(if model.is_encoder() { 0 } else { PAGE_SIZE });
        Ok(model.map_specs(|mut spec| {
            spec.page_size = (page_size > 0).then_some(page_size);
            spec.dtype = self.dtype.unwrap_or(spec.dtype);
            kv_dtype.map_or(spec.with_kv_dtype(spec.dtype), |types| types.apply(spec))
        })?)
    }
}
