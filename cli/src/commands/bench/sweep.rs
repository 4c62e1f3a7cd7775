//! The flags with which `heedful bench` sweeps a model.

use heedful::{
    DType, KvTypes, Mask, Spec,
    model::{Layer, Model},
};
use heedful_benches::speed::{Point, Size, Workload, sweep};

use crate::{Options, failure::Outcome, model};

#[derive(clap::Args)]
#[group(id = "sweep")]
#[command(
    next_help_heading = "Sweeping --model, or else 32 heads over 8, of 128, in f16 (a LIST has commas)"
)]
pub struct Args {
    /// Keys in each sequence, the new ones included [default: 1024]
    #[arg(long, value_name = "LIST", value_delimiter = ',', value_parser = parse_size)]
    keys: Vec<usize>,
    /// New tokens in each sequence, or `all` for a whole prefill [default: 1; all for an encoder]
    #[arg(long, value_name = "LIST", value_delimiter = ',', value_parser = parse_new_tokens)]
    new_tokens: Vec<Size>,
    /// Sequences in a step [default: 1]
    #[arg(long, alias = "batch", value_name = "LIST", value_delimiter = ',', value_parser = parse_size)]
    batch_size: Vec<usize>,
    /// Head sizes [default: the model's]
    #[arg(long, alias = "head-size", value_name = "LIST", value_delimiter = ',', value_parser = parse_size)]
    head_dim: Vec<usize>,
    /// Types of the cache, such as f16,q8_0,q8_0/q4_0 [default: the model's type]
    #[arg(long, value_name = "LIST", value_delimiter = ',')]
    kv_dtype: Vec<KvTypes>,
    /// Keys in a page of the cache; 0 for no cache [default: 16, or 0 for an encoder]
    #[arg(long, value_name = "LIST", value_delimiter = ',')]
    page_size: Vec<usize>,
}

/// The points of a sweep, and the model that they are of.
pub struct Swept {
    pub model: String,
    pub points: Vec<Point>,
}

impl Swept {
    pub fn point_of(&self, workload: &Workload) -> Option<&Point> {
        self.points.iter().find(|point| point.workload.name == workload.name)
    }
}

impl Args {
    /// What to time, unless no flag of a sweep or a model is given.
    pub fn points(&self, flags: &model::Args, options: &Options) -> Outcome<Option<Swept>> {
        if !options.is_given("sweep") && !options.is_given("model_flags") {
            return Ok(None);
        }
        let usual = [Layer::new(Spec::new(32, 8, 128, DType::F16), Mask::causal()); 32];
        let model = flags.read()?.map_or_else(|| Model::new(usual), Ok)?;
        let model = flags.serve(&model, None, self.page_size.first().copied())?;

        // One value is no axis, so it stays out of the names, by which baselines are matched.
        let if_several = |sizes: Vec<Size>| if sizes.len() > 1 { sizes } else { Vec::new() };
        let or = |sizes: Vec<Size>, usual| if sizes.is_empty() { vec![usual] } else { sizes };
        let pages = |keys| if keys == 0 { Size::NoCache } else { Size::PageSize(keys) };
        let axes = [
            axis(&self.kv_dtype, Size::KvTypes),
            if_several(axis(&options.threads, |count| Size::Threads(count.into()))),
            if_several(axis(&self.page_size, pages)),
            axis(&self.head_dim, Size::HeadDim),
            or(axis(&self.batch_size, Size::BatchSize), Size::BatchSize(1)),
            or(
                self.new_tokens.clone(),
                if model.is_encoder() { Size::AllNew } else { Size::NewTokens(1) },
            ),
            or(axis(&self.keys, Size::Keys), Size::Keys(1024)),
        ];
        Ok(Some(Swept { model: name(flags, &model), points: sweep(&model, &axes)? }))
    }
}

fn axis<T: Copy>(values: &[T], size: fn(T) -> Size) -> Vec<Size> {
    values.iter().copied().map(size).collect()
}

/// The config's file, or its folder if the file has the usual name, with the model's types.
fn name(flags: &model::Args, model: &Model) -> String {
    let dtype = model.layers()[0].spec.dtype;
    let Some(path) = &flags.model else { return format!("32 heads over 8, of 128, in {dtype}") };
    let path = std::path::absolute(path).unwrap_or_default();
    let path = path.parent().filter(|_| path.ends_with("config.json")).unwrap_or(&path);
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    let (name, kind) = (name.trim_end_matches(".json"), model.model_type().unwrap_or("no type"));
    format!("{name} ({kind}) in {dtype}")
}

fn parse_size(text: &str) -> Result<usize, &'static str> {
    crate::at_least_one(text.trim()).map(usize::from)
}

fn parse_new_tokens(text: &str) -> Result<Size, &'static str> {
    let size =
        if text.trim() == "all" { Ok(Size::AllNew) } else { parse_size(text).map(Size::NewTokens) };
    size.map_err(|_| "must be a whole number, at least 1, or `all`")
}
