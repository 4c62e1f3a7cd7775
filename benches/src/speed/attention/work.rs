//! The keys of a workload of softmax attention.

use std::{num::NonZeroUsize, ops::Range, sync::Arc};

use heedful::{DType, KeyLists, KeyRanges, KvType, KvTypes, Mask, Result, Spec};
use serde::{Deserialize, Serialize};

use crate::speed::sizes::{self, one};

/// The values of features that a spec only turns on.
const USUAL_SOFTCAP: f32 = 50.0;
const USUAL_FIRST_KEYS: usize = 4;
const USUAL_WINDOW: usize = 1024;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct AttentionWork {
    pub q_heads: usize,
    kv_heads: usize,
    head_dim: usize,
    pub v_head_dim: Option<usize>,
    dtype: DType,
    pub kv_dtype: Option<KvTypes>,
    #[serde(skip_serializing)]
    k_dtype: Option<KvType>,
    #[serde(skip_serializing)]
    v_dtype: Option<KvType>,
    #[serde(default)]
    pub latent: bool,
    pub page_size: Option<usize>,
    #[serde(default)]
    pub head_major: bool,
    #[serde(default = "one")]
    pub layers: usize,
    /// New tokens and keys. A sequence's last new token stands at the position of its last key.
    pub seqs: Vec<[usize; 2]>,
    #[serde(default)]
    causal: bool,
    pub window_left: Option<usize>,
    window_right: Option<usize>,
    pub chunk: Option<usize>,
    pub scale: Option<f32>,
    pub softcap: Option<f32>,
    #[serde(default)]
    sinks: bool,
    #[serde(default)]
    pub alibi: bool,
    #[serde(default)]
    pub mask: Pairs,
    #[serde(default)]
    pub bias: Pairs,
    pub key_ranges: Option<Ranges>,
    pub key_lists: Option<Lists>,
    #[serde(default)]
    pub shared_prefix: usize,
    #[serde(default)]
    pub by_hand: bool,
    #[serde(default)]
    invariant: bool,

    /// These two follow from `key_ranges`.
    #[serde(skip_deserializing)]
    pub ranges_per_query: Option<usize>,
    #[serde(skip)]
    pub ranges: Option<Arc<KeyRanges>>,
}

/// A tensor with an entry for each token and key.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(
    untagged,
    deny_unknown_fields,
    expecting = r#"expected true, false or {"block": N}, N > 0"#
)]
pub enum Pairs {
    Random(bool),
    /// Each token sees its own block of positions.
    Diagonal {
        block: NonZeroUsize,
    },
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(
    untagged,
    deny_unknown_fields,
    expecting = "expected a list of [start, end] for each token, or an object with just one of \
                 window, spans and parents, where window may have first beside it"
)]
pub enum Ranges {
    Listed(Vec<Vec<[usize; 2]>>),
    Window { first: Option<usize>, window: usize },
    Spans { spans: Vec<[usize; 2]> },
    Tree { parents: Vec<i64> },
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields, expecting = "an object with count")]
pub struct Lists {
    count: usize,
    #[serde(default = "one")]
    index_block: usize,
    #[serde(default)]
    pub per_kv_head: bool,
}

impl Default for Pairs {
    fn default() -> Self {
        Self::Random(false)
    }
}

impl Pairs {
    pub fn block(self) -> Option<usize> {
        if let Self::Diagonal { block } = self { Some(block.get()) } else { None }
    }
}

/// A sequence, and where it starts among the step's tokens and in the joined block tables.
#[derive(Debug, Clone, Copy)]
pub struct Placed {
    pub tokens: usize,
    pub keys: usize,
    pub first_token: usize,
    pub first_entry: usize,
}

impl Placed {
    pub fn position(&self, token: usize) -> i64 {
        self.keys as i64 - self.tokens as i64 + token as i64
    }

    pub fn visible_keys(&self, mask: &Mask, token: usize) -> Range<usize> {
        let positions = mask.visible_positions(self.position(token));
        let index = |position: i64| position.clamp(0, self.keys as i64) as usize;
        index(positions.start)..index(positions.end)
    }

    /// The keys in a token's own block of `size` positions.
    pub fn diagonal_block(&self, token: usize, size: usize) -> Range<usize> {
        let start =
            usize::try_from(self.position(token)).map(|position| position - position % size);
        start.map_or(0..0, |start| start..self.keys.min(start.saturating_add(size)))
    }
}

impl AttentionWork {
    /// `layers` layers of one kind, on sequences given as `[new tokens, keys]`.
    ///
    /// Each feature that `spec` turns on gets plausible values. It is yet to be completed.
    pub fn new(spec: Spec, mask: Mask, layers: usize, seqs: &[[usize; 2]]) -> Result<Self> {
        mask.check()?;
        let window = |most_per_query| Ranges::Window {
            first: (most_per_query > 1).then_some(USUAL_FIRST_KEYS),
            window: USUAL_WINDOW,
        };
        let lists = |KeyLists { entries, index_block }| Lists {
            count: entries,
            index_block,
            per_kv_head: false,
        };
        Ok(Self {
            q_heads: spec.q_heads,
            kv_heads: spec.kv_heads,
            head_dim: spec.head_dim,
            v_head_dim: Some(spec.v_head_dim),
            dtype: spec.dtype,
            kv_dtype: Some(KvTypes::of(&spec)),
            k_dtype: None,
            v_dtype: None,
            latent: false,
            page_size: spec.page_size,
            head_major: false,
            layers,
            seqs: seqs.into(),
            causal: mask.causal,
            window_left: mask.window_left,
            window_right: mask.window_right,
            chunk: mask.chunk,
            scale: None,
            softcap: spec.softcap.then_some(USUAL_SOFTCAP),
            sinks: spec.sinks,
            alibi: spec.alibi,
            mask: Pairs::Random(spec.mask),
            bias: Pairs::Random(spec.bias),
            key_ranges: spec.key_ranges.map(window),
            key_lists: spec.key_lists.map(lists),
            shared_prefix: 0,
            by_hand: false,
            invariant: spec.invariant,
            ranges_per_query: spec.key_ranges,
            ranges: None,
        })
    }

    /// The kind of layer.
    pub fn spec(&self) -> Spec {
        let plain = KvType::from(self.dtype);
        let both = self.kv_dtype.unwrap_or(KvTypes { k: plain, v: plain });
        let (k, v) = (self.k_dtype.unwrap_or(both.k), self.v_dtype.unwrap_or(both.v));
        let lists = |it: Lists| KeyLists { entries: it.count, index_block: it.index_block };
        // With no `..`, a new field of a spec must be given a key here.
        Spec {
            q_heads: self.q_heads,
            kv_heads: self.kv_heads,
            head_dim: self.head_dim,
            v_head_dim: self.v_head_dim.unwrap_or(self.head_dim),
            dtype: self.dtype,
            k_dtype: k.dtype,
            v_dtype: v.dtype,
            page_size: self.page_size,
            softcap: self.softcap.is_some(),
            sinks: self.sinks,
            alibi: self.alibi,
            mask: self.mask != Pairs::default(),
            bias: self.bias != Pairs::default(),
            k_format: k.format,
            v_format: v.format,
            key_ranges: self.ranges_per_query,
            key_lists: self.key_lists.map(lists),
            invariant: self.invariant,
        }
    }

    /// The plan's mask. Spans hold their own causality.
    pub fn plan_mask(&self) -> Mask {
        let mut mask = Mask::full();
        mask.causal = self.causal && !matches!(self.key_ranges, Some(Ranges::Spans { .. }));
        (mask.window_left, mask.window_right) = (self.window_left, self.window_right);
        mask.chunk = self.chunk;
        mask
    }

    pub fn placed(&self) -> impl Iterator<Item = Placed> {
        let (mut first_token, mut first_entry) = (0, 0);
        self.seqs.iter().map(move |&[tokens, keys]| {
            let placed = Placed { tokens, keys, first_token, first_entry };
            first_token += tokens;
            first_entry += keys.div_ceil(self.page_size());
            placed
        })
    }

    pub fn tokens(&self) -> usize {
        sizes::shape(&self.seqs).tokens
    }

    pub fn most_keys(&self) -> usize {
        self.placed().map(|seq| seq.keys).max().unwrap_or(0)
    }

    pub fn lists_per_token(&self) -> usize {
        if self.key_lists.is_some_and(|lists| lists.per_kv_head) { self.kv_heads } else { 1 }
    }

    /// Keys in a page. Without a cache, each key counts as a page of its own.
    pub fn page_size(&self) -> usize {
        self.page_size.unwrap_or(1)
    }

    pub fn shared_pages(&self) -> usize {
        self.shared_prefix / self.page_size()
    }

    /// The pages of a layer, in which those that are shared count once.
    pub fn pages(&self) -> usize {
        self.table_entries() - (self.seqs.len() - 1) * self.shared_pages()
    }

    /// The rows of K and of V, and the keys in each.
    pub fn kv_rows(&self) -> [usize; 2] {
        self.page_size.map_or([1, self.pages()], |size| [self.pages(), size])
    }

    pub fn table_entries(&self) -> usize {
        self.placed().map(|seq| seq.keys.div_ceil(self.page_size())).sum()
    }
}
