//! A few numbers from which a whole case is made: what strategies draw, and what shrinks.

mod scores;

use std::collections::BTreeSet;

use fastrand::Rng;
use heedful::{
    KvFormat, KvLayout, Mask, Result, Spec,
    limits::{MAX_KEYS, MAX_PAGES, check_spec},
};
use strum::{Display, VariantArray};

use crate::{Case, CaseSequence, Check, HostTensor, Staging, case::unquantized, ensure};

/// The numbers that a recipe fills its tensors with.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord, Display, VariantArray)]
pub enum Values {
    /// Random, at the default scale.
    #[strum(serialize = "random values")]
    Random,
    /// Random, with a `scale` of its own (even zero or negative), `k_scale` and `v_scale`.
    #[strum(serialize = "scales")]
    Scaled,
    /// Scores so far from zero that their exponentials leave f32.
    #[strum(serialize = "scores far from zero")]
    FarScores,
    /// Random, with NaN in one query.
    #[strum(serialize = "NaN in a query")]
    NanQuery,
    /// Q is zero and V counts the keys, so that a row is the mean of its visible indices.
    #[strum(serialize = "probes")]
    Probe,
}

/// How to make a case. Equal recipes make equal cases.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Recipe {
    /// The kind of layer.
    pub spec: Spec,
    /// The keys that each query sees by position.
    pub mask: Mask,
    /// The batch. Their pages are ignored, and dealt anew.
    pub sequences: Vec<CaseSequence>,
    /// The layout of a paged spec's cache.
    pub kv_layout: KvLayout,
    /// Whether sequences share their first pages, as with cached prefixes. Those may nest.
    pub shares_pages: bool,
    /// The lowest page id in use. The cache has unused pages below it.
    pub first_page: usize,
    /// Whether a mask tensor or a bias hides whole tiles, rather than keys row by row.
    pub hides_tiles: bool,
    /// Whether scale tensors are broadcast along some axes, rather than one for each token and head.
    pub broadcasts_scales: bool,
    /// The tensors' contents.
    pub values: Values,
    /// How the call is put on the device.
    pub staging: BTreeSet<Staging>,
    /// What the case requires besides the reference's values.
    pub check: Option<Check>,
    /// Chooses all that is random.
    pub seed: u64,
}

impl Case {
    /// A [`Recipe`]'s inputs for sequences of `(new tokens, keys)`, with all that `spec` turns on.
    ///
    /// It has no poison in K and V, and no expected values. A paged spec gets a token-major cache
    /// with its pages in shuffled order. Scales are for each token and head.
    pub fn random(spec: Spec, mask: Mask, lens: &[(usize, usize)], seed: u64) -> Result<Self> {
        let sequences = lens.iter().map(|&(tokens, keys)| CaseSequence::new(tokens, keys));
        Recipe { seed, ..Recipe::new(spec, mask, sequences.collect()) }
            .inputs(0, &mut Rng::with_seed(seed))
    }
}

impl Recipe {
    /// Random values in packed, contiguous tensors.
    pub fn new(spec: Spec, mask: Mask, sequences: Vec<CaseSequence>) -> Self {
        Self {
            spec,
            mask,
            sequences,
            kv_layout: KvLayout::TokenMajor,
            shares_pages: false,
            first_page: 0,
            hides_tiles: false,
            broadcasts_scales: false,
            values: Values::Random,
            staging: BTreeSet::new(),
            check: None,
            seed: 0,
        }
    }

    /// Makes the case, with poison in all that is unused and the reference's values expected.
    pub fn case(&self) -> Result<Case> {
        self.layer(0)
    }

    /// The case for one of the layers that a plan could serve: they have one batch, and nothing
    /// else in common.
    pub(crate) fn layer(&self, layer: usize) -> Result<Case> {
        let of_batch = &mut Rng::with_seed(self.seed);
        let case = self.inputs(layer, of_batch)?;
        case.poisoned(self.kv_layout, self.first_page, of_batch)?.with_reference()
    }

    /// `of_batch` draws what all layers have in common.
    fn inputs(&self, layer: usize, of_batch: &mut Rng) -> Result<Case> {
        check_spec(&self.spec)?;
        let mut rng = Rng::with_seed(of_batch.u64(..) ^ layer as u64).fork();
        let mut case = self.batch(rng.u64(..), of_batch)?;
        self.fill_qkv(&mut case, layer, &mut rng)?;
        scores::fill(self, &mut case, &mut rng)?;
        if let Some(lists) = self.spec.key_lists {
            let heads = if rng.u8(..3) == 0 { 1 } else { self.spec.kv_heads };
            case.key_indices = Some(case.draw_key_lists(lists, heads, &mut rng)?);
            case.index_block = lists.index_block;
        }
        if unquantized(self.spec) != self.spec {
            let shared = SHARED_SCALES[rng.usize(..SHARED_SCALES.len())];
            case.quantize(&self.spec, shared.map(|axis| axis && self.broadcasts_scales), &mut rng)?;
        }
        if self.is_latent() {
            let bytes = case.v.row_len() * case.v.dtype().size();
            (0..case.v.rows())
                .for_each(|r| case.v.row_mut(r).copy_from_slice(&case.k.row(r)[..bytes]));
        }
        if self.values == Values::NanQuery {
            plant_nan(&mut case, &mut rng)?;
        }
        Ok(case)
    }

    /// The sequences, their pages and their key ranges, on tensors that are not yet quantized.
    fn batch(&self, seed: u64, rng: &mut Rng) -> Result<Case> {
        let (spec, mut sequences) = (unquantized(self.spec), self.sequences.clone());
        let longest = sequences.iter().map(|s| s.seq_len).max().unwrap_or(0);
        ensure!(longest <= MAX_KEYS, "a sequence has {longest} keys, but the limit is {MAX_KEYS}");
        let tokens = sequences.iter().map(|s| s.query_len).fold(0, usize::saturating_add);
        let pages_of = |s: &CaseSequence| s.seq_len.div_ceil(spec.page_size.unwrap_or(1));
        let pages: usize = sequences.iter().map(pages_of).sum();
        ensure!(pages <= MAX_PAGES, "the keys fill {pages} pages, but the limit is {MAX_PAGES}");

        let mut seeds = Rng::with_seed(seed);
        let mut random = |dtype, shape: &[usize]| HostTensor::random(dtype, shape, seeds.u64(..));
        let kv_shape = |dim| [&[pages], spec.page_size.as_slice(), &[spec.kv_heads, dim]].concat();
        let q = random(spec.dtype, &[tokens, spec.q_heads, spec.head_dim])?;
        let k = random(spec.k_dtype, &kv_shape(spec.head_dim))?;
        let v = random(spec.v_dtype, &kv_shape(spec.v_head_dim))?;

        let paged = spec.page_size.map(|_| KvLayout::TokenMajor);
        let mut free = Vec::from_iter(0..paged.map_or(0, |_| pages as i64));
        rng.shuffle(&mut free);
        for sequence in &mut sequences {
            sequence.pages = free.split_off(free.len().saturating_sub(pages_of(sequence)));
        }
        let mut case = Case { paged, mask: self.mask, ..Case::new([q, k, v], sequences) };
        (case.invariant, case.staging, case.check) =
            (spec.invariant, self.staging.clone(), self.check);
        if self.shares_pages {
            share_prefixes(&mut case.sequences, rng);
        }
        case.spec().map(drop)?;
        case.key_ranges = self.spec.key_ranges.map(|n| case.draw_key_ranges(n, rng)).transpose()?;
        Ok(case)
    }

    pub(crate) fn is_latent(&self) -> bool {
        self.staging.contains(&Staging::Latent) && can_be_latent(&self.spec)
    }

    fn fill_qkv(&self, case: &mut Case, layer: usize, rng: &mut Rng) -> Result<()> {
        let spec = &self.spec;
        // The tolerance is relative to the rms of `out`, which a few values could cancel to zero.
        if spec.v_head_dim < 16 {
            let values = if self.is_latent() { &mut case.k } else { &mut case.v };
            (0..values.rows()).for_each(|row| values.set(row, 0, 0.5 + rng.f32()));
        }
        match self.values {
            Values::Random | Values::NanQuery => {}
            Values::Scaled => {
                // Each number differs from one layer to the next.
                let mut of_seed = Rng::with_seed(!self.seed);
                let mut pick = |choices: [f32; 4]| choices[(of_seed.usize(..4) + layer) % 4];
                (case.k_scale, case.v_scale) =
                    (pick([1.0, 0.25, 0.3, 1.7]), pick([1.0, 0.05, 2.0, 3.3]));
                let spread = pick([3.0, 0.7, 0.0, -1.0]) / (spec.head_dim as f32).sqrt();
                case.scale = Some(spread / case.k_scale);
            }
            Values::FarScores => {
                // Just two products are not zero, so that f32 can still get the sum right.
                let (dim, heads) = (spec.head_dim, spec.q_heads);
                case.q = HostTensor::from_fn(spec.dtype, case.q.shape(), |i| match i % dim {
                    0 => far_score(i / dim % heads) / FAR_KEY,
                    1 => rng.f32(),
                    _ => 0.0,
                })?;
                (0..case.k.rows()).for_each(|row| case.k.set(row, 0, FAR_KEY));
                case.scale = Some(1.0);
            }
            Values::Probe => self.fill_probe(case)?,
        }
        Ok(())
    }

    fn fill_probe(&self, case: &mut Case) -> Result<()> {
        case.q = HostTensor::from_fn(self.spec.dtype, case.q.shape(), |_| 0.0)?;
        let mut rows = Vec::new();
        for placed in case.placed() {
            for key in 0..placed.sequence.seq_len {
                let heads = 0..self.spec.kv_heads;
                rows.extend(heads.map(|head| {
                    (case.row_at(&case.k, case.address(placed, key, head)), key, head)
                }));
            }
        }
        let values = if self.is_latent() { &mut case.k } else { &mut case.v };
        for (row, key, head) in rows {
            // Narrow types round a large index, so other columns hold its bits and the head.
            for column in 0..self.spec.v_head_dim {
                let value = match column % 14 {
                    0 => key % 8192,
                    1 => head + 1,
                    bit => key >> (bit - 2) & 1,
                };
                values.set(row, column, value as f32);
            }
        }
        Ok(())
    }
}

/// Whether V could be a view of the start of each of K's heads.
pub(crate) fn can_be_latent(spec: &Spec) -> bool {
    let is_scaled = |format| matches!(format, KvFormat::Scaled { .. });
    let alike =
        spec.k_format == spec.v_format || is_scaled(spec.k_format) && is_scaled(spec.v_format);
    alike && spec.k_dtype == spec.v_dtype && spec.v_head_dim <= spec.head_dim
}

/// Each sequence takes its first pages from one before it, so some prefixes nest.
fn share_prefixes(sequences: &mut [CaseSequence], rng: &mut Rng) {
    for seq in 1..sequences.len() {
        let (earlier, later) = sequences.split_at_mut(seq);
        let (parent, child) = (&earlier[rng.usize(..seq)].pages, &mut later[0].pages);
        let most = parent.len().min(child.len());
        let shared =
            [most, most.saturating_sub(1), most - most / 4, most.div_ceil(2)][rng.usize(..4)];
        child[..shared].copy_from_slice(&parent[..shared]);
    }
}

/// Whether scales are shared among pages, within a page, and among heads. One for each head, as a
/// checkpoint has, comes most often.
const SHARED_SCALES: [[bool; 3]; 8] = [
    [true, true, false],
    [true, true, false],
    [true, true, false],
    [true, true, true],
    [false, false, true],
    [false, false, true],
    [false, true, false],
    [true, false, false],
];

/// Every type holds it exactly.
const FAR_KEY: f32 = 12.0;

/// What all of a head's scores lie near with [`Values::FarScores`].
fn far_score(head: usize) -> f32 {
    if head.is_multiple_of(2) { -108.0 } else { 96.0 }
}

/// Leaves alone a row that sees no key, for which NaN and zeros are both fair answers.
fn plant_nan(case: &mut Case, rng: &mut Rng) -> Result<()> {
    let (rows, heads, dim) = (case.q.rows(), case.q.shape()[1], case.q.shape()[2]);
    if rows > 0 {
        let row = rng.usize(..rows);
        if case.reference_rows(&[(row / heads, row % heads)])?.out.iter().any(|&x| x != 0.0) {
            case.q.set(row, rng.usize(..dim), f32::NAN);
        }
    }
    Ok(())
}
