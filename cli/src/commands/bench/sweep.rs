//! The flags with which `heedful bench` sweeps a model.

use std::path::PathBuf;

use heedful::{
    DType, KvTypes, Mask, Spec,
    model::{Layer, Model},
};
use heedful_benches::speed::{Point, Sweep};

use crate::{
    failure::Outcome,
    model::{self, Form},
};

#[derive(clap::Args, Default, PartialEq)]
#[group(id = "sweep")]
#[command(next_help_heading = "Sweeping a model (a LIST has commas)")]
pub struct Args {
    /// Time every kind of this model's layers [default: 32 heads over 8, of 128, in f16]
    #[arg(long, value_name = "CONFIG.json")]
    pub model: Option<PathBuf>,
    /// Read a config of an unknown model_type by the rules of this one, such as llama
    #[arg(long, value_name = "MODEL_TYPE", requires = "model")]
    family: Option<String>,
    /// Keys in each sequence, the new ones included [default: 1024]
    #[arg(long, value_name = "LIST", value_delimiter = ',', value_parser = parse_size)]
    keys: Vec<usize>,
    /// New tokens in each sequence, or `all` for a whole prefill [default: 1; all for an encoder]
    #[arg(long, value_name = "LIST", value_delimiter = ',', value_parser = parse_new_tokens)]
    new_tokens: Vec<NewTokens>,
    /// Sequences in a step [default: 1]
    #[arg(long, alias = "batch", value_name = "LIST", value_delimiter = ',', value_parser = parse_size)]
    batch_size: Vec<usize>,
    /// Head sizes [default: the model's]
    #[arg(long, alias = "head-size", value_name = "LIST", value_delimiter = ',', value_parser = parse_size)]
    head_dim: Vec<usize>,
    /// Types of the cache, such as f16,q8_0,q8_0/q4_0 [default: the model's type]
    #[arg(long, value_name = "LIST", value_delimiter = ',')]
    kv_dtype: Vec<KvTypes>,
    /// The type that the model runs in [default: the config's]
    #[arg(long, value_name = "TYPE")]
    dtype: Option<DType>,
    /// Keys in a page of the cache; 0 for no cache [default: 16, or 0 for an encoder]
    #[arg(long, value_name = "LIST", value_delimiter = ',')]
    page_size: Vec<usize>,
    /// Use the latent form of a model such as DeepSeek's, as engines do in decode
    #[arg(long)]
    latent: bool,
    /// Leave out a hybrid's linear layers
    #[arg(long, requires = "model")]
    softmax_only: bool,
}

/// The points of a sweep, and the model that they are of.
pub struct Swept {
    pub model: String,
    pub points: Vec<Point>,
}

/// `None` is as many as there are keys.
type NewTokens = Option<usize>;

impl Args {
    /// What to time, unless none of these flags is given.
    pub fn points(&self, threads: &[u16]) -> Outcome<Option<Swept>> {
        if *self == Self::default() {
            return Ok(None);
        }
        let model = match &self.model {
            Some(path) => model::read(path, self.family.as_deref())?,
            None => {
                Model::new([Layer::new(Spec::new(32, 8, 128, DType::F16), Mask::causal()); 32])?
            }
        };
        // One value is no axis, so it stays out of the names, by which baselines are matched.
        let axis = |sizes: Vec<usize>| if sizes.len() > 1 { sizes } else { Vec::new() };
        let sweep = Sweep {
            keys: self.keys.clone(),
            new_tokens: self.new_tokens.clone(),
            batch_sizes: self.batch_size.clone(),
            head_dims: self.head_dim.clone(),
            kv_types: self.kv_dtype.clone(),
            page_sizes: axis(self.page_size.clone()),
            threads: axis(threads.iter().map(|&count| count.into()).collect()),
        };
        let Self { latent, softmax_only, dtype, .. } = *self;
        let page_size = self.page_size.first().copied();
        let served =
            Form { latent, softmax_only, dtype, page_size, kv_dtype: None }.apply(&model)?;
        Ok(Some(Swept { model: self.name(&served), points: sweep.points(&served)? }))
    }

    /// The config's file, or its folder if the file has the usual name, with the model's types.
    fn name(&self, model: &Model) -> String {
        let dtype = model.layers()[0].spec.dtype;
        let Some(path) = &self.model else { return format!("32 heads over 8, of 128, in {dtype}") };
        let path = std::path::absolute(path).unwrap_or_default();
        let path = path.parent().filter(|_| path.ends_with("config.json")).unwrap_or(&path);
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        let (name, kind) =
            (name.trim_end_matches(".json"), model.model_type().unwrap_or("no type"));
        format!("{name} ({kind}) in {dtype}")
    }
}

fn parse_size(text: &str) -> Result<usize, &'static str> {
    crate::at_least_one(text.trim()).map(usize::from)
}

fn parse_new_tokens(text: &str) -> Result<NewTokens, &'static str> {
    let count = (text.trim() != "all").then(|| parse_size(text));
    count.transpose().map_err(|_| "must be a whole number, at least 1, or `all`")
}
