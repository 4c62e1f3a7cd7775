//! Workloads for every kind of a model's layers, at every point of a grid of sizes.

mod plot;

use heedful::{
    Error, KvTypes, Result, ensure,
    limits::{MAX_SEQS, check_range},
    model::{Kind, Layer, Model},
};
pub use plot::sweep_svg;
use strum::VariantArray;

use super::{Workload, attention::AttentionWork, linear::LinearWork, workload::Work};
use crate::linear::LinearSpec;

/// A step gets layers until they pass any processor's cache, or its arithmetic hides the memory.
const ENOUGH_BYTES: u128 = 256 << 20;
const ENOUGH_SCORES: u128 = 20_000_000;
const MAX_POINTS: usize = 4096;

/// The sizes to time a model at.
///
/// ```
/// use heedful::model::Model;
/// use heedful_benches::speed::Sweep;
///
/// let model = Model::from_json(r#"{"model_type": "gemma3_text"}"#)?;
/// let sweep = Sweep { keys: vec![256, 1024, 4096], ..Sweep::default() };
/// // Gemma 3 has two kinds of layer: with a window, and without.
/// assert_eq!(sweep.points(&model)?.len(), 2 * 3);
/// # Ok::<(), heedful::Error>(())
/// ```
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Sweep {
    /// Keys in each sequence, the new ones included. If empty, 1,024.
    pub keys: Vec<usize>,
    /// New tokens in each sequence, where `None` is as many as it has keys. If empty, that for an
    /// encoder and 1 for a decoder.
    pub new_tokens: Vec<Option<usize>>,
    /// Sequences in a step. If empty, 1.
    pub batch_sizes: Vec<usize>,
    /// Head sizes of Q, K and V. If empty, the model's.
    pub head_dims: Vec<usize>,
    /// How K and V are stored. If empty, as the model has them.
    pub kv_types: Vec<KvTypes>,
    /// Keys in a page, where 0 is no cache. If empty, as the model has it.
    pub page_sizes: Vec<usize>,
    /// The threads that each point is to run on. If empty, the device's own.
    pub threads: Vec<usize>,
}

/// One kind of layer at one point of a [`Sweep`].
#[derive(Debug, Clone, PartialEq)]
pub struct Point {
    /// A few words that tell the kind of layer from the model's others.
    pub kind: String,
    /// What to time.
    pub workload: Workload,
    sizes: Sizes,
}

impl Point {
    /// The threads to run it on, if those are swept.
    pub fn threads(&self) -> Option<usize> {
        self.sizes.threads
    }
}

#[derive(Debug, Clone, Copy, Default, PartialEq)]
struct Sizes {
    keys: usize,
    new_tokens: Option<usize>,
    batch_size: usize,
    head_dim: Option<usize>,
    kv_types: Option<KvTypes>,
    page_size: Option<usize>,
    threads: Option<usize>,
}

impl Sweep {
    /// Each kind of layer at each point, except those with more new tokens than keys.
    ///
    /// # Errors
    ///
    /// If a point is no valid workload, or if there are none or more than 4,096.
    pub fn points(&self, model: &Model) -> Result<Vec<Point>> {
        let (grid, mut points) = (self.grid(model)?, Vec::new());
        let mut add = |kind: &str, sizes: Sizes, work: Result<Work>| {
            let name = format!("{kind}, {}", sizes.words(None).join(", "));
            let work = work.map_err(|why| Error::Invalid(format!("{name}: {why}")))?;
            let workload = Workload::named(&name, work)?;
            points.push(Point { kind: kind.into(), workload, sizes });
            Ok::<_, Error>(())
        };
        for kind in model.kinds() {
            let layers = Vec::from_iter(model.layers().iter().filter(|it| it.kind() == *kind));
            let name = name_among(kind, model.kinds());
            for &sizes in &grid {
                add(&name, sizes, sizes.attention(layers[0], layers.len()))?;
            }
        }
        if let Some(linear) = model.linear() {
            // These layers have no cache, and keep their own heads.
            let (head_dims, kv_types, page_sizes) = Default::default();
            let grid = Self { head_dims, kv_types, page_sizes, ..self.clone() }.grid(model)?;
            for (kind, spec) in
                ["convolution", "delta rule"].into_iter().zip(LinearSpec::of(linear))
            {
                for &sizes in &grid {
                    add(kind, sizes, sizes.linear(spec, linear.indices.len()))?;
                }
            }
        }
        Ok(points)
    }

    fn grid(&self, model: &Model) -> Result<Vec<Sizes>> {
        let new_tokens = (!model.is_encoder()).then_some(1);
        let mut grid = vec![Sizes { keys: 1024, new_tokens, batch_size: 1, ..Sizes::default() }];
        cross(&mut grid, &self.threads, |sizes, threads| sizes.threads = Some(threads))?;
        cross(&mut grid, &self.page_sizes, |sizes, keys| sizes.page_size = Some(keys))?;
        cross(&mut grid, &self.kv_types, |sizes, types| sizes.kv_types = Some(types))?;
        cross(&mut grid, &self.head_dims, |sizes, dim| sizes.head_dim = Some(dim))?;
        cross(&mut grid, &self.batch_sizes, |sizes, seqs| sizes.batch_size = seqs)?;
        cross(&mut grid, &self.new_tokens, |sizes, tokens| sizes.new_tokens = tokens)?;
        cross(&mut grid, &self.keys, |sizes, keys| sizes.keys = keys)?;
        grid.retain(|sizes| sizes.new_tokens.is_none_or(|tokens| tokens <= sizes.keys));
        ensure!(
            !grid.is_empty(),
            "every point has more new tokens than keys, but keys include the new ones"
        );
        Ok(grid)
    }
}

/// Replaces each point by one for each distinct value, if there are any.
fn cross<T: Copy + PartialEq>(
    grid: &mut Vec<Sizes>,
    values: &[T],
    set: fn(&mut Sizes, T),
) -> Result<()> {
    let points = grid.len().saturating_mul(values.len());
    ensure!(points <= MAX_POINTS, "the sweep has more than {MAX_POINTS} points");
    if !values.is_empty() {
        for mut sizes in std::mem::take(grid) {
            for (_, &value) in values.iter().enumerate().filter(|(i, v)| !values[..*i].contains(v))
            {
                set(&mut sizes, value);
                grid.push(sizes);
            }
        }
    }
    Ok(())
}

/// What the kind's queries see, and its number if another kind's see the same.
fn name_among(kind: &Kind, kinds: &[Kind]) -> String {
    let name = |Kind { spec, mask, .. }: &Kind| match (spec.key_lists, mask.window_left, mask.chunk)
    {
        (Some(lists), ..) => format!("{} listed", lists.entries * lists.index_block),
        (_, Some(left), _) => format!("window {}", left + 1 + mask.window_right.unwrap_or(0)),
        (.., Some(chunk)) => format!("chunk {chunk}"),
        _ => "full".into(),
    };
    let alike = Vec::from_iter(kinds.iter().filter(|other| name(other) == name(kind)));
    match alike.iter().position(|&other| other == kind).filter(|_| alike.len() > 1) {
        Some(index) => format!("{} #{}", name(kind), index + 1),
        None => name(kind),
    }
}

/// A size that can be swept, in the order that a plot prefers them.
#[derive(Debug, Clone, Copy, PartialEq, Eq, VariantArray)]
enum Axis {
    Keys,
    NewTokens,
    BatchSize,
    HeadDim,
    PageSize,
    Threads,
    KvTypes,
}

impl Sizes {
    fn seqs(&self) -> Result<Vec<[usize; 2]>> {
        check_range("the batch size", self.batch_size, 1..=MAX_SEQS)?;
        Ok(vec![[self.new_tokens.unwrap_or(self.keys), self.keys]; self.batch_size])
    }

    fn linear(&self, spec: LinearSpec, most_layers: usize) -> Result<Work> {
        let mut work = LinearWork::new(spec, 1, self.seqs()?)?;
        work.layers = most_layers.min(ENOUGH_BYTES.div_ceil(work.tensor_bytes()) as usize);
        Ok(Work::Linear(work))
    }

    fn attention(&self, layer: &Layer, most_layers: usize) -> Result<Work> {
        let mut spec = self.kv_types.map_or(layer.spec, |types| types.apply(layer.spec));
        if let Some(dim) = self.head_dim {
            (spec.head_dim, spec.v_head_dim) = (dim, dim);
        }
        if let Some(keys) = self.page_size {
            spec.page_size = (keys > 0).then_some(keys);
        }
        let mut work = AttentionWork::new(spec, layer.mask, 1, &self.seqs()?)?.completed()?;
        work.scale = self.head_dim.is_none().then_some(layer.scale);
        (work.softcap, work.latent) = (layer.softcap, layer.latent);
        work.key_lists.iter_mut().for_each(|lists| lists.per_kv_head = layer.list_for_each_kv_head);

        let scores = work.most_pairs() * spec.q_heads as u128;
        let enough =
            (ENOUGH_BYTES.div_ceil(work.layer_bytes())).min(ENOUGH_SCORES.div_ceil(scores.max(1)));
        work.layers = most_layers.min(enough as usize);
        Ok(Work::Attention(work.completed()?.into()))
    }

    /// Words for the size along `axis`, unless it is the model's own.
    fn word(&self, axis: Axis) -> Option<String> {
        match axis {
            Axis::Keys => Some(format!("{} keys", self.keys)),
            Axis::NewTokens => {
                Some(self.new_tokens.map_or("all new".into(), |n| format!("{n} new")))
            }
            Axis::BatchSize => Some(format!("batch {}", self.batch_size)),
            Axis::HeadDim => self.head_dim.map(|dim| format!("head {dim}")),
            Axis::PageSize => self
                .page_size
                .map(|keys| if keys == 0 { "no cache".into() } else { format!("pages of {keys}") }),
            Axis::Threads => self.threads.map(|count| format!("threads {count}")),
            Axis::KvTypes => self.kv_types.map(|types| types.to_string()),
        }
    }

    fn words(&self, except: Option<Axis>) -> Vec<String> {
        let axes = Axis::VARIANTS.iter().copied().rev().filter(|&axis| Some(axis) != except);
        axes.filter_map(|axis| self.word(axis)).collect()
    }
}
