//! Workloads for every kind of a model's layers, at every point of a grid of sizes.

mod plot;

use heedful::{
    Result, bail, ensure,
    limits::{MAX_SEQS, check_range},
    model::{Kind, Layer, Model},
};
use heedful_conformance::linear::LinearSpec;
use itertools::Itertools;
pub use plot::sweep_svg;

use self::Size::*;
use super::{Workload, attention::AttentionWork, linear::LinearWork, workload::Work};
use crate::linear;

/// A step gets layers until they pass any processor's cache, or its arithmetic hides the memory.
const ENOUGH_BYTES: u128 = 256 << 20;
const ENOUGH_SCORES: u128 = 20_000_000;
const MAX_POINTS: usize = 4096;

/// A value along one axis of a [`sweep`].
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, strum::Display)]
pub enum Size {
    /// How K and V are stored.
    #[strum(to_string = "{0}")]
    KvTypes(heedful::KvTypes),
    /// The threads to run on, which the caller sees to.
    #[strum(to_string = "threads {0}")]
    Threads(usize),
    /// Keys in a page.
    #[strum(to_string = "pages of {0}")]
    PageSize(usize),
    /// No pages at all.
    #[strum(to_string = "no cache")]
    NoCache,
    /// The head size of Q, K and V.
    #[strum(to_string = "head {0}")]
    HeadDim(usize),
    /// Sequences in a step.
    #[strum(to_string = "batch {0}")]
    BatchSize(usize),
    /// New tokens in each sequence.
    #[strum(to_string = "{0} new")]
    NewTokens(usize),
    /// As many new tokens as keys.
    #[strum(to_string = "all new")]
    AllNew,
    /// Keys in each sequence, the new ones included.
    #[strum(to_string = "{0} keys")]
    Keys(usize),
}

/// One kind of layer at one point of a [`sweep`].
#[derive(Debug, Clone, PartialEq)]
pub struct Point {
    /// A few words that tell the kind of layer from the model's others.
    pub kind: String,
    /// Its place along each axis.
    pub sizes: Vec<Size>,
    /// What to time.
    pub workload: Workload,
}

/// Each kind of layer at each combination of sizes, except those with more new tokens than keys.
///
/// One of the `axes` gives the keys. Where none says otherwise, a layer is as the model has it,
/// and a step is one whole prompt.
///
/// ```
/// use heedful::model::Model;
/// use heedful_benches::speed::{Size, sweep};
///
/// let model = Model::from_json(r#"{"model_type": "gemma3_text"}"#)?;
/// let axes = [vec![Size::NewTokens(1)], [256, 1024, 4096].map(Size::Keys).into()];
/// // Gemma 3 has two kinds of layer: with a window, and without.
/// assert_eq!(sweep(&model, &axes)?.len(), 2 * 3);
/// # Ok::<(), heedful::Error>(())
/// ```
///
/// # Errors
///
/// If a point is no valid workload, or if there are none or more than 4,096.
pub fn sweep(model: &Model, axes: &[Vec<Size>]) -> Result<Vec<Point>> {
    let (grid, mut points) = (grid(axes)?, Vec::new());
    let mut add = |kind: &str, sizes: &[Size], work: Result<Work>| -> Result<()> {
        let name = format!("{kind}, {}", sizes.iter().join(", "));
        let workload = Workload::named(&name, work.or_else(|why| bail!("{name}: {why}"))?);
        points.push(Point { kind: kind.into(), sizes: sizes.into(), workload });
        Ok(())
    };
    for kind in model.kinds() {
        let layers = Vec::from_iter(model.layers().iter().filter(|it| it.kind() == *kind));
        let name = name_among(kind, model.kinds());
        for sizes in &grid {
            add(&name, sizes, attention_at(sizes, layers[0], layers.len()))?;
        }
    }
    if let Some(layers) = model.linear() {
        // These layers have no cache, and keep their own heads.
        let applies =
            |size: &Size| !matches!(size, KvTypes(_) | PageSize(_) | NoCache | HeadDim(_));
        let grid = grid.iter().map(|sizes| sizes.iter().copied().filter(applies).collect_vec());
        for (kind, spec) in ["convolution", "delta rule"].into_iter().zip(linear::specs(layers)) {
            for sizes in grid.clone().unique() {
                add(kind, &sizes, linear_at(&sizes, spec, layers.indices.len()))?;
            }
        }
    }
    Ok(points)
}

fn grid(axes: &[Vec<Size>]) -> Result<Vec<Vec<Size>>> {
    let axes =
        axes.iter().filter(|axis| !axis.is_empty()).map(|axis| axis.iter().copied().unique());
    let mut grid = Vec::from_iter(axes.multi_cartesian_product().take(MAX_POINTS + 1));
    ensure!(grid.len() <= MAX_POINTS, "the sweep has more than {MAX_POINTS} points");
    grid.retain(|sizes| matches!(batch(sizes), (_, [tokens, keys]) if tokens <= keys));
    ensure!(
        !grid.is_empty(),
        "every point has more new tokens than keys, but keys include the new ones"
    );
    Ok(grid)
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

/// The number of sequences, and the `[new tokens, keys]` of each.
fn batch(sizes: &[Size]) -> (usize, [usize; 2]) {
    let (mut seqs, mut tokens, mut keys) = (1, None, 0);
    for &size in sizes {
        match size {
            BatchSize(count) => seqs = count,
            NewTokens(count) => tokens = Some(count),
            Keys(count) => keys = count,
            _ => {}
        }
    }
    (seqs, [tokens.unwrap_or(keys), keys])
}

fn seqs(sizes: &[Size]) -> Result<Vec<[usize; 2]>> {
    let (count, each) = batch(sizes);
    check_range("the batch size", count, 1..=MAX_SEQS).map(|()| vec![each; count])
}

fn linear_at(sizes: &[Size], spec: LinearSpec, most_layers: usize) -> Result<Work> {
    let mut work = LinearWork::new(spec, 1, seqs(sizes)?)?;
    work.layers = most_layers.min(ENOUGH_BYTES.div_ceil(work.tensor_bytes()) as usize);
    Ok(Work::Linear(work))
}

fn attention_at(sizes: &[Size], layer: &Layer, most_layers: usize) -> Result<Work> {
    let (mut spec, mut scale) = (layer.spec, Some(layer.scale));
    for &size in sizes {
        match size {
            KvTypes(types) => spec = types.apply(spec),
            PageSize(keys) => spec.page_size = Some(keys),
            NoCache => spec.page_size = None,
            HeadDim(dim) => (spec.head_dim, spec.v_head_dim, scale) = (dim, dim, None),
            _ => {}
        }
    }
    let mut work = AttentionWork::new(spec, layer.mask, 1, &seqs(sizes)?)?.completed()?;
    (work.scale, work.softcap, work.latent) = (scale, layer.softcap, layer.latent);
    work.key_lists.iter_mut().for_each(|lists| lists.per_kv_head = layer.list_for_each_kv_head);

    let scores = work.most_pairs() * spec.q_heads as u128;
    let enough =
        (ENOUGH_BYTES.div_ceil(work.layer_bytes())).min(ENOUGH_SCORES.div_ceil(scores.max(1)));
    work.layers = most_layers.min(enough as usize);
    Ok(Work::Attention(work.completed()?.into()))
}
