//! The flags with which `heedful bench` sweeps a model.

use std::path::PathBuf;

use heedful::{
    DType, Mask, Spec,
    model::{Layer, Model},
};
use heedful_benches::{
    KvTypes,
    speed::{Point, Sweep},
};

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
    #[arg(long, value_name = "N")]
    page_size: Option<usize>,
    /// Use the latent form of a model such as DeepSeek's, as engines do in decode
    #[arg(long)]
    latent: bool,
}

/// `None` is as many as there are keys.
type NewTokens = Option<usize>;

impl Args {
    /// What to time, unless none of these flags is given.
    pub fn points(&self) -> Outcome<Option<Vec<Point>>> {
        if *self == Self::default() {
            return Ok(None);
        }
        let model = match &self.model {
            Some(path) => model::read(path, self.family.as_deref())?,
            None => {
                Model::new([Layer::new(Spec::new(32, 8, 128, DType::F16), Mask::causal()); 32])?
            }
        };
        let Self { latent, dtype, page_size, .. } = *self;
        let model = Form { latent, dtype, page_size, kv_dtype: None }.apply(&model)?;
        let mut sweep = Sweep::default();
        (sweep.keys, sweep.new_tokens) = (self.keys.clone(), self.new_tokens.clone());
        (sweep.batch_sizes, sweep.head_dims) = (self.batch_size.clone(), self.head_dim.clone());
        sweep.kv_types = self.kv_dtype.clone();
        Ok(Some(sweep.points(&model)?))
    }
}

fn parse_size(text: &str) -> Result<usize, &'static str> {
    crate::at_least_one(text.trim()).map(usize::from)
}

fn parse_new_tokens(text: &str) -> Result<NewTokens, &'static str> {
    let count = (text.trim() != "all").then(|| parse_size(text));
    count.transpose().map_err(|_| "must be a whole number, at least 1, or `all`")
}
