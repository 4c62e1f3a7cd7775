//! A few numbers from which a whole case is made: what strategies draw, and what shrinks.

mod scores;

use std::collections::BTreeSet;

use fastrand::Rng;
use heedful::{KvLayout, Mask, Result, Spec};

use crate::{Case, CaseSequence, Check, HostTensor, Staging, named_enum::named_enum};

named_enum! {
    /// The numbers that a recipe fills its tensors with.
    pub enum Values as "values" {
        /// Random, at the default scale.
        Random = "random values",
        /// Random, with a `scale` of its own (even zero or negative), `k_scale` and `v_scale`.
        Scaled = "scales",
        /// Scores so far from zero that their exponentials leave f32.
        FarScores = "scores far from zero",
        /// Random, with NaN in one query.
        NanQuery = "NaN in a query",
        /// Q is zero and V counts the keys, so that a row is the mean of its visible indices.
        Probe = "probes",
    }
}

/// How to make a case. Equal recipes make equal cases.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Recipe {
    /// The kind of layer.
    pub spec: Spec,
    /// The keys that each query sees by position.
    pub mask: Mask,
    /// The batch. Their pages are ignored, and dealt anew.
    pub sequences: Vec<CaseSequence>,
    /// The layout of a paged spec's cache.
    pub kv_layout: KvLayout,
    /// Whether sequences share their first pages, as with a cached prefix.
    pub shares_pages: bool,
    /// The tensors' contents.
    pub values: Values,
    /// How the call is put on the device.
    pub staging: BTreeSet<Staging>,
    /// What the case requires besides the reference's values.
    pub check: Option<Check>,
    /// Chooses all that is random.
    pub seed: u64,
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
            values: Values::Random,
            staging: BTreeSet::new(),
            check: None,
            seed: 0,
        }
    }

    /// Makes the case, with poison in all that is unused and the reference's values expected.
    pub fn case(&self) -> Result<Case> {
        let mut rng = Rng::with_seed(self.seed);
        let lens: Vec<_> = self.sequences.iter().map(|s| (s.query_len, s.seq_len)).collect();
        let mut case = Case::random(self.spec, self.mask, &lens, rng.u64(..))?;
        for (sequence, wanted) in case.sequences.iter_mut().zip(&self.sequences) {
            (sequence.q_offset, sequence.k_offset) = (wanted.q_offset, wanted.k_offset);
        }
        (case.staging, case.check) = (self.staging.clone(), self.check);
        if let (true, [first, others @ ..]) = (self.shares_pages, &mut case.sequences[..]) {
            for other in others {
                let shared = first.pages.len().min(other.pages.len()).div_ceil(2);
                other.pages[..shared].copy_from_slice(&first.pages[..shared]);
            }
        }
        let _ = case.spec()?;

        self.fill_qkv(&mut case, &mut rng)?;
        scores::fill(self, &mut case, &mut rng)?;
        if self.is_latent() {
            let bytes = self.spec.v_head_dim * self.spec.v_dtype.size();
            (0..case.v.rows())
                .for_each(|r| case.v.row_mut(r).copy_from_slice(&case.k.row(r)[..bytes]));
        }
        if self.values == Values::NanQuery {
            plant_nan(&mut case, &mut rng)?;
        }
        case.poisoned(self.kv_layout, &mut rng)?.with_reference()
    }

    pub(crate) fn is_latent(&self) -> bool {
        let Spec { k_dtype, v_dtype, head_dim, v_head_dim, .. } = self.spec;
        self.staging.contains(&Staging::Latent) && k_dtype == v_dtype && v_head_dim <= head_dim
    }

    fn fill_qkv(&self, case: &mut Case, rng: &mut Rng) -> Result<()> {
        let spec = &self.spec;
        // The tolerance is relative to the rms of `out`, which a few values could cancel to zero.
        if spec.v_head_dim < 16 {
            let values = if self.is_latent() { &mut case.k } else { &mut case.v };
            (0..values.rows()).for_each(|row| values.set(row, 0, 0.5 + rng.f32()));
        }
        match self.values {
            Values::Random | Values::NanQuery => {}
            Values::Scaled => {
                let mut pick = |choices: [f32; 4]| choices[rng.usize(..choices.len())];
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
                rows.extend(heads.map(|head| (case.kv_row(placed, key, head), key, head)));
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
